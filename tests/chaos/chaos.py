"""Run random suites with real processes under random faults, and check each round from outside.

    python tests/chaos/chaos.py [--seed N] [--rounds N] [--jobs N] [--server-share 0.02]

Round n has the seed N + n, so `--seed S --rounds 1` draws it again. The seed fixes the suite and
the faults, but not the timing. The folder of a round with a problem is kept.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "support"))

from chaos_audit import audit
from chaos_plan import draw
from chaos_round import Round
from real_server import RealServer
from signals import mark_our_processes

from npuflow.devices.cpus import usable_cpus, usable_memory_bytes

_ROUND_BYTES = 2**30  # two runs, with their supervisors and pytest workers


def play(seed, plan, server):
    folder = Path(tempfile.mkdtemp(prefix=f"npuflow-chaos-{seed}-")).resolve()
    played = Round(plan, folder, server)
    try:
        played.play()
        played.problems += audit(played)
    except (TimeoutError, subprocess.TimeoutExpired) as error:
        played.problems.append(f"hang: {error}")
    if not played.problems:
        shutil.rmtree(folder)
    return seed, played


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument(
        "--jobs",
        type=int,
        default=max(1, min(2 * usable_cpus() + 1, usable_memory_bytes() // _ROUND_BYTES)),
        help="rounds at once; a round waits for more than half of its time",
    )
    parser.add_argument(
        "--server-share",
        type=float,
        default=0.02,
        help="the share of rounds that use a Prefect server and stop it, which are slow",
    )
    options = parser.parse_args()
    mark_our_processes()

    seeds = range(options.seed, options.seed + options.rounds)
    plans = {seed: draw(seed, options.server_share) for seed in seeds}
    struck, exits, failed, server = Counter(), Counter(), 0, None
    with ExitStack() as stack:
        if any(plan.prefect for plan in plans.values()):
            server = RealServer(stack.enter_context(tempfile.TemporaryDirectory())).start()
            stack.callback(server.stop)
        # The rounds that stop the server take turns.
        pools = {False: ThreadPoolExecutor(options.jobs), True: ThreadPoolExecutor(1)}
        for pool in pools.values():
            stack.callback(pool.shutdown, cancel_futures=True)
        rounds = [pools[p.prefect].submit(play, seed, p, server) for seed, p in plans.items()]
        for done in as_completed(rounds):
            seed, played = done.result()
            struck += played.struck
            exits[played.exit_code] += 1
            failed += bool(played.problems)
            print(f"seed {seed}: exit {played.exit_code}; {'; '.join(+played.struck)}", flush=True)
            if played.problems:
                lines = (*played.problems, f"see {played.folder}")
                print(*(f"  {line}" for line in lines), sep="\n", flush=True)

    print(f"\n{options.rounds - failed} of {options.rounds} rounds passed")
    for kind, count in sorted(
        (struck + Counter({f"exit {e}": n for e, n in exits.items()})).items()
    ):
        print(f"{count:5}  {kind}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
