"""The environment that all of a suite's commands start from."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from npuflow.processes.signals import send_signal
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.suite import Suite

SOURCE_TIMEOUT_S = 60.0

_SET_BY_BASH = ("_", "SHLVL", "PWD", "OLDPWD")
_TAIL_BYTES = 2000

# The script sees no arguments and cannot reach stdout, where the listing goes. Its traps go with
# the `exec`. It stands on a line of its own, since `&&` would turn off its `set -e`.
# A script's status is only that of its last line, which is often a test that came out false. So
# the status counts only if the script itself said `return N`, or if it has a syntax error.
# Its `set -e` ends with it, or that status would end the shell.
_SOURCE = """\
set -T; trap 'case ${{#BASH_SOURCE[@]}}:$BASH_COMMAND in 1:return\\ *) _gave_up=1;; esac' DEBUG
trap '((${{#BASH_SOURCE[@]}})) || set +e' RETURN
source {script} >&2
_status=$?
[[ $_status == 0 || ! ${{_gave_up-}} ]] || exit $_status
[[ $_status != 2 ]] || "$BASH" -O extglob -n {script} 2>/dev/null || exit $_status
exec {env} -0 -u _status -u _gave_up
"""


def suite_environment(suite: Suite, base: Mapping[str, str]) -> dict[str, str]:
    """`base`, as the suite's `env_script` leaves it."""
    return _sourced(suite.env_script, suite.folder, base) if suite.env_script else dict(base)


def _sourced(script: Path, folder: Path, base: Mapping[str, str]) -> dict[str, str]:
    if not os.path.isfile(script):  # noqa: PTH113 - Path's raises where a folder is unreadable
        raise InputError(f"{script}: the environment script is missing. Fix its path.")
    try:
        # Files, not pipes: a daemon that the script starts would hold a pipe open.
        with tempfile.TemporaryFile() as listing, tempfile.TemporaryFile() as output:
            status = _source(script, folder, base, listing, output)
            listing.seek(0)
            variables = os.fsdecode(listing.read()).split("\0")[:-1]
            if status != 0 or not variables:
                raise InputError(f"{script}: {_fault(status)}\n{_tail(output)}".rstrip())
    except OSError as error:
        raise MachineError(f"{script}: bash could not be started to source it: {error}.") from None
    env = {name: value for name, _, value in (variable.partition("=") for variable in variables)}
    if damaged := [n for n, value in env.items() if value.endswith("\r") and value != base.get(n)]:
        raise InputError(
            f"{script}: has CRLF line ends, which bash keeps in {damaged[0]}. Save it with LF."
        )
    kept = {name: base[name] for name in _SET_BY_BASH if name in base}
    return {name: value for name, value in env.items() if name not in _SET_BY_BASH} | kept


def _source(
    script: Path, folder: Path, base: Mapping[str, str], listing: IO[bytes], output: IO[bytes]
) -> int | None:
    """The exit status, or None if it ran out of time."""
    env = shutil.which("env", path=os.defpath) or "env"
    command = _SOURCE.format(script=shlex.quote(str(script)), env=env)
    with subprocess.Popen(
        ["bash", "--norc", "-c", command],
        cwd=folder,
        env=base,
        stdin=subprocess.DEVNULL,
        stdout=listing,
        stderr=output,
        start_new_session=True,
    ) as bash:
        try:
            return bash.wait(SOURCE_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return None
        finally:
            send_signal(bash, signal.SIGKILL, group=True)


def _fault(status: int | None) -> str:
    if status is None:
        return f"sourcing it took over {SOURCE_TIMEOUT_S:g} s. Move slow work to `prepare`."
    if status == 0:
        return "it ended the shell that sourced it. Use `return` in place of `exit` or `exec`."
    return f"sourcing it failed with status {status}. Try `source` on it in bash."


def _tail(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return output.read().decode(errors="replace")
