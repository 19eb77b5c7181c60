"""What the reports cost at the end of a run, for staged runs on eight cards.

    PYTHONPATH=tests/support python benchmarks/reports.py

Time is CPU time. It is also given as a multiple of reading the run's journal, which any report
must do. The first row includes loading Jinja and compiling the page, as every run does.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

from staged_runs import StagedRun, play, random_cases

from npuflow.records.journal import read_record
from npuflow.reports.writer import write_reports


def measure(cases: int, folder: Path) -> str:
    suite = random_cases(cases, seed=1, edges=0.02)
    run = StagedRun(folder, suite, cards=tuple("01234567"), jobs=16, predicted_s=1.0)
    play(run, seed=1, failing=0.005, output=b"a line of output\n" * 1000).save()
    del run, suite
    started_s = time.process_time()
    record = read_record(folder)
    read_s = time.process_time() - started_s
    write_reports(record)
    write_s = time.process_time() - started_s - read_s
    page_mib = (folder / "report.html").stat().st_size / 2**20
    return f"{cases:>6} {write_s:>8.2f} {write_s / read_s:>9.1f} {page_mib:>9.1f}"


def main() -> None:
    print(" cases  seconds  journals  page MiB")
    for cases in (300, 5000):
        with TemporaryDirectory() as folder:
            print(measure(cases, Path(folder)))


if __name__ == "__main__":
    main()
