"""Call the real `npuflow` command."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from signals import send

NPUFLOW = str(Path(sys.executable).with_name("npuflow"))


def npuflow(*args, timeout=200, **options):
    return subprocess.run(
        [NPUFLOW, *map(str, args)], capture_output=True, text=True, timeout=timeout, **options
    )


@contextmanager
def background(*args, **options):
    """An `npuflow` process that is gone when the block ends."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([NPUFLOW, *map(str, args)], **pipes | options) as process:
        try:
            yield process
        finally:
            send(process, signal.SIGKILL)


def eventually(condition, timeout=90):
    """The condition's first true value. The limit only keeps a broken test from hanging."""
    give_up_at = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < give_up_at, "the condition never came true"
        time.sleep(0.05)
    return value


def write_suite(folder, cases, **keys):
    """Write a suite for host cards, and return the arguments that run it into folder/out."""
    folder.mkdir(parents=True, exist_ok=True)
    suite = {"name": folder.name, "device": "host", **keys, "cases": cases}
    (folder / "npuflow.yaml").write_text(json.dumps(suite, indent=1))
    return "run", folder, "--results", folder / "out"


def results_of(folder):
    """Each case's entry in folder/out/report.json, by name."""
    report = json.loads((folder / "out" / "report.json").read_text())
    return {result["example"]: result for result in report["results"]}
