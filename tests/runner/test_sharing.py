"""Real processes share pretend cards whose memory runs out."""

import json
import sys

import pytest
from commands import npuflow
from pretend_gpu.ledger import CARD_BYTES, install

from npuflow.records.journal import read_record
from npuflow.records.outcomes import Doubt

pytestmark = pytest.mark.slow

TESTS = f"""
import os, pathlib, time, pytest, torch

@pytest.mark.parametrize("share", [0.6, 0.61, 0.02, 0.98])
def test_kernel(share):
    try:
        with torch.cuda.tensor(int(share * {CARD_BYTES})):
            time.sleep(0.2)
            while 0.5 < share < 0.9 and "CROWD" in os.environ and not os.path.exists("full"):
                time.sleep(0.02)
    except torch.OutOfMemoryError:
        pathlib.Path("full").touch()
        raise
"""


def test_tests_that_do_not_fit_together_pass_and_the_next_run_keeps_them_apart(
    tmp_path, monkeypatch
):
    for name, value in install(tmp_path).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "test_kernels.py").write_text(TESTS)

    def run():
        flags = ["--no-prefect", "--cards", "0", "--python", sys.executable, "--results", "out"]
        npuflow("pytest", *flags, "--", "-p", "xdist", "-n", "3", cwd=tmp_path, check=True)
        results = json.loads((tmp_path / "out" / "report.json").read_text())["results"]
        assert [result["outcome"] for result in results] == ["passed"] * 4
        stages = [s for case in read_record(tmp_path / "out").cases.values() for s in case.stages]
        sizes = [round(result["device_memory_bytes"] / CARD_BYTES, 2) for result in results]
        assert sorted(sizes) == [0.02, 0.6, 0.61, 0.98]
        return sum(stage.doubt is Doubt.SHARED_CARD for stage in stages)

    monkeypatch.setenv("CROWD", "1")
    assert run() > 0
    monkeypatch.delenv("CROWD")
    assert run() == 0
