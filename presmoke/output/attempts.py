"""The attempts at each case, over a run and its retries on other cards, as presmoke's rows."""

import json

from npuflow.records.events import Stop
from npuflow.records.outcomes import Ending, Outcome
from npuflow.records.record import Record, StageRecord
from npuflow.reports.document import Document, report_json
from npuflow.reports.explanation import explain
from npuflow.suites.frozen import frozen

_OF_THE_CASE = ("example", "arch", "mode", "source", "id")


@frozen()
class PresmokeAttempt:
    row: Document
    """A result of report.json."""
    stages: list[StageRecord]
    record: Record


class Attempts:
    def __init__(self) -> None:
        self.records: list[Record] = []
        self.document: Document = {}
        """The first run's report.json."""
        self.by_case: dict[str, list[PresmokeAttempt]] = {}
        """By id, sorted by name and mode. A case that never started has one, with no stage."""
        self.stop: Stop | None = None

    def add(self, record: Record) -> None:
        document = json.loads("".join(report_json(record, explain(record))))
        self.records.append(record)
        self.document = self.document or document
        self.stop = record.stop
        for row in document["results"]:
            earlier = self.by_case.get(row["id"])
            if earlier and row["outcome"] in (Outcome.BLOCKED, Outcome.NOT_RUN):
                continue
            tried = [attempt for attempt in earlier or () if attempt.stages]
            self.by_case[row["id"]] = tried + _attempts(record, row)

    def abandon(self, reason: str, exit_code: int) -> None:
        self.stop = Stop(reason, exit_code)

    @property
    def final(self) -> list[Document]:
        return [attempts[-1].row for attempts in self.by_case.values()]

    @property
    def exit_code(self) -> int:
        if self.stop:
            return self.stop.exit_code
        statuses = {row["status"] for row in self.final}
        if len(self.records) > 1:
            return int("FAIL" in statuses or "PASS" not in statuses)
        return self.records[0].exit_code

    def to_retry(self) -> list[str]:
        """The cases that timed out and have not passed since, and those that they blocked."""
        again = [
            case
            for case, attempts in self.by_case.items()
            if attempts[-1].row["status"] == "FAIL"
            and any(attempt.row["outcome"] == Outcome.TIMED_OUT for attempt in attempts)
        ]
        blocked = {
            row["id"]: self.records[0].cases[row["id"]].case.needs
            for row in self.final
            if row["outcome"] == Outcome.BLOCKED
        }
        for case in again:  # which grows on the way
            again += [other for other in blocked if case in blocked[other] and other not in again]
        return again


def _attempts(record: Record, row: Document) -> list[PresmokeAttempt]:
    """One that a stop cut short and a resume repeated says nothing about its case."""
    own, attempts = record.cases[row["id"]], []
    for earlier in row["earlier_attempts"]:
        stages = [stage for stage in own.stages if stage.attempt == earlier["attempt"]]
        if stages[-1].failed:
            outcome = Outcome.TIMED_OUT if earlier["ending"] == Ending.TIMED_OUT else Outcome.FAILED
            case = {key: row[key] for key in _OF_THE_CASE} | {"status": "FAIL", "outcome": outcome}
            attempts.append(PresmokeAttempt(case | earlier, stages, record))
    last = {key: value for key, value in row.items() if key != "earlier_attempts"}
    return [*attempts, PresmokeAttempt(last, own.last_attempt, record)]
