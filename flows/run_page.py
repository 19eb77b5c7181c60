"""What a flow run shows in Prefect besides its tasks: its name, its links and its artifacts.

All goes over `Api`. Prefect's own functions take seconds to import, and would wait out an outage.
"""

import base64
import os
import re
import threading
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlsplit
from uuid import UUID

import httpx

from npuflow.flows.run_names import name_run
from npuflow.runner.flow.messages import Follow
from npuflow.server.api import RESULTS_COOKIE, RESULTS_LABEL, Api, read_flow_run, results_path
from npuflow.suites.text import printable

RESULTS_URL = "NPUFLOW_RESULTS_URL"
"""On a worker, the address at which the folder of all deployments' results is published."""


class RunPage:
    """Any method may raise `httpx.HTTPError`, and may then be called again, from any thread."""

    def __init__(self, api: Api, flow_run: UUID, kind: str, is_embedded: bool = False) -> None:
        """`kind` is for the run's name. An embedded server's address does not outlast it."""
        self.url: str | None = None
        """Where a browser finds the results folder, if anywhere."""
        self.api = api
        self.flow_run = flow_run
        self._kind = kind
        self.is_embedded = is_embedded
        self._link: str | None = None
        self._lock = threading.RLock()
        self._is_introduced = False
        self._posted: dict[str, str] = {}
        self._progress = ""

    def name(self, suite: str, commit: str | None = None) -> None:
        """For a run that has no journal yet."""
        if found := read_flow_run(self.api, self.flow_run):
            name_run(self.api, found, suite, self._kind, commit and commit[:8])

    def introduce(self, run: Follow) -> None:
        with self._lock:
            if not self._is_introduced and (found := read_flow_run(self.api, self.flow_run)):
                label = {RESULTS_LABEL: printable(str(run.results))}
                self.api.patch(f"/flow_runs/{self.flow_run}/labels", json=label)
                name_run(self.api, found, run.suite, self._kind, run.commit and run.commit[:8])
                self._find_results(run, is_deployed=bool(found["deployment_id"]))
            self._is_introduced = True

    def show_progress(self, suite: str, ended: int, cases: int, said: str) -> None:
        with self._lock:
            if "progress" not in self._posted:
                self.post(suite, "progress", "progress", 100.0 * ended / max(cases, 1), said)
            elif said != self._progress:
                shown = {"data": 100.0 * ended / max(cases, 1), "description": said}
                self.api.patch(f"/artifacts/{self._posted['progress']}", json=shown)
            self._progress = said

    def show_summary(self, run: Follow, files: Path) -> None:
        """`files` is the results folder, or a copy of its reports. A killed run has none."""
        self.introduce(run)
        with suppress(FileNotFoundError):
            summary = (files / "summary.md").read_text(encoding="utf-8")
            about = "The verdict, the problems, and where the time went."
            if self._link:
                about = f"[Open the report and the logs]({self._link}/report.html)"
                heading, verdict, rest = summary.split("\n\n", 2)
                summary = "\n\n".join((heading, verdict, about, rest))
            self.post(run.suite, "summary", "markdown", summary, about)

    def show_timeline(self, run: Follow, files: Path) -> None:
        with suppress(FileNotFoundError):
            image = base64.b64encode((files / "timeline.svg").read_bytes()).decode()
            about = "What each card and worker did, and why a card was idle."
            self.post(run.suite, "timeline", "image", f"data:image/svg+xml;base64,{image}", about)

    def post(self, suite: str, name: str, kind: str, data: object, about: str) -> None:
        """Once for each name. The UI shows the key as the title, and lists it from run to run."""
        key = re.sub(r"[^a-z0-9]+", "-", f"npuflow {suite[:100].lower()} {name}")
        artifact = {"type": kind, "key": key, "data": data, "description": about}
        with self._lock:
            if name not in self._posted:
                artifact["flow_run_id"] = str(self.flow_run)
                self._posted[name] = self.api.post("/artifacts/", json=artifact).json()["id"]

    def _find_results(self, run: Follow, is_deployed: bool) -> None:
        if is_deployed and (published := os.environ.get(RESULTS_URL, "").strip().rstrip("/")):
            own = quote(os.fsencode(Path(*run.results.parts[-2:])))
            self.url = self._link = f"{quote(published, safe='%/:@[]~')}/{own}"
            return
        path = results_path(run.run_id, run.results)
        with suppress(httpx.HTTPStatusError):
            # Only a server of our own sets a cookie here. Others may answer with their UI.
            if self.api.head(f"{path}/journal.jsonl").cookies.get(RESULTS_COOKIE):
                url = f"{self.api.ui_url}/api{path}"
                self.url = None if self.is_embedded else url
                self._link = urlsplit(url).path  # right under any name, and through a tunnel
