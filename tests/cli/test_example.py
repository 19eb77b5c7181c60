import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from commands import npuflow

from npuflow.sources.registry import load_suite

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/kernels"
NAMES = {case.name for case in load_suite(EXAMPLE).cases}


@pytest.fixture
def example(tmp_path, monkeypatch):
    """A copy, whose `python3` is the one that has NumPy."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return shutil.copytree(EXAMPLE, tmp_path / "kernels")


def run(suite):
    results = suite.parent / "the results"
    done = npuflow("run", suite, "--no-prefect", "--results", results)
    assert (results / "report.json").exists(), done.stdout + done.stderr
    report = json.loads((results / "report.json").read_text())
    return done, {result["example"]: result["status"] for result in report["results"]}


def test_the_example_passes_and_leaves_its_folder_as_it_was(example):
    before = sorted(example.rglob("*"))
    done, statuses = run(example)
    assert done.returncode == 0, done.stdout + done.stderr
    assert statuses == dict.fromkeys(NAMES, "PASS")
    assert sorted(example.rglob("*")) == before


def test_a_wrong_kernel_fails_exactly_the_cases_that_use_it(example):
    kernel = example / "src/softmax.c"
    kernel.write_text(kernel.read_text().replace("out[j] /= total;", "out[j] /= total * 1.001f;"))
    done, statuses = run(example)
    assert done.returncode == 1, done.stdout + done.stderr
    assert statuses == {
        name: "FAIL" if name.startswith(("softmax", "attention")) else "PASS" for name in NAMES
    }
    assert "differ from NumPy's" in done.stdout + done.stderr
