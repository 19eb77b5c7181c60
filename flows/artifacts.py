"""What a flow run shows in Prefect besides its tasks: artifacts, events and its final state."""

import base64
import re
import threading
from contextlib import suppress
from typing import Any
from uuid import UUID

from prefect import State
from prefect.artifacts import create_image_artifact, create_markdown_artifact, create_table_artifact
from prefect.client.orchestration import SyncPrefectClient
from prefect.events import emit_event
from prefect.states import Cancelled, Completed, Crashed, Failed

from npuflow.records.record import Record
from npuflow.reports.markdown import escaped, failure_rows
from npuflow.reports.results import headline
from npuflow.reports.text import listed, one_line
from npuflow.runner.flow_link import CANCELLED


class ProgressArtifact:
    def __init__(self, client: SyncPrefectClient, flow_run: UUID) -> None:
        self._client = client
        self._flow_run = flow_run
        self._id: str | None = None
        self._shown: dict[str, object] = {}
        self._lock = threading.Lock()

    def show(self, record: Record) -> None:
        with self._lock:
            cases, failed = record.cases.values(), len(record.failures)
            done = sum(case.ended is not None for case in cases)
            shown: dict[str, object] = {
                "data": 100.0 * done / max(len(cases), 1),
                "description": f"{done} of {len(cases)} cases have ended, and {failed} failed.",
            }
            if self._id is None:
                new = {"type": "progress", "key": _key(record, "progress"), **shown}
                new["flow_run_id"] = str(self._flow_run)
                self._id = self._client.request("POST", "/artifacts/", json=new).json()["id"]
            elif shown != self._shown:
                self._client.request(
                    "PATCH", "/artifacts/{id}", path_params={"id": self._id}, json=shown
                )
            self._shown = shown


def publish_reports(record: Record) -> None:
    """Post the summary, the failures and the timeline, as far as the runner wrote them."""
    if rows := failure_rows(record):
        about = "Each failed case, with its log and the command that repeats it."
        create_table_artifact(rows, _key(record, "failures"), about)
    if record.end:
        with suppress(FileNotFoundError):
            summary = (record.folder / "summary.md").read_text(encoding="utf-8")
            create_markdown_artifact(summary, _key(record, "summary"), escaped(headline(record)))
            image = base64.b64encode((record.folder / "timeline.svg").read_bytes()).decode()
            about = "What each card and worker did, and why a card was idle."
            create_image_artifact(
                f"data:image/svg+xml;base64,{image}", _key(record, "timeline"), about
            )


def _key(record: Record, artifact: str) -> str:
    """The UI shows it as the title, and lists a key's artifacts from run to run."""
    return re.sub(r"[^a-z0-9]+", "-", f"npuflow {record.start.suite[:100].lower()} {artifact}")


def final_state(
    record: Record | None, exit_code: int, message: str, cancelled: bool = False
) -> State[Any]:
    """Completed only for exit 0. `cancelled` says that the flow asked the runner to stop."""
    if record and not message:
        counts = record.summary
        message = f"{counts['PASS']} passed, {counts['FAIL']} failed, {counts['SKIP']} skipped"
        if record.failures:
            message += f". Failed: {listed([case.case.id for case in record.failures], 10)}"
        if record.stop:
            message = f"Ended early: {one_line(record.stop.reason)}. {message}"
    if exit_code == 0:
        return Completed(message=message)
    if exit_code == 128 + 9:
        return Crashed(message=message)
    if (cancelled and exit_code == CANCELLED.exit_code) or (record and record.stop == CANCELLED):
        return Cancelled(message=message)
    return Failed(message=message)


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
