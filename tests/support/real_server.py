"""A real Prefect server on loopback, which a test can kill and start again, and a mock of one."""

import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from pathlib import Path

import httpx
from commands import eventually
from process_marks import planted
from signals import send

SETTINGS = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_READ_BATCH_SIZE": "200",
    # Prefect rounds this down to whole seconds, and with 0 an idle server keeps a core busy.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
}

# It ends when its input closes, so it does not survive a pytest that is killed.
_SERVE = """
import gc, os, sys, threading
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
gc.disable()
import uvicorn
from prefect.server.api.server import create_app
app = create_app()
gc.freeze()
gc.enable()
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=False)
"""
_TEMPLATE = Path(__file__).parents[2] / ".pytest_cache" / f"prefect-{version('prefect')}.db"


def seed_database(folder):
    """Spare a new server its migrations, if an earlier one has left its empty database."""
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    if _TEMPLATE.exists() and not (folder / "prefect.db").exists():
        shutil.copyfile(_TEMPLATE, folder / "prefect.db")


def _save_template(folder):
    _TEMPLATE.parent.mkdir(exist_ok=True)
    draft = _TEMPLATE.with_suffix(f".{os.getpid()}")
    with closing(sqlite3.connect(folder / "prefect.db", timeout=60)) as database:
        database.execute("VACUUM INTO ?", [str(draft)])
    draft.replace(_TEMPLATE)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def mock_server(answer=lambda request: (502, {}, "")):
    """Its URL, and the requests so far. `answer` gives a request's status, headers and body."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(self)
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode())

        do_POST = do_CONNECT = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def behind_proxy(url):
    """The environment of a company host, with no exception for loopback."""
    environ = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    return environ | dict.fromkeys(("http_proxy", "HTTPS_PROXY", "all_proxy"), url)


def with_patience(folder):
    """An environment in which no run takes the server of a busy machine for one that is down."""
    source = "from npuflow.runner.flow import link\nlink._ANSWER_S *= 100\n"
    return planted(folder / "patience", source)


class RealServer:
    def __init__(self, home):
        self.home = Path(home)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/api"
        self.process = None
        self._http = httpx.Client(base_url=self.url, timeout=30, trust_env=False)

    def start(self):
        environ = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
        is_new = not (self.home / "prefect.db").exists()
        seed_database(self.home)
        with (self.home / "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE, str(self.port)],
                stdin=subprocess.PIPE,
                env=environ | SETTINGS | {"PREFECT_HOME": str(self.home)},
                cwd=self.home,
                stdout=log,
                stderr=log,
            )
        try:
            eventually(self._is_up, timeout=600)
        except BaseException:
            self.stop()
            raise
        if is_new and not _TEMPLATE.exists():
            _save_template(self.home)
        return self

    def stop(self):
        """As in a crash."""
        send(self.process, signal.SIGKILL)
        self.process.stdin.close()
        self.process.wait()

    def call(self, method, path, body=None):
        def answer():
            response = self._http.request(method, path, json=body, headers={"Connection": "close"})
            return response.status_code != 503 and response  # SQLite is busy

        response = eventually(answer).raise_for_status()
        return response.json() if response.content else None

    def flow_runs(self, tag):
        query = {"flow_runs": {"tags": {"all_": [tag]}}, "sort": "START_TIME_ASC"}
        return self.call("POST", "/flow_runs/filter", query)

    def task_runs(self, flow_run):
        query = {"task_runs": {"flow_run_id": {"any_": [flow_run["id"]]}}}
        return {run["name"]: run for run in self.call("POST", "/task_runs/filter", query)}

    def logs(self, flow_run):
        query = {"logs": {"flow_run_id": {"any_": [flow_run["id"]]}}}
        return "\n".join(log["message"] for log in self.call("POST", "/logs/filter", query))

    def limit(self, card):
        """The concurrency limit of a host card, or None."""
        limits = self.call("POST", "/v2/concurrency_limits/filter", {})
        return next((limit for limit in limits if limit["name"].endswith(f"-host-{card}")), None)

    def _is_up(self):
        assert self.process.poll() is None, (self.home / "server.log").read_text()
        try:
            return self._http.get("/health").is_success
        except httpx.TransportError:
            return False
