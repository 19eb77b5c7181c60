"""Short calls to a Prefect server over plain HTTP, for callers that must wait neither for Prefect
to be imported nor for an outage to end.
"""

import base64
import json
import os
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4

import httpx

from npuflow.server.settings import API_URL, PASSWORD, is_local
from npuflow.suites.errors import MachineError

TIMEOUT_S = 10.0
FINAL_STATES = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")
RESULTS_LABEL = "npuflow.results"
RESULTS_COOKIE = "npuflow-results"

_API_VERSION = "0.8.4"
_BUSY_S = 5.0
_RATE_LIMITED_S = 90.0
_MOST_BUSY_PAUSE_S = 0.1  # longer pauses leave few tries, and a busier writer could win them all
_PASSING = (408, 429, 502, 503)
_DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)


class Api(httpx.Client):
    """Tries again when a server is busy, but not when it is down. Raises `httpx.HTTPError`."""

    def __init__(self, settings: Mapping[str, str], timeout_s: float = TIMEOUT_S) -> None:
        self.settings, url = settings, settings[API_URL]
        try:
            super().__init__(
                base_url=url,
                headers=_headers(settings),
                verify=_tls(settings) if url.lower().startswith("https:") else False,
                trust_env=not is_local(url),
                timeout=timeout_s,
                follow_redirects=True,
            )
        except (httpx.InvalidURL, ValueError, TypeError, OSError, ImportError) as error:
            raise MachineError(
                f"The Prefect server's URL, headers, certificate or proxy cannot be used: {error}. "
                f"Fix the setting, or unset {API_URL}."
            ) from None
        self._csrf = {"Prefect-Csrf-Client": str(uuid4())}

    @property
    def shown_url(self) -> str:
        return str(self.base_url.copy_with(userinfo=b"")).rstrip("/")

    @property
    def ui_url(self) -> str:
        """Prefect Cloud has its UI on another host, and its paths in the singular."""
        guess = self.shown_url.removesuffix("/api").replace("/api/accounts/", "/account/")
        guess = guess.replace("//api.prefect.cloud", "//app.prefect.cloud")
        return os.environ.get("PREFECT_UI_URL") or guess.replace("/workspaces/", "/workspace/")

    def call(self, method: str, path: str, body: object = None, but: tuple[int, ...] = ()) -> Any:
        """The response, or None if its status is one of the expected refusals in `but`."""
        try:
            return self.request(method, path, json=body)
        except httpx.HTTPStatusError as error:
            if error.response.status_code not in but:
                raise
        return None

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        """On SQLite, a write that collides with another gets 503, and its connection is dropped."""
        began_s, pause_s, tokens_left = time.monotonic(), 0.01, 3
        while True:
            request.headers.update(self._csrf)
            wait_s, patience_s = min(pause_s, _MOST_BUSY_PAUSE_S), _BUSY_S
            try:
                response = super().send(request, **options)
                if response.is_success:
                    return response
                status = response.status_code
                if status == 403 and request.method != "GET" and tokens_left and self._new_token():
                    tokens_left -= 1
                    continue
                said = f"{status} {response.reason_phrase} for {request.url.path}"
                raise httpx.HTTPStatusError(said, request=request, response=response)
            except (httpx.HTTPStatusError, *_DROPPED) as error:
                if isinstance(error, httpx.HTTPStatusError):
                    if error.response.status_code not in _PASSING:
                        raise
                    asked_s = _retry_after_s(error.response)
                    if asked_s is not None or error.response.status_code == 429:
                        wait_s, patience_s = max(asked_s or 0, pause_s), _RATE_LIMITED_S
                if time.monotonic() + wait_s > began_s + patience_s:
                    raise
            time.sleep(wait_s)
            pause_s *= 2

    def _new_token(self) -> bool:
        """False if the server does not use CSRF tokens."""
        with suppress(httpx.HTTPStatusError, ValueError, KeyError):
            answer = self.get("/csrf-token", params={"client": self._csrf["Prefect-Csrf-Client"]})
            self._csrf = self._csrf | {"Prefect-Csrf-Token": answer.json()["token"]}
            return True
        return False


def _headers(settings: Mapping[str, str]) -> dict[str, str]:
    headers = dict(json.loads(settings.get("PREFECT_CLIENT_CUSTOM_HEADERS") or "{}"))
    if password := settings.get(PASSWORD):
        headers["Authorization"] = f"Basic {base64.b64encode(password.encode()).decode()}"
    elif key := settings.get("PREFECT_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    return {"X-PREFECT-API-VERSION": _API_VERSION, **headers}


def _tls(settings: Mapping[str, str]) -> ssl.SSLContext | bool:
    skip = settings.get("PREFECT_API_TLS_INSECURE_SKIP_VERIFY", "").lower()
    if skip in ("1", "true", "t", "yes", "y", "on"):
        return False
    certificate = settings.get("PREFECT_API_SSL_CERT_FILE")
    return ssl.create_default_context(cafile=certificate) if certificate else True


def _retry_after_s(response: httpx.Response) -> float | None:
    """The header holds either seconds or a date."""
    text = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    return None


def current_api() -> Api:
    """The server that Prefect itself uses here. In a flow, that may be its temporary server."""
    from prefect.context import FlowRunContext
    from prefect.settings import get_current_settings

    settings = get_current_settings().to_environment_variables(exclude_unset=True)
    if context := FlowRunContext.get():
        settings[API_URL] = str(context.client.api_url)
    return Api(settings)


def is_refusal(error: httpx.HTTPError) -> bool:
    """Whether asking again is useless, as it is not in an outage or under a rate limit."""
    if not isinstance(error, httpx.HTTPStatusError):
        return False
    return error.response.is_client_error and error.response.status_code not in _PASSING


def api_problem(api: Api | None = None) -> str | None:
    """Why the server cannot be used, if it cannot. By default that is the current one."""
    if api is None:
        with current_api() as api:
            return api_problem(api)
    url = api.shown_url
    try:
        api.post("/flows/count", json={})  # unlike the health check, this needs the password
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            return f"{url} refuses us. Set PREFECT_API_AUTH_STRING, or PREFECT_API_KEY"
        fix = "Try again later" if not is_refusal(error) else f"{API_URL} should end in /api"
        return f"{url} answers {status}. {fix}"
    except httpx.HTTPError as error:
        return f"{url} does not answer ({error}). Start that server, or unset {API_URL}"
    return None


def recorded_tasks(api: Api, flow_run: UUID) -> int:
    """How many of the flow run's tasks the server has stored in a final state."""
    final = {"type": {"any_": FINAL_STATES}}
    query = {"task_runs": {"flow_run_id": {"any_": [str(flow_run)]}, "state": final}}
    return int(api.post("/task_runs/count", json=query).json())


def results_path(run_id: str, folder: Path) -> str:
    """Where in its API a server of our own serves this run's results, if they are on its host."""
    return f"/results/{run_id}/{base64.urlsafe_b64encode(os.fsencode(folder)).decode()}"


def read_flow_run(api: Api, flow_run: UUID) -> dict[str, Any] | None:
    """None if someone has deleted it."""
    # A proxy can answer 404 too, so we ask for a list.
    query = {"flow_runs": {"id": {"any_": [str(flow_run)]}}}
    return next(iter(api.post("/flow_runs/filter", json=query).json()), None)


def current_state(api: Api, flow_run: UUID) -> dict[str, Any] | None:
    found = read_flow_run(api, flow_run)
    return found["state"] if found else None


def end_flow_run(api: Api, flow_run: UUID, message: str, kind: str | None = None) -> None:
    """End it from outside Prefect's engine, with a message that names its results.

    A verdict that it has by now stays. With no `kind`, it has crashed or been cancelled.
    """
    if not (found := read_flow_run(api, flow_run)):
        return
    state = found["state"]
    if state["type"] in FINAL_STATES:
        kind, message = state["type"], state["message"] or message
    kind = kind or ("CANCELLED" if state["type"] == "CANCELLING" else "CRASHED")
    if folder := (found["labels"] or {}).get(RESULTS_LABEL):
        message = naming_results(message, folder)
    if (kind, message) != (state["type"], state["message"]):
        ended = {"state": {"type": kind, "message": message}, "force": True}
        api.post(f"/flow_runs/{flow_run}/set_state", json=ended)


def naming_results(message: str, folder: str) -> str:
    ending = f". Results: {folder}"
    return message if message.endswith(ending) else message.rstrip(".") + ending
