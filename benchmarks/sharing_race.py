"""Race `npuflow pytest -- -n 12` against xdist, on pretend cards whose memory runs out."""

import random
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from runpy import run_path

import runners
from runners import NO_PREFECT, WITH_SERVER

LEDGER = run_path(str(Path(__file__).parents[1] / "tests/support/pretend_gpu/ledger.py"))
WORKERS, FILES, SHAPES = 12, 20, 20
XDIST = f"pytest -n {WORKERS}, then its failures again"

_CONFTEST = """\
import os, time

if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", str(int(worker.removeprefix("gw")) % 2))
    time.sleep(2)  # as the framework's import would
"""
_TEST = """\
import time, pytest, torch

@pytest.mark.parametrize("seconds, size", {grid})
def test_operator(seconds, size):
    time.sleep(0.6 * seconds)
    with torch.cuda.tensor(size):
        torch.cuda.kernel(0.1 * seconds)
        time.sleep(0.3 * seconds)
"""


def write_suite(folder: Path) -> None:
    """The device works for a tenth of a test. Sizes are log-normal, and one test fills a card."""
    generator, card = random.Random(0), LEDGER["CARD_BYTES"]
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "conftest.py").write_text(_CONFTEST)
    for file in range(FILES):
        shares = [min(0.7, generator.lognormvariate(-3.3, 1.4)) for _ in range(SHAPES)]
        if file == FILES // 2:
            shares[-1] = 0.97
        grid = [(round(generator.uniform(0.1, 0.9), 3), int(share * card)) for share in shares]
        (folder / f"test_{file:02}.py").write_text(_TEST.format(grid=grid))


def race(rounds: int, environ: Mapping[str, str]) -> dict[str, list[runners.Timed]]:
    """`environ` names a server."""
    pytest = f"{sys.executable} -m pytest -q --tb=no"
    again = f"{pytest} -n {WORKERS} --dist worksteal || {pytest} -n 2 --lf"
    npuflow = [str(Path(sys.executable).with_name("npuflow")), "pytest", "--python", sys.executable]
    many = ["--", "-q", "-n", str(WORKERS)]
    commands = {
        XDIST: ["sh", "-c", again],
        "npuflow, with no history": [*npuflow, "--no-prefect", "--no-history", *many],
        NO_PREFECT: [*npuflow, "--no-prefect", *many],
        WITH_SERVER: [*npuflow, *many],
        "npuflow --npu-slots auto": [
            *npuflow,
            "--no-prefect",
            "--npu-slots",
            "auto",
            "--split-files",
        ],
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_suite(folder)
        environ = {**environ, **LEDGER["install"](folder), "PYTHONDONTWRITEBYTECODE": ""}
        runners.timed(commands[NO_PREFECT], folder, environ)
        return runners.laps(commands, rounds, folder, environ)
