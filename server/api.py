"""Short calls to the configured Prefect server, for callers that must not wait out an outage."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.settings import PREFECT_API_URL, PREFECT_CLIENT_MAX_RETRIES, temporary_settings

TIMEOUT_S = 10.0

# Growing pauses would leave few tries, and a busier writer could win every one of them.
_BUSY_PAUSES_S = (0.01, 0.02, 0.05, *[0.1] * 31)


@contextmanager
def brief_client() -> Iterator[SyncPrefectClient]:
    """A client that retries a busy server only. Its failures are `httpx.HTTPError`."""
    with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
        client = get_client(httpx_settings={"timeout": TIMEOUT_S}, sync_client=True)
        client._client.send = _while_busy(client._client.send)  # type: ignore[method-assign]
        with client:
            yield client


def _while_busy(send: Callable[..., httpx.Response]) -> Callable[..., Any]:
    """On SQLite, a write that collides with another gets 503, and its connection is dropped."""

    def patient_send(*args: Any, **kwargs: Any) -> httpx.Response:
        for pause_s in _BUSY_PAUSES_S:
            try:
                return send(*args, **kwargs)
            except httpx.HTTPStatusError as error:
                if error.response.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                    raise
            except (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError):
                pass
            time.sleep(pause_s)
        return send(*args, **kwargs)

    return patient_send


def is_refusal(error: httpx.HTTPError) -> bool:
    """Whether asking again is useless, as it is not in an outage or under a rate limit."""
    if not isinstance(error, httpx.HTTPStatusError):
        return False
    passing = (httpx.codes.REQUEST_TIMEOUT, httpx.codes.TOO_MANY_REQUESTS)
    return error.response.is_client_error and error.response.status_code not in passing


def api_problem() -> str | None:
    """Why the configured server cannot be used, if it cannot."""
    url = httpx.URL(PREFECT_API_URL.value()).copy_with(userinfo=b"")
    try:
        with brief_client() as client:
            # Unlike the health check, this needs the password.
            client.request("POST", "/flows/count", json={})
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            return f"{url} refuses us. Set PREFECT_API_AUTH_STRING, or PREFECT_API_KEY"
        return f"{url} answers {status}. PREFECT_API_URL should end in /api"
    except httpx.HTTPError as error:
        return f"{url} does not answer ({error}). Start that server, or unset PREFECT_API_URL"
    return None


def recorded_tasks(client: SyncPrefectClient, flow_run: UUID) -> int:
    """How many of the flow run's tasks the server has stored in a final state."""
    final = {"type": {"any_": ["COMPLETED", "FAILED", "CANCELLED", "CRASHED"]}}
    query = {"task_runs": {"flow_run_id": {"any_": [str(flow_run)]}, "state": final}}
    return int(client.request("POST", "/task_runs/count", json=query).json())
