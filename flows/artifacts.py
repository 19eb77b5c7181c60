"""What a flow run shows in Prefect besides its tasks: artifacts, events and its final state."""

import base64
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import State
from prefect.artifacts import create_image_artifact, create_markdown_artifact, create_table_artifact
from prefect.client.schemas.objects import StateType
from prefect.events import emit_event

from npuflow.records.events import Outcome
from npuflow.records.record import Record
from npuflow.reports.markdown import _cell, escaped, failure_rows
from npuflow.reports.results import headline
from npuflow.runner.flow.link import CANCELLED
from npuflow.server.api import Api
from npuflow.server.private_api import QuietState
from npuflow.suites.text import counted, duration, listed, one_line, printable

_MOST_ROWS = 1000  # a browser draws them all at once


class ProgressArtifact:
    """Posted over `Api`, since Prefect's own functions would wait out an outage."""

    def __init__(self, api: Api, flow_run: UUID) -> None:
        self._api = api
        self._flow_run = flow_run
        self._id: str | None = None
        self._shown: dict[str, object] = {}

    def show(self, record: Record) -> None:
        cases, failed = record.cases.values(), len(record.failures)
        done = sum(case.ended is not None for case in cases)
        shown: dict[str, object] = {
            "data": 100.0 * done / max(len(cases), 1),
            "description": f"{done} of {len(cases)} cases have ended, and {failed} failed.",
        }
        if self._id is None:
            new = {"type": "progress", "key": artifact_key(record, "progress"), **shown}
            new["flow_run_id"] = str(self._flow_run)
            self._id = self._api.post("/artifacts/", json=new).json()["id"]
        elif shown != self._shown:
            self._api.patch(f"/artifacts/{self._id}", json=shown)
        self._shown = shown


def publish_reports(record: Record, files: Path | None = None) -> None:
    """Post the failures, the summary and the timeline, as far as the runner wrote them.

    `files` is the results folder, or a copy of its reports.
    """
    files = files or record.folder
    if rows := failure_rows(record):
        about = "Each failed case, with its log and the command that repeats it."
        create_table_artifact(rows, artifact_key(record, "failures"), about)
    _publish_inner_tests(record)
    if record.end:
        with suppress(FileNotFoundError):
            summary = (files / "summary.md").read_text(encoding="utf-8")
            create_markdown_artifact(
                summary, artifact_key(record, "summary"), escaped(headline(record))
            )
            image = base64.b64encode((files / "timeline.svg").read_bytes()).decode()
            about = "What each card and worker did, and why a card was idle."
            create_image_artifact(
                f"data:image/svg+xml;base64,{image}", artifact_key(record, "timeline"), about
            )


def _publish_inner_tests(record: Record) -> None:
    tests = [(name, test) for name, case in record.cases.items() for test in case.tests]
    tests.sort(key=lambda pair: pair[1].status != "FAIL")
    rows = [
        {
            "case": _cell(one_line(case)),
            "test": _cell(one_line(test.name)),
            "status": test.status,
            "took": duration(test.duration_s),
            "message": _cell(one_line(test.message)),
        }
        for case, test in tests[:_MOST_ROWS]
    ]
    if rows:
        about = f"The tests inside the cases, with the failed ones first.{_cut(len(tests))}"
        create_table_artifact(rows, artifact_key(record, "tests"), about)


def _cut(rows: int) -> str:
    if rows <= _MOST_ROWS:
        return ""
    return f" The first {_MOST_ROWS:,} of {counted(rows, 'row')} are here, and all in report.html."


def artifact_key(record: Record, artifact: str) -> str:
    """The UI shows it as the title, and lists a key's artifacts from run to run."""
    return re.sub(r"[^a-z0-9]+", "-", f"npuflow {record.start.suite[:100].lower()} {artifact}")


def final_state(
    record: Record | None, exit_code: int, message: str, cancelled: bool = False
) -> State[Any]:
    """Completed only for exit 0. `cancelled` says that the flow asked the runner to stop."""
    if record:
        message = f"{(message or _summary(record)).rstrip('.')}. Results: {record.folder}"
    kind = StateType.FAILED
    if exit_code == 0:
        kind = StateType.COMPLETED
    elif exit_code == 128 + 9:
        kind = StateType.CRASHED
    elif (cancelled and exit_code == CANCELLED.exit_code) or (record and record.stop == CANCELLED):
        kind = StateType.CANCELLED
    return QuietState(type=kind, message=printable(message))


def _summary(record: Record) -> str:
    counts = record.summary
    sentences = [f"{counts['PASS']} passed, {counts['FAIL']} failed, {counts['SKIP']} skipped"]
    if record.stop:
        sentences.insert(0, f"Ended early: {one_line(record.stop.reason)}")
    blocked = [case for case in record.cases.values() if case.outcome is Outcome.BLOCKED]
    for title, cases in (("Failed", record.failures), ("Blocked", blocked)):
        if cases:
            sentences.append(f"{title}: {listed([case.case.id for case in cases], 10)}")
    return ". ".join(sentences)


def announce(suite: str, record: Record | None, exit_code: int, state: State[Any]) -> None:
    """Emit npuflow.suite.finished, and npuflow.suite.failed too unless the suite passed."""
    resource = {"prefect.resource.id": f"npuflow.suite.{suite}", "prefect.resource.name": suite}
    payload: dict[str, Any] = {"suite": suite, "exit_code": exit_code, "message": state.message}
    if record:
        payload |= {
            "summary": record.summary,
            "failed": [case.case.id for case in record.failures[:100]],
            "commit": record.start.commit,
            "host": record.start.host,
            "results": str(record.folder),
        }
    for event in ("finished", "failed") if exit_code else ("finished",):
        emit_event(f"npuflow.suite.{event}", resource, payload=payload)
