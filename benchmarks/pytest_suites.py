"""Compare `npuflow pytest` with pytest on generated suites: verdicts, JUnit files and colour.

    python benchmarks/pytest_suites.py [--python PATH] [--first 0] [--count 1000] [--keep FOLDER]

It uses each plugin that the generator knows and that Python has. It exits 1 if any suite differs.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import runners

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from generated_suites import PLUGINS, compare


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--keep", type=Path, help="where to keep the suites that differ")
    args = parser.parse_args()

    def has(plugin: str) -> bool:
        done = subprocess.run([args.python, "-c", f"import {plugin}"], capture_output=True)
        return not done.returncode

    plugins, differing = set(filter(has, PLUGINS)), 0
    for seed in range(args.first, args.first + args.count):
        with tempfile.TemporaryDirectory() as scratch:
            environ = runners.scratch_home(Path(scratch))
            differences = compare(seed, scratch, args.python, environ, plugins)
            print(f"seed {seed}:", "\n  ".join(differences) or "the same", flush=True)
            differing += bool(differences)
            if differences and args.keep:
                shutil.copytree(scratch, args.keep / str(seed), dirs_exist_ok=True)
    print(f"{differing} of {args.count} suites differ, with {', '.join(sorted(plugins))}.")
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
