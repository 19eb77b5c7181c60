import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings
from real_server import RealServer
from signals import mark_our_processes

mark_our_processes()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def _environment(home):
    """No test sees the user's history, locks or Prefect server, nor the CI job that runs it."""
    foreign = ("PREFECT_", "NPUFLOW_", "GITHUB_", "CI_", "PYTEST_ADDOPTS")
    return {name: value for name, value in os.environ.items() if not name.startswith(foreign)} | {
        "NPUFLOW_HOME": str(home / "npuflow"),
        "NPUFLOW_LOCK_DIR": str(home / "locks"),
        "PREFECT_HOME": str(home / "prefect"),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
        "DO_NOT_TRACK": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # our own plugins would triple each pytest's start
    }


def _end_recorders(environment):
    """A background recorder and its server exit once their folder is gone."""
    shutil.rmtree(Path(environment["NPUFLOW_HOME"], "prefect"), ignore_errors=True)


@pytest.fixture(autouse=True)
def _own_home(monkeypatch, tmp_path_factory):
    environment = _environment(tmp_path_factory.mktemp("home"))
    for name in os.environ.keys() - environment.keys():
        monkeypatch.delenv(name)
    for name, value in environment.items() - os.environ.items():
        monkeypatch.setenv(name, value)
    yield
    _end_recorders(environment)


@pytest.fixture(scope="module")
def own_environment(tmp_path_factory):
    """The variables for a run that a whole module shares, which `_own_home` does not cover."""
    environment = _environment(tmp_path_factory.mktemp("home"))
    yield environment
    _end_recorders(environment)


@pytest.fixture(scope="session")
def _session_server(tmp_path_factory):
    server = RealServer(tmp_path_factory.mktemp("server")).start()
    yield server
    server.stop()


@pytest.fixture
def server(_session_server, _own_home, monkeypatch):
    """A real Prefect server, configured as the API. Tests share it, so use names of your own."""
    monkeypatch.setenv("PREFECT_API_URL", _session_server.url)
    return _session_server


@pytest.fixture(scope="session")
def shared_data():
    """Other projects' recorded files, which a lone clone does not have."""
    if not SHARED_DATA.is_dir():
        pytest.skip("../shared/data is absent")
    return SHARED_DATA
