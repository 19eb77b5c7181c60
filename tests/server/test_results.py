"""What a server of our own serves of a results folder, and to whom."""

import asyncio
from urllib.parse import quote

import httpx
import pytest
from staged_runs import StagedRun, planned

from npuflow.records.journal import Journal
from npuflow.server.api import results_path
from npuflow.server.results import WithResults

RIGHT = ("me", "word")


@pytest.fixture
def results(tmp_path):
    (folder := tmp_path / "my résults").mkdir()
    start = StagedRun(folder, [planned("a", "r")]).start
    journal = Journal(folder)
    journal.append(start)
    journal.close()
    for name in ("report.html", "logs/a.html", "work/key", "../key"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("<script></script>")
    (folder / "logs" / "out").symlink_to(tmp_path / "key")
    (folder / "logs" / "in").symlink_to(folder / "work" / "key")
    return folder, start.run_id


def server():
    app = WithResults(None, ":".join(RIGHT))

    def get(folder, run_id, name, auth=RIGHT, **headers):
        async def ask():
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
                url = f"http://localhost/api{results_path(run_id, folder)}/{quote(name, safe='')}"
                return await client.get(url, auth=auth, headers=headers)

        return asyncio.run(ask())

    return get


def test_the_report_needs_the_password_or_the_cookie_that_it_earns(results):
    get = server()
    for auth in (None, ("me", "wröng")):
        assert get(*results, "report.html", auth, cookie="npuflow-results=").status_code == 401
    page = get(*results, "report.html")
    assert page.headers["content-type"].startswith("text/html")
    cookie = page.headers["set-cookie"].partition(";")[0]
    assert get(*results, "report.html", None, cookie=cookie).status_code == 200
    assert server()(*results, "report.html", None, cookie=cookie).status_code == 401


def test_a_log_is_text_whatever_its_name(results):
    headers = server()(*results, "logs/a.html").headers
    assert headers["content-type"].startswith("text/plain")
    assert headers["x-content-type-options"] == "nosniff"


@pytest.mark.parametrize(
    "name", ["../key", "logs/../work/key", "work/key", "logs/out", "logs/in", "logs", "", "a\0"]
)
def test_nothing_but_the_reports_and_the_logs_is_served(results, name):
    assert server()(*results, name).status_code == 404


def test_a_link_follows_its_run_to_previous_and_never_shows_another_run(results, tmp_path):
    folder, run_id = results
    assert server()(folder, "another", "report.html").status_code == 404
    folder.rename(tmp_path / "previous")
    assert server()(tmp_path, run_id, "report.html").status_code == 200
    assert server()(folder, run_id, "report.html").status_code == 404
