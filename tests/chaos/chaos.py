"""Run random suites with real processes under random faults, and check each round from outside.

    python tests/chaos/chaos.py [--seed N] [--rounds N] [--server-share 0.06]

Round n has the seed N + n, so `--seed S --rounds 1` draws it again. The seed fixes the suite and
the faults, but not the timing. The folder of a round with a problem is kept.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "support"))

from chaos_audit import audit
from chaos_plan import draw
from chaos_round import Round
from real_server import RealServer


def problems_of(played):
    try:
        played.play()
    except (TimeoutError, subprocess.TimeoutExpired) as error:
        return [f"hang: {error}"]
    return [*played.problems, *audit(played)]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument(
        "--server-share",
        type=float,
        default=0.06,
        help="the share of rounds that use a Prefect server and stop it, which are slow",
    )
    options = parser.parse_args()

    struck, exits, failed, server = Counter(), Counter(), 0, None
    with ExitStack() as stack:
        for seed in range(options.seed, options.seed + options.rounds):
            plan = draw(seed, options.server_share)
            if plan.prefect and not server:
                server = RealServer(stack.enter_context(tempfile.TemporaryDirectory())).start()
                stack.callback(server.kill)
            folder = Path(tempfile.mkdtemp(prefix=f"npuflow-chaos-{seed}-")).resolve()
            played = Round(plan, folder, server)
            problems = problems_of(played)
            struck += played.struck
            exits[played.exit_code] += 1
            failed += bool(problems)
            print(f"seed {seed}: exit {played.exit_code}; {'; '.join(+played.struck)}", flush=True)
            if problems:
                print(*(f"  {line}" for line in (*problems, f"see {folder}")), sep="\n", flush=True)
            else:
                shutil.rmtree(folder)

    print(f"\n{options.rounds - failed} of {options.rounds} rounds passed")
    for kind, count in sorted(
        (struck + Counter({f"exit {e}": n for e, n in exits.items()})).items()
    ):
        print(f"{count:5}  {kind}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
