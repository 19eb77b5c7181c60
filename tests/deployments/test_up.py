"""One real `npuflow up` serves the tests here. Each leaves it as it found it."""

import json
import os
import re
import shlex
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import httpx
import psutil
import pytest
from commands import NPUFLOW, eventually, npuflow
from git_repos import clone_of, commit_suite, git
from process_marks import is_alive
from real_browser import chromium
from real_server import SETTINGS, free_port, seed_database
from signals import send
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

pytestmark = pytest.mark.slow

MARKUP = "*a* <b>x</b> [x](y) `c` a|b __d__ &amp; ~~e~~ @f"
CASES = [
    {"name": "good", "run": "echo $http_proxy,$no_proxy > $NOTES/proxy"},
    {"name": "bad", "run": "echo wrong answer; false"},
    {"name": MARKUP, "run": f"echo 'said {MARKUP}'; false"},
    {"name": "stuck", "run": "echo $$ > $NOTES/stuck; exec sleep 600", "timeout": 600},
    {"name": "urgent", "run": "echo urgent >> $NOTES/order"},
    *(
        {
            "name": f"night{number}",
            "run": "echo night >> $NOTES/order; until [ -e $NOTES/go ]; do sleep 0.1; done",
        }
        for number in range(3)
    ),
]
AT_TWO = {"cron": "0 2 * * *", "timezone": "UTC"}
FINAL = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")


class Up:
    def __init__(self, folder):
        self.folder, self.process = folder, None
        self.remote = folder / "remote"
        commit_suite(self.remote, CASES)
        self.clone = clone_of(self.remote, folder / "ops")
        (folder / "cwd").mkdir()
        (folder / "cwd" / "prefect.toml").write_text("not [ toml")
        (folder / "cwd" / "profiles.toml").write_bytes(b"# caf\xe9\n")
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=f"{self.url}/api", timeout=60, trust_env=False)
        self.environ = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("PREFECT_", "NPUFLOW_"))},
            **SETTINGS,
            "PREFECT_SERVER_UI_ENABLED": "true",
            # On a slow host this service would cancel a missed night before our flow can skip it.
            "PREFECT_SERVER_SERVICES_LATE_RUNS_ENABLED": "false",
            "http_proxy": f"http://127.0.0.1:{free_port()}",  # nothing listens there
            "no_proxy": "",
            "NO_PROXY": "",
            "NOTES": str(folder),
            "NPUFLOW_HOME": str(folder / "home"),
            "NPUFLOW_LOCK_DIR": str(folder / "locks"),
            "PREFECT_HOME": str(folder / "client"),
        }

    def start(self, **environ):
        log = self.folder / "up.log"
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [NPUFLOW, "up", self.clone, f"--port={self.port}", "--cards=0", "--jobs=1"],
                env=self.environ | {"PREFECT_HOME": str(self.folder / "cwd")} | environ,
                cwd=self.folder / "cwd",
                stdout=output,
                stderr=output,
            )
        eventually(lambda: "The UI is" in log.read_text() or self.process.poll(), timeout=200)
        self.said = log.read_text()
        assert self.process.poll() is None, self.said
        stored = (self.folder / "home" / "prefect" / "password").read_text().strip()
        self.password = environ.get("PREFECT_API_AUTH_STRING", stored)
        self.http.auth = tuple(self.password.split(":"))

    def stop(self, number):
        if self.process:
            send(self.process, number)
        return self.process and self.process.wait()

    def call(self, method, path, body=None):
        def answer():
            response = self.http.request(method, path, json=body)
            return response.status_code != 503 and response  # SQLite is busy

        response = eventually(answer).raise_for_status()
        return response.json() if response.content else None

    def deployment(self, name):
        return f"/deployments/{self.call('GET', f'/deployments/name/npuflow/{name}')['id']}"

    def submit(self, name, **parameters):
        path = f"{self.deployment(name)}/create_flow_run"
        return self.call("POST", path, {"parameters": parameters})["id"]

    def watch(self, name, *parameters):
        """The exit code of Prefect's own command after the line that `up` prints, and the run."""
        command = [Path(NPUFLOW).with_name("prefect"), "deployment", "run", f"npuflow/{name}"]
        command += ["--watch", *(word for given in parameters for word in ("-p", given))]
        done = subprocess.run(
            f"{re.search('export .*', self.said)[0]}; {shlex.join(map(str, command))}",
            shell=True,
            env=self.environ | {"no_proxy": "*"},
            capture_output=True,
            text=True,
        )
        return done.returncode, re.search(r"UUID: (\S+)", done.stdout)[1]

    def state(self, run):
        return self.call("GET", f"/flow_runs/{run}")["state"]

    def ended(self, run):
        return eventually(lambda: (state := self.state(run))["type"] in FINAL and state, 300)

    def logs(self, run):
        query = {"logs": {"flow_run_id": {"any_": [run]}}}
        return "\n".join(log["message"] for log in self.call("POST", "/logs/filter", query))

    def artifacts(self, run):
        query = {"artifacts": {"flow_run_id": {"any_": [run]}}}
        return {a["type"]: a["data"] for a in self.call("POST", "/artifacts/filter", query)}

    def events(self, run):
        ours = {"related": {"id": [f"prefect.flow-run.{run}"]}, "event": {"prefix": ["npuflow."]}}
        events = self.call("POST", "/events/filter", {"filter": ours})["events"]
        return {event["event"]: event["payload"] for event in events}

    def results(self, run):
        return Path(eventually(lambda: re.search(r"Results go to (\S+)", self.logs(run)))[1])

    def report(self, run):
        return json.loads((self.results(run) / "report.json").read_text())

    def child(self, module):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if module in child.cmdline())

    def stick(self, deployment="on-demand"):
        """A flow run whose case hangs, and that case's process."""
        note = self.folder / "stuck"
        note.write_text("")
        run = self.submit(deployment, filter="stuck")
        return run, psutil.Process(int(eventually(note.read_text)))

    def busy_slots(self):
        limits = self.call("POST", "/v2/concurrency_limits/filter", {})
        return sum(limit["active_slots"] for limit in limits)


@pytest.fixture(scope="module")
def _shared_up(tmp_path_factory):
    up = Up(tmp_path_factory.mktemp("up"))
    seed_database(up.folder / "home" / "prefect")
    yield up
    up.stop(signal.SIGTERM)


@pytest.fixture
def up(_shared_up):
    """Running, with its own password, and with the nightly as `up` registers it."""
    up = _shared_up
    if not up.process or up.process.poll() is not None:
        up.start()
    nightly = up.deployment("nightly")
    before = up.call("GET", nightly)
    yield up
    if up.process.poll() is None:
        for schedule in up.call("GET", nightly)["schedules"]:
            up.call("DELETE", f"{nightly}/schedules/{schedule['id']}")
        up.call("POST", f"{nightly}/schedules", [{"schedule": AT_TWO, "slug": "npuflow"}])
        up.call("PATCH", nightly, {"parameters": before["parameters"], "paused": False})
        up.call("PATCH", "/work_pools/npuflow", {"is_paused": False, "concurrency_limit": None})


def test_watch_exits_0_for_a_suite_that_passes(up):
    code, run = up.watch("on-demand", "filter=good", "cards=0", "budget=10m")
    assert code == 0
    assert [result["example"] for result in up.report(run)["results"]] == ["good"]
    assert (up.folder / "proxy").read_text() == f"{up.environ['http_proxy']},\n"
    assert eventually(lambda: up.events(run)).keys() == {"npuflow.suite.finished"}
    flow_run = up.call("GET", f"/flow_runs/{run}")
    assert flow_run["name"] == f"ops on-demand {git(up.clone, 'rev-parse', 'HEAD')[:8]}"
    coming = {"flow_runs": {"state": {"type": {"any_": ["SCHEDULED"]}}}}
    eventually(
        lambda: {r["name"] for r in up.call("POST", "/flow_runs/filter", coming)} == {"ops nightly"}
    )
    assert set(flow_run["tags"]) == {"ops", "on-demand"}


def test_watch_exits_1_for_a_suite_that_fails_and_the_ui_says_why(up):
    code, run = up.watch("pre-merge", 'filter=["good","bad"]', "ref=main")
    assert code == 1
    assert up.state(run)["message"] == (
        f"1 passed, 1 failed, 0 skipped. Failed: bad. Results: {up.results(run)}"
    )
    assert eventually(lambda: "wrong answer" in up.logs(run))
    assert "NoneType" not in up.logs(run)
    event = eventually(lambda: up.events(run).get("npuflow.suite.failed"))
    assert (event["suite"], event["failed"]) == ("ops", ["bad"])

    artifacts = up.artifacts(run)
    assert artifacts.keys() == {"progress", "markdown", "image"}
    repeat = re.search("^npuflow run .*", artifacts["markdown"], re.MULTILINE)[0]
    repeated = npuflow(*shlex.split(repeat)[1:], cwd=up.folder)
    assert "ops: 0 passed, 1 failed" in repeated.stdout
    assert str(up.results(run)) in repeat


@pytest.fixture
def page(up):
    """In a real browser, which reaches nothing but the server."""
    with chromium() as browser:
        page = browser.new_page()
        page.context.route(lambda url: not url.startswith(up.url), lambda route: route.abort())
        page.context.set_default_timeout(200_000)
        yield page


def test_one_click_leads_from_a_flow_run_to_its_report_and_output_stays_text(up, page):
    run = up.submit("on-demand", exact_filter=[MARKUP])
    assert up.ended(run)["type"] == "FAILED"
    eventually(lambda: "The report: " in up.logs(run))

    def opened(link):
        with page.context.expect_page() as new:
            link.first.click()
        return new.value

    page.goto(f"{up.url}/runs/flow-run/{run}")
    page.locator("input").first.fill(up.password)
    page.keyboard.press("Enter")
    report = opened(page.locator("a[href$='/report.html']"))
    report.get_by_text("a|b").first.wait_for()
    assert "ops" in report.title()
    log = opened(page.locator("a[href$='.run.log']"))
    assert f"\nsaid {MARKUP}\n" in log.locator("pre").inner_text()

    query = {"artifacts": {"flow_run_id": {"any_": [run]}, "type": {"any_": ["markdown"]}}}
    (summary,) = up.call("POST", "/artifacts/filter", query)
    for ui in ("/v2", ""):
        page.goto(f"{up.url}{ui}/artifacts/artifact/{summary['id']}")
        text = page.locator("article, .prose", has_text="a|b").first
        assert re.match(r"ops: Failed\s+Failed: 1 failed", text.inner_text())
        assert MARKUP in " ".join(text.locator("li").first.inner_text().split())
        assert text.locator("li :is(a, b, code, del, em, strong)").count() == 0
        assert "\nsaid *a* <b>x</b> [x](y)" in text.locator("pre").first.inner_text()
        assert text.evaluate("e => e.scrollWidth <= e.clientWidth && !e.querySelector('table')")
    assert opened(text.locator("a[href$='/report.html']")).url == report.url


def test_cancel_stops_the_commands_frees_the_card_and_writes_the_reports(up):
    run, command = up.stick()
    assert eventually(up.busy_slots) == 1
    up.call("POST", f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})
    assert up.ended(run)["type"] == "CANCELLED"
    assert not command.is_running()
    assert up.busy_slots() == 0
    assert [result["outcome"] for result in up.report(run)["results"]] == ["not_run"]
    assert "in state Running" not in up.logs(run)
    eventually(lambda: up.state(run)["message"].endswith(f"Results: {up.results(run)}"))


def test_cancel_stops_a_prepare_command_too(up):
    git(up.remote, "checkout", "-q", "-b", "slow")
    commit_suite(up.remote, CASES, prepare=["echo $$ > $NOTES/prepare; exec sleep 600"])
    git(up.remote, "checkout", "-q", "main")
    (note := up.folder / "prepare").touch()
    run = up.submit("pre-merge", ref="slow")
    command = psutil.Process(int(eventually(note.read_text)))
    up.call("POST", f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})
    assert up.ended(run)["type"] == "CANCELLED"
    assert not command.is_running()


def test_pre_merge_overtakes_a_nightly_which_then_carries_on_and_no_night_overlaps_it(up):
    order = up.folder / "order"
    nightly = up.submit("nightly", filter="night", ref="origin/main")
    eventually(order.exists)
    assert up.ended(up.submit("nightly"))["type"] == "CANCELLED"

    pre_merge = up.submit("pre-merge", filter="urgent", ref="main")
    eventually(lambda: "Waiting for card 0, held by " in up.logs(pre_merge))
    (up.folder / "go").touch()
    assert up.ended(pre_merge)["type"] == up.ended(nightly)["type"] == "COMPLETED"
    assert order.read_text().split() == ["night", "urgent", "night", "night"]


def test_missed_nights_make_one_scheduled_run_which_tests_the_new_commit(up):
    nightly = up.deployment("nightly")
    commit = commit_suite(up.remote, [*CASES, {"name": "new", "run": "true"}])

    def missed():
        due = {"expected_start_time": {"before_": datetime.now(UTC).isoformat()}}
        runs = up.call("POST", "/flow_runs/filter", {"flow_runs": due})
        return [run["id"] for run in runs if run["auto_scheduled"]]

    up.call("PATCH", "/work_pools/npuflow", {"is_paused": True})
    nights = {"schedule": {"interval": 1}, "max_scheduled_runs": 2, "slug": "nights"}
    # Prefect's scheduler may pair a new schedule with the deployment's parameters of a moment ago.
    nights["parameters"] = {"ref": "origin/main", "filter": "new"}
    up.call("PATCH", nightly, {"schedules": [nights]})
    runs = eventually(lambda: len(due := missed()) >= 2 and due)
    # One at a time is the hard case, as the deployment's own limit never sees two at once.
    up.call("PATCH", "/work_pools/npuflow", {"is_paused": False, "concurrency_limit": 1})
    states = {run: up.ended(run)["name"] for run in runs}
    up.call("POST", f"{nightly}/pause_deployment")

    (ran,) = (run for run, state in states.items() if state != "Skipped")
    assert states[ran] == "Completed"
    assert commit in json.dumps(up.report(ran))
    eventually(lambda: not (up.results(ran) / "checkout").exists())
    assert git(up.clone, "rev-parse", "HEAD") != commit


def test_no_other_user_and_no_other_web_site_reaches_the_server(up):
    def post(**headers):
        return up.http.post("/flows/count", headers=headers).status_code

    assert up.password.partition(":")[2] not in up.said
    assert up.http.post("/flows/count", auth=None).status_code == 401
    assert post() == post(origin=up.url) == post(host=f"localhost:{up.port}") == 200
    for origin in ("http://site.invalid", "null", f"http://127.0.0.1:{up.port + 1}"):
        assert post(origin=origin) == 403
    events = f"ws://127.0.0.1:{up.port}/api/events/in"
    own = {"origin": up.url, "proxy": None}
    with pytest.raises((InvalidStatus, ConnectionClosed)), connect(events, **own) as socket:
        socket.recv(60)
    foreign = {"origin": "http://site.invalid", "proxy": None, "subprotocols": ["prefect"]}
    with pytest.raises(InvalidStatus, match="403"), connect(events, **foreign):
        pass


def test_a_taken_port_is_refused_with_a_hint(up):
    refused = npuflow("up", up.clone, "--port", up.port)
    assert refused.returncode == 2 and "npuflow deploy" in refused.stderr


def test_ctrl_c_leaves_no_process_and_the_data_survives_a_restart_with_a_password(up):
    run, command = up.stick()
    results, stored = up.results(run), up.http.auth
    processes = psutil.Process(up.process.pid).children(recursive=True)
    assert command in processes
    assert up.stop(signal.SIGINT) == 130
    assert not [process for process in processes if process.is_running()]
    assert (results / "report.json").exists()

    up.start(PREFECT_API_AUTH_STRING="team:secret")
    assert "secret" not in up.said
    assert up.http.post("/flows/count", auth=stored).status_code == 401
    assert up.state(run)["type"] in ("CANCELLED", "CRASHED")
    assert up.state(run)["message"].endswith(f"Results: {results}")


def test_a_failed_fetch_is_red(up):
    run = up.submit("pre-merge", ref="origin/deleted")
    state = up.ended(run)
    assert state["type"] == "FAILED" and "git fetch failed" in state["message"]
    assert eventually(lambda: "npuflow.suite.failed" in up.events(run))


def test_a_form_is_saved_whatever_else_writes_at_that_moment(up):
    nightly = up.deployment("nightly")
    parameters = up.call("GET", nightly)["parameters"]

    def save(number):
        body = {"parameters": parameters | {"retries": number}}
        return up.http.patch(nightly, json=body).status_code

    with ThreadPoolExecutor(3) as threads:
        assert set(threads.map(save, range(30))) == {204}


def test_after_its_server_is_killed_a_night_ends_crashed_and_edits_are_kept(up):
    nightly = up.deployment("nightly")
    before = up.call("GET", nightly)
    edit = {"schedule": {"cron": "7 5 * * *"}, "active": False}
    up.call("PATCH", f"{nightly}/schedules/{before['schedules'][0]['id']}", edit)
    up.call("PATCH", nightly, {"parameters": before["parameters"] | {"retries": 3}})
    run, command = up.stick("nightly")
    assert eventually(lambda: up.busy_slots() == 2)
    send(up.child("npuflow.server.process"), signal.SIGKILL)
    assert up.process.wait() == 3
    assert not command.is_running()

    up.start()
    assert (up.state(run)["type"], up.busy_slots()) == ("CRASHED", 0)
    after = up.call("GET", nightly)
    assert after["parameters"]["retries"] == 3
    assert [each["schedule"]["cron"] for each in after["schedules"]] == ["7 5 * * *"]
    assert "npuflow/nightly is paused" in up.said
    assert up.ended(up.submit("nightly", filter="good"))["type"] == "COMPLETED"


def test_a_killed_worker_leaves_no_flow_and_no_case_running(up):
    up.stick()
    processes = psutil.Process(up.process.pid).children(recursive=True)
    send(up.child("npuflow.deployments.worker"), signal.SIGKILL)
    assert up.process.wait() == 3
    assert not [process for process in processes if is_alive(process.pid)]


def test_ctrl_c_during_the_first_migration_leaves_no_server(tmp_path):
    up = Up(tmp_path)
    command = [NPUFLOW, "up", up.clone, f"--port={up.port}"]
    with subprocess.Popen(command, env=up.environ, stderr=subprocess.DEVNULL) as process:
        eventually(lambda: any(tmp_path.glob("home/**/*.unfinished")), timeout=200)
        children = psutil.Process(process.pid).children(recursive=True)
        send(process, signal.SIGINT)
    assert process.returncode == 130
    assert children and not [child for child in children if is_alive(child.pid)]
