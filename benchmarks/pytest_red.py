"""Time one suite under `npuflow pytest` when it is green, and when 300 of its 600 tests fail.

    python benchmarks/pytest_red.py

Plain pytest is timed too, since to print a failure costs it time. This takes about two minutes.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import runners
from pytest_race import write_tests

FAULTS = ("assert {} < 0", "raise NotImplementedError('no fp8 kernel')")


def main() -> None:
    npuflow = [str(Path(sys.executable).with_name("npuflow")), "pytest", "--no-prefect"]
    npuflow += ["--python", sys.executable, "--device", "host", "--cards", "0,1", "--"]
    commands = {"pytest -n 2": [sys.executable, "-m", "pytest", "-n2"], "npuflow": npuflow}
    for name, command in commands.items():
        walls_s = []
        for is_red in (False, True):
            faults = (FAULTS[n % 4 // 2].format(n) if is_red and n % 2 else "" for n in range(600))
            with tempfile.TemporaryDirectory() as scratch:
                write_tests(Path(scratch), [f"time.sleep(0.05); {fault}" for fault in faults], 50)
                environ, start_s = runners.scratch_home(Path(scratch)), time.monotonic()
                done = subprocess.run(command, cwd=scratch, env=environ, capture_output=True)
                walls_s.append(time.monotonic() - start_s)
            if done.returncode != is_red:
                raise SystemExit(f"{name} ended with exit {done.returncode}.")
        green_s, red_s = walls_s
        print(f"{name}: {green_s:.1f} s green, {red_s:.1f} s red, {red_s / green_s:.2f} times")


if __name__ == "__main__":
    main()
