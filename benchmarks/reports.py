"""What the reports and the live view cost, for staged runs on eight cards.

    PYTHONPATH=tests/support python benchmarks/reports.py [CASES...]

Time is CPU time. It is also given as a multiple of reading the run's journal, which any report
must do. Each size gets a new process, so the reports' imports count, as they do in a run. Memory
is what the reports add to the peak of that process. The view prints to a file.
"""

import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory


def stage(cases: int, folder: Path) -> float:
    """Save a run, and return what the live view takes for each of its events, in seconds."""
    from staged_runs import StagedRun, play, random_cases

    from npuflow.cli.live import LiveView, Terminal
    from npuflow.records.record import Record

    suite = random_cases(cases, seed=1, edges=0.02)
    run = StagedRun(folder, suite, cards=tuple("01234567"), jobs=16, predicted_s=1.0)
    play(run, seed=1, failing=0.02, output=b"a line of output\n" * 1000).save()
    record, events = Record(folder, run.start), sorted(run.events, key=lambda event: event.at_s)
    started_s = time.process_time()
    with Path(os.devnull).open("w") as out, redirect_stdout(out), LiveView(Terminal()) as view:
        view.begin(record)
        for event in events:
            view.hear(event)
    return (time.process_time() - started_s) / len(events)


def write(folder: Path) -> str:
    from npuflow.records.journal import read_record
    from npuflow.reports.writer import write_reports

    def peak_mib() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    started_s = time.process_time()
    record = read_record(folder)
    read_s, read_mib = time.process_time() - started_s, peak_mib()
    write_reports(record)
    write_s = time.process_time() - started_s - read_s
    page_mib = (folder / "report.html").stat().st_size / 2**20
    return (
        f"{write_s:>8.2f} {write_s / read_s:>9.1f} {peak_mib() - read_mib:>10.0f} {page_mib:>9.1f}"
    )


def main() -> None:
    print(" cases  seconds  journals  added MiB  page MiB  view µs/event")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
        for cases in map(int, sys.argv[1:] or (300, 5000, 50_000)):
            with TemporaryDirectory() as folder:
                view_s = processes.submit(stage, cases, Path(folder)).result()
                reports = processes.submit(write, Path(folder)).result()
                print(f"{cases:>6} {reports} {view_s * 1e6:>14.1f}")


if __name__ == "__main__":
    main()
