"""What the reports cost for staged runs, and how soon their page can be used.

    PYTHONPATH=tests/support python benchmarks/reports.py [CASES...]

It takes about three minutes and 2 GiB. "mixed" cases have three stages, edges and 2% failures, on
eight cards. "tiny" ones are quiet tests on two cards, of which one in 5,000 fails.

The reports' time is CPU time, with their imports. It is also given as a multiple of turning as many
rows of report.json into text with `json.dumps`. Memory is what the reports add to the peak of their
process. The page is usable once Chromium has shown the table. "CPU s" is what the page's process
had used by then. The page then gets its first search.
"""

import json
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

MOST_MIXED = 50_000


def write(cases: int, folder: Path) -> str:
    from staged_runs import StagedRun, play, random_cases, tiny_tests

    from npuflow.reports.writer import write_reports

    def peak_mib() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    if cases > MOST_MIXED:
        kind, record = "tiny", tiny_tests(folder, cases, failing_every=5000)
    else:
        suite = random_cases(cases, seed=1, edges=0.02)
        run = StagedRun(folder, suite, cards=tuple("01234567"), jobs=16, predicted_s=1.0)
        play(run, seed=1, failing=0.02, output=b"a line of output\n" * 1000)
        kind, record = "mixed", run.record()
    started_s, before_mib = time.process_time(), peak_mib()
    write_reports(record)
    write_s, added_mib = time.process_time() - started_s, peak_mib() - before_mib
    with (folder / "report.json").open() as report:
        row = json.loads(next(line for line in report if '"example":"' in line).rstrip(",\n"))
    started_s = time.process_time()
    for _ in range(cases):
        json.dumps(row)
    ratio = write_s / (time.process_time() - started_s)
    return f"{kind:>6} {write_s:>8.2f} {ratio:>6.1f} {added_mib:>10.0f}"


def open_page(path: Path) -> str:
    from real_browser import chromium

    with chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(300_000)
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable")
        started_s = time.monotonic()
        page.goto(path.as_uri())
        page.wait_for_selector("tr.row")
        usable_s = time.monotonic() - started_s
        metrics = session.send("Performance.getMetrics")["metrics"]
        cpu_s = next(metric["value"] for metric in metrics if metric["name"] == "ProcessTime")
        started_s = time.monotonic()
        page.fill("#search", "op7 bf16")
        search_s = time.monotonic() - started_s
    return f"{path.stat().st_size / 2**20:>9.1f} {usable_s:>9.1f} {cpu_s:>6.1f} {search_s:>9.1f}"


def main() -> None:
    print("  cases   kind  seconds  dumps  added MiB  page MiB  usable s  CPU s  search s")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
        for cases in map(int, sys.argv[1:] or (300, 5000, 200_000, 500_000)):
            with TemporaryDirectory() as folder:
                reports = processes.submit(write, cases, Path(folder)).result()
                print(f"{cases:>7} {reports} {open_page(Path(folder) / 'report.html')}", flush=True)


if __name__ == "__main__":
    main()
