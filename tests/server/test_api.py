import json
import os
from email.utils import formatdate

import httpx
import pytest
from real_server import behind_proxy, mock_server

from npuflow.server.api import Api, api_problem, is_refusal
from npuflow.suites.errors import MachineError

OK = (200, {}, "0")


@pytest.fixture
def pauses(monkeypatch):
    """Each pause between two tries, on a clock that only they move."""
    taken = []

    class Clock:
        sleep, time, monotonic = taken.append, lambda: 1e9, lambda: sum(taken)

    monkeypatch.setattr("npuflow.server.api.time", Clock)
    return taken


@pytest.mark.parametrize("retry_after", ["7", formatdate(1e9 + 7, usegmt=True)])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_server_asks(pauses, retry_after):
    answers = [(429, {"Retry-After": retry_after}, "")] * 2 + [OK]
    with mock_server(lambda _: answers.pop(0)) as (url, _), Api({"PREFECT_API_URL": url}) as api:
        assert api_problem(api) is None
    assert pauses == [7, 7]


@pytest.mark.parametrize("status", [429, 502, 503])
def test_a_server_that_stays_busy_is_given_up_on_but_has_not_refused(pauses, status):
    with (
        mock_server(lambda _: (status, {}, "")) as (url, requests),
        Api({"PREFECT_API_URL": url}) as api,
        pytest.raises(httpx.HTTPStatusError) as raised,
    ):
        api.post("/flows/count")
    assert len(requests) > 10 and not is_refusal(raised.value)


def test_an_expired_csrf_token_is_replaced():
    valid = {"token": "first"}

    def answer(request):
        if request.path.startswith("/csrf-token?client="):
            return 200, {}, json.dumps(valid)
        return OK if request.headers["Prefect-Csrf-Token"] == valid["token"] else (403, {}, "")

    with mock_server(answer) as (url, requests), Api({"PREFECT_API_URL": url}) as api:
        api.post("/flows/count")
        valid["token"] = "second"
        api.post("/flows/count")
    assert [request.command for request in requests] == ["POST", "GET", "POST"] * 2


def test_a_wrong_password_is_named_and_not_shown():
    with mock_server(lambda _: (403, {}, "")) as (url, requests):
        problem = api_problem(Api({"PREFECT_API_URL": url.replace("//", "//me:secret@")}))
    assert "refuses us" in problem and "secret" not in problem and len(requests) == 2


def test_only_a_server_on_another_host_is_reached_through_the_proxy(monkeypatch):
    with mock_server(lambda _: OK) as (proxy, proxied), mock_server(lambda _: OK) as (url, direct):
        monkeypatch.setattr(os, "environ", behind_proxy(proxy))
        for each in (url, url.replace("127.0.0.1", "localhost"), "http://prefect.invalid"):
            assert api_problem(Api({"PREFECT_API_URL": each})) is None
    assert len(direct) == 2
    assert [request.path for request in proxied] == ["http://prefect.invalid/flows/count"]


@pytest.mark.parametrize(
    "settings",
    [
        {"PREFECT_API_URL": "http://localhost:port/api"},
        {"PREFECT_API_URL": "http://localhost", "PREFECT_CLIENT_CUSTOM_HEADERS": "{"},
        {"PREFECT_API_URL": "https://localhost", "PREFECT_API_SSL_CERT_FILE": "/no/such.pem"},
    ],
)
def test_a_bad_setting_is_an_error_of_ours(settings):
    with pytest.raises(MachineError, match="cannot be used"):
        Api(settings)
