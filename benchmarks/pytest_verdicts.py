"""Check that `npuflow pytest` gives every test of a suite the verdict of plain pytest.

    python benchmarks/pytest_verdicts.py [--python PATH] [--split-files] -- --pyargs networkx

Run it in the folder where you would run pytest. npuflow runs on one card and on two. It exits 1 if
any verdict differs.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import runners

# Plain pytest's side shares no code with npuflow: it reads the statistics of pytest's terminal.
RECORDER = """
import json, sys, pytest

VERDICTS = {"skipped": "SKIP", "xfailed": "SKIP", "passed": "PASS", "xpassed": "PASS",
            "failed": "FAIL", "error": "FAIL"}  # a later one wins

class Recorder:
    def pytest_terminal_summary(self, terminalreporter):
        stats = terminalreporter.stats
        found = {r.nodeid: VERDICTS[kind] for kind in VERDICTS for r in stats.get(kind, ())}
        with open(target, "w") as file:
            json.dump(found, file)

target = sys.argv.pop(1)
pytest.main(["--continue-on-collection-errors", *sys.argv[1:]], [Recorder()])
"""


def verdicts_in(file: Path, command: list[str], environ: dict[str, str]) -> dict[str, str]:
    done = subprocess.run(command, env=environ, capture_output=True, errors="replace")
    if not file.exists():
        raise SystemExit(f"{done.stdout}{done.stderr}{command[0]} gave no results.")
    print("".join(re.findall(r"(?m)^note: .*\n", done.stdout + done.stderr)), end="")
    found = json.loads(file.read_text())
    return {r["example"]: r["status"] for r in found["results"]} if "results" in found else found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--split-files", action="store_true")
    parser.add_argument("pytest_args", nargs="*")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        environ = runners.scratch_home(folder)
        pytest = [args.python, "-c", RECORDER, str(folder / "plain.json"), *args.pytest_args]
        plain = verdicts_in(folder / "plain.json", pytest, environ)
        counts = ", ".join(f"{count} {kind}" for kind, count in Counter(plain.values()).items())
        print(f"pytest gave {len(plain)} verdicts ({counts}).", flush=True)
        has_failed = not plain
        for cards in ("0", "0,1"):
            npuflow = [str(Path(sys.executable).with_name("npuflow")), "pytest", "--no-prefect"]
            npuflow += ["--python", args.python, "--device", "host", "--cards", cards]
            npuflow += ["--results", str(folder / cards)]
            npuflow += ["--split-files", "--"] if args.split_files else ["--"]
            ours = verdicts_in(folder / cards / "report.json", npuflow + args.pytest_args, environ)
            different = sorted(test for test in plain | ours if plain.get(test) != ours.get(test))
            for test in different:
                print(f"{test}: pytest says {plain.get(test)}, and npuflow says {ours.get(test)}")
            print(f"On cards {cards}, {len(different)} differ.", flush=True)
            has_failed |= bool(different)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
