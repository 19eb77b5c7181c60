import os
from pathlib import Path

import pytest
from hypothesis import settings
from real_server import RealServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(autouse=True)
def _own_home(monkeypatch, tmp_path_factory):
    """No test sees the user's history, locks or Prefect server."""
    home = tmp_path_factory.mktemp("home")
    for name in [name for name in os.environ if name.startswith(("PREFECT_", "NPUFLOW_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NPUFLOW_HOME", str(home / "npuflow"))
    monkeypatch.setenv("NPUFLOW_LOCK_DIR", str(home / "locks"))
    monkeypatch.setenv("PREFECT_HOME", str(home / "prefect"))
    monkeypatch.setenv("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
    monkeypatch.setenv("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
    monkeypatch.setenv("DO_NOT_TRACK", "1")


@pytest.fixture(scope="session")
def _session_server(tmp_path_factory):
    server = RealServer(tmp_path_factory.mktemp("server")).start()
    yield server
    server.kill()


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
