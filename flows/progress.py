"""How far a run has come. The UI refreshes a run's log by itself, but not its artifacts."""

import time
from collections.abc import Sequence
from contextlib import suppress

import httpx
from prefect import get_run_logger

from npuflow.flows.run_page import RunPage
from npuflow.records.events import BatchPassed, CaseEnded, CasesAdded, Event
from npuflow.records.record import Record

_EVERY_S = 2.0
_LONGEST_PAUSE_S = 60.0
_PAUSE_PER_S = 0.2  # so a short run has a few lines, and a night does not have thousands


class FlowProgress:
    def __init__(self, page: RunPage, suite: str, cases: int, ended: int, failed: int) -> None:
        self.cases, self.ended, self.failed = cases, ended, failed
        self._page = page
        self._suite = suite
        self._began_s = self._shown_s = self._logged_s = time.monotonic()
        self._logged = ended

    def hear(self, event: Event) -> None:
        if isinstance(event, CaseEnded):
            self.ended += 1
            self.failed += event.outcome.status == "FAIL"
        elif isinstance(event, BatchPassed):
            self.ended += len(event.cases)
        elif isinstance(event, CasesAdded):
            self.cases += len(event.cases) - 1

    def count(self, records: Sequence[Record]) -> None:
        """For a fleet, which hears no events."""
        results = [case for record in records for case in record.cases.values() if case.ended]
        self.ended, self.failed = len(results), sum(case.status == "FAIL" for case in results)

    def show(self, is_last: bool = False) -> None:
        now_s = time.monotonic()
        if not is_last and now_s - self._shown_s < _EVERY_S:
            return
        said = f"{self.ended:,} of {self.cases:,} cases have ended, and {self.failed:,} failed."
        pause_s = min(_PAUSE_PER_S * (self._logged_s - self._began_s), _LONGEST_PAUSE_S)
        if self.ended != self._logged and (is_last or now_s - self._logged_s >= pause_s):
            get_run_logger().info("%s", said)
            self._logged, self._logged_s = self.ended, now_s
        with suppress(httpx.HTTPError):
            self._page.show_progress(self._suite, self.ended, self.cases, said)
        self._shown_s = time.monotonic()
