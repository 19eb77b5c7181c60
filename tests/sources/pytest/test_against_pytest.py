"""Generated suites get the verdicts, the JUnit file and the colour that pytest gives them."""

import os
import sys
from importlib.util import find_spec

import pytest
from generated_suites import PLUGINS, compare

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(24))
def test_npuflow_agrees_with_pytest(seed, tmp_path):
    plugins = {name for name in PLUGINS if find_spec(name.partition(".")[0])}
    assert compare(seed, tmp_path, sys.executable, os.environ, plugins) == []
