"""Serve the reports and the logs of this host's runs, behind the password of Prefect's API.

An address names a run's id and its folder, as `api.results_path` writes them. Only a folder with
that run's journal is served, so a link never shows a later run that has taken the folder.
"""

import base64
import hmac
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from npuflow.records.journal import JOURNAL_NAME
from npuflow.records.layout import LOGS
from npuflow.reports.writer import REPORT_FILES
from npuflow.runner.results.folder import PREVIOUS
from npuflow.server.api import RESULTS_COOKIE

_ROOT = "/api/results/"
_HEAD_BYTES = 4096  # of the journal, which hold the run's id
_TYPES = {"report.html": "text/html", "timeline.svg": "image/svg+xml"}
_OF_THE_REPORT = "default-src 'self' 'unsafe-inline' data: blob:"
_MISSING = "This file is not here. It is not written yet, or the run's results have been removed."

# A click on a link sends no password. Prefect's UI keeps it in the browser, so this page trades it
# for a cookie. The cookie is not the password, since a browser sends it to every port of a host.
_SIGN_IN = """<!doctype html><meta charset="utf-8"><title>npuflow</title>
<p hidden><a href="/" target="_blank">Sign in to Prefect</a>, and then reload this page.</p>
<script type="module">
const ask = (headers) => fetch(location.href, {method: "HEAD", headers});
await ask({Authorization: `Basic ${localStorage.getItem("prefect-password")}`});
if ((await ask({})).status === 401) document.querySelector("p").hidden = false;
else location.reload();
</script>
"""


class WithResults:
    def __init__(self, app: ASGIApp, password: str) -> None:
        self._app = app
        self._authorization = f"Basic {base64.b64encode(password.encode()).decode()}"
        self._token = secrets.token_hex(16)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_ours = scope["type"] == "http" and scope["path"].startswith(_ROOT)
        app = self._answer(Request(scope)) if is_ours else self._app
        await app(scope, receive, send)

    def _answer(self, request: Request) -> Response:
        has_password = _matches(request.headers.get("authorization", ""), self._authorization)
        if not has_password and not _matches(request.cookies.get(RESULTS_COOKIE, ""), self._token):
            return HTMLResponse(_SIGN_IN, 401, {"Cache-Control": "no-store"})
        response = _file(request.scope["path"].removeprefix(_ROOT))
        response.set_cookie(RESULTS_COOKIE, self._token, path=_ROOT, httponly=True)
        return response


def _matches(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


def _file(address: str) -> Response:
    """Whatever a test has written is plain text, which a browser may not take for a page."""
    with suppress(OSError, ValueError, RuntimeError):
        run_id, encoded, wanted = address.split("/", 2)
        named = Path(os.fsdecode(base64.urlsafe_b64decode(encoded))).resolve()
        folder = named if _holds(named, run_id) else named / PREVIOUS
        path = (folder / wanted).resolve()
        name = path.relative_to(folder).as_posix()
        is_served = name in (*REPORT_FILES, JOURNAL_NAME) or name.startswith(f"{LOGS}/")
        if is_served and _holds(folder, run_id) and path.is_file():
            headers = {
                "Content-Security-Policy": _OF_THE_REPORT if name == "report.html" else "sandbox",
                "X-Content-Type-Options": "nosniff",
                "Cache-Control": "private, no-cache",
            }
            return FileResponse(path, headers=headers, media_type=_TYPES.get(name, "text/plain"))
    return PlainTextResponse(_MISSING, 404)


def _holds(folder: Path, run_id: str) -> bool:
    if not (folder / JOURNAL_NAME).is_file():
        return False
    with (folder / JOURNAL_NAME).open("rb") as journal:
        found = re.search(rb'"run_id":"([\w-]+)"', journal.read(_HEAD_BYTES))
    return bool(found and found[1].decode() == run_id)
