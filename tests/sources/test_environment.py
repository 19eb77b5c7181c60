import os
import signal

import psutil
import pytest
from signals import send

from npuflow.sources import environment
from npuflow.sources.environment import suite_environment
from npuflow.suites.errors import InputError
from npuflow.suites.suite import Suite

BASE = {"PATH": os.defpath, "KEPT": "1", "GONE": "1"}


@pytest.fixture
def source(tmp_path):
    def source(text):
        script = tmp_path / "set env's.sh"
        if text is not None:
            script.write_text(text)
        return suite_environment(Suite("s", script, tmp_path, (), env_script=script), BASE)

    return source


def test_exports_come_back_whatever_else_the_script_does(source):
    env = source(
        r"""
        set -eu
        trap 'echo BYE=1' EXIT
        echo CHATTER=1; exec 3>&1 >/dev/null
        export LINES_=$'a\nb=c\xff' ARGS=$# PATH=/nowhere
        unset GONE; cd /
        """,
    )
    assert env == {"PATH": "/nowhere", "KEPT": "1", "LINES_": "a\nb=c\udcff", "ARGS": "0"}


def test_a_daemon_of_the_script_is_not_waited_for(source):
    daemon = int(source("sleep 100 & export DAEMON=$!")["DAEMON"])
    assert psutil.Process(daemon).status() != psutil.STATUS_ZOMBIE
    send(daemon, signal.SIGKILL)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "is missing"),
        ("echo no toolkit; return 3", "(?s)status 3.*no toolkit"),
        ("set -e; false; export A=1", "status 1"),
        ("set -e; f() { :; }; f; . /dev/null; false; export A=1", "status 1"),
        ("[ -d nowhere ] || { echo no toolkit; return 1; }\nexport A=1", "status 1"),
        ("export A=1\nif then", "(?s)status 2.*syntax error"),
        ("exit 0", "ended the shell"),
        ("export A=1\r\n", "CRLF"),
    ],
)
def test_a_script_that_fails_is_refused_with_the_cause(source, text, cause):
    with pytest.raises(InputError, match=cause):
        source(text)


@pytest.mark.parametrize(
    "last_line",
    [
        "[ -d extras ] && export X=1",
        "ls extras 2>/dev/null && export X=1",
        "has_extras() { return 1; }; has_extras && export X=1",
        "[ -d extras ] || return",
        "set -euo pipefail\n[ -d extras ] && export X=1",
        "set -au; no-such-tool 2>/dev/null && export X=1",
    ],
)
def test_a_last_line_that_comes_out_false_is_accepted(source, last_line):
    plain = source("export A=1")
    assert source(f"export A=1\n{last_line}\n").keys() - {"BASH_FUNC_has_extras%%"} == plain.keys()


def test_a_script_that_hangs_is_ended(source, monkeypatch):
    monkeypatch.setattr(environment, "SOURCE_TIMEOUT_S", 0.2)
    with pytest.raises(InputError, match=r"took over 0\.2 s"):
        source("sleep 1000")
