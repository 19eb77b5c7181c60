import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest
from signals import send

from npuflow.processes.commands import Command, Supervisor, start_fork_server
from npuflow.runner.flow.link import FlowLink
from npuflow.runner.options import RunOptions
from npuflow.runner.run import run_suite
from npuflow.suites.errors import InputError, MachineError


def started():
    before = psutil.Process().children()
    server = start_fork_server()
    (process,) = set(psutil.Process().children()) - set(before)
    return server, process


def test_a_server_that_started_early_forks_the_supervisors_and_ends_with_the_last(tmp_path):
    server, process = started()

    async def main():
        supervisors = [Supervisor(os.environ, exclusive=True) for _ in range(2)]
        Supervisor.spawn(supervisors, server)
        for supervisor in supervisors:
            supervisor.connect()
        assert len(process.children()) == 2
        server.end_if_unused()
        for supervisor in supervisors:
            assert process.status() != psutil.STATUS_ZOMBIE
            assert (await supervisor.run(Command("exit 7", tmp_path, tmp_path / "log"))).rc == 7
            supervisor.hang_up()
            supervisor.wait()

    asyncio.run(main())
    assert not process.is_running()


def test_a_server_that_was_killed_early_is_an_error_and_no_hang():
    server, process = started()
    send(process, signal.SIGKILL)
    supervisor = Supervisor(os.environ, exclusive=True)
    Supervisor.spawn([supervisor], server)
    with pytest.raises(MachineError, match="supervisor process could not start"):
        supervisor.connect()
    supervisor.wait()


def test_a_server_ends_quietly_when_its_runner_dies_before_the_fork():
    """The server shares the runner's stderr, so reading that to its end waits for the server."""
    script = (
        "import os; from npuflow.processes.commands import start_fork_server\n"
        "server = start_fork_server(); os._exit(0)"
    )
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, check=True)
    assert done.stderr == b""


def test_a_run_whose_suite_is_refused_leaves_no_server_behind(tmp_path):
    (tmp_path / "npuflow.yaml").write_text("cases: 3\n")
    before = psutil.Process().children()
    with pytest.raises(InputError):
        run_suite(tmp_path, RunOptions(), FlowLink(), lambda *_: None, print)
    assert psutil.Process().children() == before
