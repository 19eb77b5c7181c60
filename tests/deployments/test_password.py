import subprocess

import pytest

from npuflow.deployments.password import server_password
from npuflow.suites.errors import InputError


def test_a_password_is_made_once_for_its_owner_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("NPUFLOW_HOME", str(tmp_path / "my 'home'"))
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", "")
    made = server_password()
    assert server_password() == made and len(made.text) > 32
    assert made.file.stat().st_mode & 0o777 == 0o600
    assert (
        subprocess.check_output(f"printf %s {made.for_a_shell}", shell=True) == made.text.encode()
    )


def test_a_password_that_others_could_read_or_that_is_empty_is_replaced():
    first = server_password()
    first.file.chmod(0o644)
    assert server_password().text != first.text and first.file.stat().st_mode & 0o777 == 0o600
    first.file.write_text("\n")
    assert len(server_password().text) > 32


def test_a_password_that_was_saved_on_windows_is_read():
    server_password().file.write_bytes(b"\xef\xbb\xbfme:word\r\n")
    assert server_password().text == "me:word"


@pytest.mark.parametrize("name", ["PREFECT_API_AUTH_STRING", "PREFECT_SERVER_API_AUTH_STRING"])
def test_a_password_that_prefect_would_fail_on_is_refused_and_not_shown(monkeypatch, name):
    monkeypatch.setenv(name, "me:pässword")
    with pytest.raises(InputError, match=f"{name}.*ASCII") as raised:
        server_password()
    assert "ssword" not in str(raised.value)
