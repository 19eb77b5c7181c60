import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from npuflow.server.settings import bypassing_proxy, callers_environ, read_settings

NAMES = (
    *("PREFECT_API_URL", "PREFECT_API_KEY", "PREFECT_API_AUTH_STRING"),
    *("PREFECT_API_SSL_CERT_FILE", "PREFECT_CLIENT_CUSTOM_HEADERS"),
)
ASK_PREFECT = """
import json
from prefect.settings import get_current_settings
print(json.dumps(get_current_settings().to_environment_variables(exclude_unset=True)))
"""


@pytest.fixture(autouse=True)
def _in_a_project(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_each_place_wins_over_the_next_as_in_the_installed_prefect(monkeypatch):
    monkeypatch.setenv("PREFECT_API_KEY", "environment")
    Path(".env").write_text("PREFECT_API_KEY=env\nexport PREFECT_API_AUTH_STRING='a:env'\n")
    Path("prefect.toml").write_text('[api]\nauth_string = "a:toml"\nssl_cert_file = "toml"\n')
    Path("pyproject.toml").write_text(
        '[tool.prefect]\napi.ssl_cert_file = "project"\nclient.custom_headers = {X-Team = "npu"}\n'
    )
    (home := Path(os.environ["PREFECT_HOME"])).mkdir()
    (home / "profiles.toml").write_text(
        'active = "team"\n[profiles.other]\nPREFECT_API_URL = "http://other.invalid/api"\n'
        '[profiles.team]\nPREFECT_API_URL = "http://team.invalid/api"\nPREFECT_API_KEY = "team"\n'
    )
    ours = read_settings(pytest.fail)
    theirs = json.loads(subprocess.check_output([sys.executable, "-P", "-c", ASK_PREFECT]))
    assert [ours[name] for name in NAMES] == [theirs[name] for name in NAMES]


def test_a_file_that_redirects_the_run_is_named():
    Path(".env").write_bytes(b"\xef\xbb\xbfPREFECT_API_URL=http://old.invalid/api\r\n")
    said = []
    assert read_settings(said.append)["PREFECT_API_URL"] == "http://old.invalid/api"
    assert said == [f"Using the Prefect server that {Path('.env').absolute()} names."]


@pytest.mark.parametrize(
    ("name", "content", "is_named"),
    [
        ("pyproject.toml", b"[project\n", False),
        ("pyproject.toml", b"[tool.prefect\n", True),
        ("pyproject.toml", b"tool.prefect = 3\n", True),
        ("prefect.toml", b"api.url = \n", True),
        (".env", b"NAME=\xff\n", False),
        (".env", b"PREFECT_API_URL=\xff\n", True),
        (".env", "PREFECT_API_URL=x\n".encode("utf-16"), True),
        ("profiles.toml", b"# caf\xe9\n", True),
        ("profiles.toml", b"active = \n", True),
        ("profiles.toml", b'active = "gone"\n', True),
    ],
)
def test_a_broken_file_is_left_out_and_named_if_it_concerns_prefect(
    monkeypatch, name, content, is_named
):
    monkeypatch.setenv("PREFECT_HOME", ".")
    Path(name).write_bytes(content)
    said = []
    assert "PREFECT_API_URL" not in read_settings(said.append)
    assert [name in notice for notice in said] == [True] * is_named


@pytest.mark.parametrize("theirs", [{}, {"no_proxy": "a.b"}, {"NO_PROXY": "a.b"}, {"no_proxy": ""}])
def test_the_cases_get_back_the_callers_proxy_exceptions(theirs):
    url = "http://127.0.0.1:4200/api"
    ours = bypassing_proxy(bypassing_proxy(theirs, url), url)
    assert {"127.0.0.1", *filter(None, theirs.values())} == set(ours["no_proxy"].split(","))
    assert callers_environ(ours) == theirs
