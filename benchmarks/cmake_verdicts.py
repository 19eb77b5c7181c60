"""Compare npuflow's verdict for every test of a configured tree with CTest's own.

    python benchmarks/cmake_verdicts.py BUILD_DIR [CTEST_ARGS...]

npuflow goes first and builds the tree. CTest then runs the same tests.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

_RESULT = re.compile(
    r"^ *\d+/\d+ Test +#\d+: (.*) \.+(?:   |[\w ]*\*\*\*)(\w.*?) *[\d.]+ sec$", re.M
)
_NOT_FAILED = {"Passed": "PASS", "Skipped": "SKIP", "Not Run (Disabled)": "SKIP"}


def ctest_verdicts(output: str) -> dict[str, str]:
    """From what CTest prints. Its JUnit file calls a failing "Not Run" skipped."""
    output = re.sub(r"\n+\](?=.* sec$)", "]", output, flags=re.M)  # a pattern with a newline
    return {name: _NOT_FAILED.get(how, "FAIL") for name, how in _RESULT.findall(output)}


def npuflow_verdicts(results: Path) -> dict[str, str]:
    report = json.loads((results / "report.json").read_text())
    return {result["example"]: result["status"] for result in report["results"]}


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    return [
        f"{name}: npuflow {ours.get(name, 'none')}, CTest {theirs.get(name, 'none')}"
        for name in {**ours, **theirs}
        if ours.get(name) != theirs.get(name)
    ]


def npuflow_command(tree: Path, results: Path, *flags: str) -> list[str]:
    command = [str(Path(sys.executable).with_name("npuflow")), "ctest", str(tree)]
    return [*command, "--device", "host", "--no-prefect", "--results", str(results), *flags]


def main() -> None:
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    tree, args = Path(sys.argv[1]), sys.argv[2:]
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results")
        environ = os.environ | {"NPUFLOW_HOME": scratch, "NPUFLOW_LOCK_DIR": f"{scratch}/locks"}
        if subprocess.run(npuflow_command(tree, results, "--", *args), env=environ).returncode > 1:
            raise SystemExit("npuflow gave no verdicts.")
        ours = npuflow_verdicts(results)
    ran = subprocess.run(["ctest", *args], cwd=tree, capture_output=True, text=True)
    if found := differences(ours, ctest_verdicts(ran.stdout)):
        raise SystemExit("\n".join(found))
    print(f"All {len(ours)} verdicts agree with CTest's: {dict(Counter(ours.values()))}")


if __name__ == "__main__":
    main()
