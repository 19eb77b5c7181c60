import asyncio
import fcntl
import os
import resource
import shlex
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from commands import eventually
from process_marks import STRAYS, is_alive, pid_in, planted
from signals import send, shell_kill

from npuflow.processes.commands import Command, Supervisor
from npuflow.processes.output import HEAD_BYTES, TAIL_BYTES
from npuflow.processes.ports import PortBlocks

POOLS = pytest.mark.parametrize("exclusive", [True, False], ids=["card", "cpu"])


@asynccontextmanager
async def supervising(exclusive=True, environ=os.environ):
    supervisor = Supervisor(environ, exclusive=exclusive)
    supervisor.connect()
    try:
        yield supervisor
    finally:
        supervisor.hang_up()
        supervisor.wait()


@pytest.fixture
def command(tmp_path):
    return lambda shell, **more: Command(shell, tmp_path, tmp_path / "log", **more)


def run(command, exclusive=True, environ=os.environ, then=lambda: None, time_out_at=None):
    """`then` is called as the next command would start, before the supervisor's last sweep.

    The command's time is up once it has written a pid to the file `time_out_at`.
    """

    async def main():
        async with supervising(exclusive, environ) as supervisor:
            ended = asyncio.get_running_loop().create_future()
            running = supervisor.start(command, ended.set_result)
            if time_out_at:
                await asyncio.to_thread(pid_in, time_out_at)
                running.set_timeout(0.01)
            finished = await ended
            then()
            return finished

    return asyncio.run(main())


def gone(path):
    def check():
        assert not is_alive(pid_in(path))

    return check


@pytest.mark.parametrize(
    ("shell", "rc"), [("true", 0), ("exit 3", 3), ("exit 124", 124), ("kill -SEGV $$", 139)]
)
def test_an_exit_is_never_taken_for_a_timeout_or_a_leak(command, shell, rc):
    finished = run(command(f"ulimit -c 0; {shell}", timeout_s=60))
    assert (finished.rc, finished.timed_out, finished.leaked) == (rc, False, 0)


def test_a_command_that_cannot_start_says_why(tmp_path):
    finished = run(Command("true", tmp_path / "absent", tmp_path / "log"))
    assert finished.rc == 127 and "absent" in finished.error
    assert finished.error in (tmp_path / "log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("stray", STRAYS)
def test_a_stray_child_is_dead_before_its_card_is_free(command, tmp_path, stray):
    finished = run(command(STRAYS[stray], timeout_s=200), then=gone(tmp_path / "pid"))
    assert (finished.rc, finished.timed_out, finished.leaked) == (0, False, 1)


@pytest.mark.parametrize("stray", ["plain", "in a session of its own"])
def test_a_child_that_keeps_a_builds_output_open_is_a_leak(command, tmp_path, stray):
    finished = run(command(STRAYS[stray]), exclusive=False, then=gone(tmp_path / "pid"))
    assert (finished.rc, finished.leaked) == (0, 1)


def test_a_builds_daemon_serves_later_builds_and_ends_with_the_run(command, tmp_path):
    def still_there():
        assert is_alive(pid_in(tmp_path / "pid"))

    finished = run(command(STRAYS["a full daemon"]), exclusive=False, then=still_there)
    assert not finished.leaked and not is_alive(pid_in(tmp_path / "pid"))


@POOLS
@pytest.mark.slow
def test_a_timeout_ends_a_deaf_command_and_its_detached_child(command, tmp_path, exclusive):
    shell = f"trap '' TERM; {STRAYS['in a session of its own']}; sleep 300"
    finished = run(
        command(shell), exclusive, then=gone(tmp_path / "pid"), time_out_at=tmp_path / "pid"
    )
    assert (finished.rc, finished.timed_out, finished.survivors) == (124, True, 0)


def test_a_command_gets_term_first_and_exit_0_is_then_still_a_timeout(command, tmp_path):
    shell = "trap 'echo tidied; exit 0' TERM; sleep 300 & echo $$ > pid; wait"
    finished = run(command(shell), time_out_at=tmp_path / "pid")
    assert finished.timed_out and finished.rc == 124
    assert (tmp_path / "log").read_text().endswith("\ntidied\n")


def test_a_timeouts_own_signal_reaches_the_first_process_which_gets_time_to_exit(command, tmp_path):
    tidy = "sleep 1.2; kill -0 $child && echo tidied; exit"  # longer than from TERM to KILL
    shell = f"trap '{tidy}' USR1; sleep 300 & child=$!; echo $child > pid; wait"
    graceful = command(shell, timeout_signal=signal.SIGUSR1, grace_s=3600)
    assert run(graceful, then=gone(tmp_path / "pid"), time_out_at=tmp_path / "pid").timed_out
    assert (tmp_path / "log").read_text().endswith("\ntidied\n")


def test_a_stop_cuts_the_grace_short(command, tmp_path):
    shell = f"trap 'echo $$ > told' USR1; echo $$ > pid; {WAIT}"

    async def main():
        async with supervising() as supervisor:
            ended = asyncio.get_running_loop().create_future()
            graceful = command(shell, timeout_signal=signal.SIGUSR1, grace_s=3600)
            running = supervisor.start(graceful, ended.set_result)
            await asyncio.to_thread(pid_in, tmp_path / "pid")
            running.set_timeout(0.01)
            await asyncio.to_thread(pid_in, tmp_path / "told")
            running.stop()
            assert (await ended).timed_out

    asyncio.run(main())


def test_a_lingering_daemon_outlives_later_commands_on_its_card_until_it_is_stopped(
    command, tmp_path
):
    async def main():
        async with supervising() as supervisor:
            ends = asyncio.Queue()
            options = {"ends_with_output": True, "lingers": True}
            running = supervisor.start(command(STRAYS["a full daemon"], **options), ends.put_nowait)
            assert (await ends.get()).lingering
            pid = await asyncio.to_thread(pid_in, tmp_path / "pid")
            for later in (command("sleep 300 & true"), command("true", **options)):
                assert not (await supervisor.run(later)).lingering
            assert psutil.pid_exists(pid) and ends.empty()
            running.stop()
            assert not (await ends.get()).lingering
            assert not psutil.pid_exists(pid)

    asyncio.run(main())


# It stops by itself before it has used all of a host's 32,768 pids.
HOPPER = """
import fcntl, os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
lock = open("held", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
os.setsid() if os.fork() == 0 else os._exit(0)
for _ in range(20_000):
    if os.fork():
        os._exit(0)
    if sys.argv[1] == "sessions":
        os.setsid()
open("escaped", "w")
"""


@pytest.mark.slow
@pytest.mark.parametrize("changing", ["pids", "sessions"])
def test_a_child_that_keeps_forking_and_exiting_is_caught(command, tmp_path, changing):
    def nobody_holds_the_file():
        assert is_free(tmp_path / "held") and not (tmp_path / "escaped").exists()

    shell = shlex.join([sys.executable, "-S", "-c", HOPPER, changing])
    finished = run(command(shell), then=nobody_holds_the_file)
    assert finished.leaked and not finished.survivors


def test_one_commands_timeout_touches_neither_its_neighbour_nor_a_stranger(command, tmp_path):
    async def main():
        async with supervising(exclusive=False) as supervisor:
            waiting = f"{STRAYS['in a session of its own']}; until [ -e go ]; do sleep 0.05; done"
            neighbour = asyncio.ensure_future(supervisor.run(command(waiting)))
            pid = await asyncio.to_thread(pid_in, tmp_path / "pid")
            assert (await supervisor.run(command("sleep 300", timeout_s=0.1))).timed_out
            assert is_alive(pid) and not neighbour.done()
            (tmp_path / "go").touch()
            assert (await neighbour).rc == 0

    with subprocess.Popen(["sleep", "300"], cwd=tmp_path) as stranger:
        try:
            asyncio.run(main())
            assert stranger.poll() is None
        finally:
            send(stranger, signal.SIGKILL)


@pytest.mark.parametrize(
    ("stray", "guard_too"), [("a full daemon", False), ("in a session of its own", True)]
)
def test_a_killed_supervisor_fails_its_command_leaves_nothing_and_is_replaced(
    command, tmp_path, stray, guard_too
):
    bare = "(env -i sleep 300 & echo $! > bare)"
    shell = f"{STRAYS[stray]}; {bare}; echo $PPID > supervisor; sleep 300"

    async def main():
        async with supervising() as supervisor:
            running = asyncio.ensure_future(supervisor.run(command(shell)))
            pid = await asyncio.to_thread(pid_in, tmp_path / "supervisor")
            assert send(pid, signal.SIGKILL, group=guard_too)
            finished = await running
            assert finished.rc == 137 and "supervisor was killed" in finished.error
            assert not any(is_alive(pid_in(tmp_path / name)) for name in ("pid", "bare"))
            assert (await supervisor.run(command("true"))).rc == 0

    asyncio.run(main())


def test_a_supervisor_that_is_told_to_end_does_not_take_the_next_command_with_it(command):
    async def main():
        async with supervising() as supervisor:
            second = asyncio.get_running_loop().create_future()

            def start_the_next(first):
                assert first.stopped
                supervisor.start(command("true"), second.set_result)

            supervisor.start(command(f"{shell_kill('TERM', '$PPID')}; sleep 300"), start_the_next)
            assert (await asyncio.wait_for(second, 60)).rc == 0

    asyncio.run(main())


@pytest.mark.slow
def test_a_burst_of_commands_overfills_neither_the_channel_nor_the_file_table(command, tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)

    async def main():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard))
        async with supervising(exclusive=False) as supervisor:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
            runs = [supervisor.run(command("true", env={"A": "a" * 500})) for _ in range(800)]
            return await asyncio.gather(*runs)

    try:
        assert {finished.rc for finished in asyncio.run(main())} == {0}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_command_gets_no_prefect_variable_no_input_and_default_signals(command, tmp_path):
    environ = os.environ | {"PREFECT_API_KEY": "hush", "KEPT": "yes"}
    run(command("env; cat; grep SigIgn /proc/$$/status; ls /proc/$$/fd"), environ=environ)
    log = (tmp_path / "log").read_text()
    assert "KEPT=yes" in log and "PREFECT_" not in log
    ignored, *fds = log.partition("SigIgn:\t")[2].split()
    assert not int(ignored, 16) & (2**31 - 1) and fds == ["0", "1", "2"]


@pytest.mark.slow
def test_a_flood_keeps_its_head_and_tail_is_searched_whole_and_takes_no_memory(command, tmp_path):
    half = "head -c 60000000 /dev/zero"
    shell = f"echo $PPID > pid; echo first; {half}; echo; echo FATAL 7; {half}; echo last"
    memory = []

    def measure():
        status = Path(f"/proc/{pid_in(tmp_path / 'pid')}/status").read_text()
        memory.append(int(status.partition("VmHWM:")[2].split()[0]))

    finished = run(command(shell, fatal_markers=[r"^FATAL \d"]), then=measure)
    log = (tmp_path / "log").read_bytes()
    assert finished.fatal_marker == "FATAL 7" and memory[0] < 40 * 1024
    assert 0 < len(log) - HEAD_BYTES - TAIL_BYTES < 100
    assert b"\nfirst\n" in log[:1000] and log.endswith(b"last\n") and b"left out 109,5" in log


WAIT = "until [ -e go ]; do sleep 0.02; done"


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exit", "timeout", "stop"])
def test_commands_on_one_card_end_their_own_daemons_and_no_others(tmp_path, ending):
    def with_daemon(name, then):
        (folder := tmp_path / name).mkdir()
        return Command(f"{STRAYS['a full daemon']}; {then}", folder, folder / "log")

    async def main():
        async with supervising() as supervisor:
            stays = asyncio.ensure_future(supervisor.run(with_daemon("stays", WAIT)))
            neighbours = await asyncio.to_thread(pid_in, tmp_path / "stays" / "pid")
            clean = await supervisor.run(Command("true", tmp_path, tmp_path / "log"))
            assert not clean.leaked

            ended = asyncio.get_running_loop().create_future()
            command = with_daemon("ends", "true" if ending == "exit" else "sleep 300")
            running = supervisor.start(command, ended.set_result)
            own = await asyncio.to_thread(pid_in, tmp_path / "ends" / "pid")
            if ending == "stop":
                running.stop()
            elif ending == "timeout":
                running.set_timeout(0.01)
            finished = await ended
            seen = {
                "exit": finished.leaked,
                "timeout": finished.timed_out,
                "stop": finished.stopped,
            }
            assert seen == {name: name == ending for name in seen}
            assert not is_alive(own) and is_alive(neighbours) and not stays.done()

            (tmp_path / "stays" / "go").touch()
            assert (await stays).leaked == 1 and not is_alive(neighbours)

    asyncio.run(main())


def test_a_stray_with_no_known_owner_ends_with_the_last_command_and_blames_none(command, tmp_path):
    unmarked = STRAYS["a full daemon"].replace("setsid", "prlimit --locks=9 setsid")

    async def main():
        async with supervising() as supervisor:
            last = asyncio.ensure_future(supervisor.run(command(WAIT)))
            await asyncio.sleep(0)
            await supervisor.run(command(unmarked))
            (tmp_path / "go").touch()
            assert not (await last).leaked and not is_alive(pid_in(tmp_path / "pid"))

    asyncio.run(main())


def test_a_child_that_keeps_forking_is_caught_beside_a_neighbour(command, tmp_path):
    async def main():
        async with supervising() as supervisor:
            neighbour = asyncio.ensure_future(supervisor.run(command(WAIT)))
            await asyncio.sleep(0)
            shell = shlex.join(["env", "-i", sys.executable, "-S", "-c", HOPPER, "sessions"])
            assert (await supervisor.run(command(shell))).leaked
            assert is_free(tmp_path / "held") and not (tmp_path / "escaped").exists()
            (tmp_path / "go").touch()
            assert (await neighbour).rc == 0

    asyncio.run(main())


def is_free(path):
    with path.open() as file, suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def test_a_further_lock_is_kept_for_its_command_alone_and_until_that_is_gone(command, tmp_path):
    async def main():
        async with supervising() as supervisor:
            ended = asyncio.get_running_loop().create_future()
            with (tmp_path / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                shell = f"ls -l /proc/$$/fd > own; {WAIT}"
                supervisor.inherited_fds = [lock.fileno()]
                supervisor.start(command(shell), ended.set_result)
            supervisor.inherited_fds = ()
            await supervisor.run(command("ls -l /proc/$$/fd > other"))
            assert not is_free(tmp_path / "lock")
            (tmp_path / "go").touch()
            await ended
            assert is_free(tmp_path / "lock")

    asyncio.run(main())
    assert f"{tmp_path}/lock" in (tmp_path / "own").read_text()
    assert f"{tmp_path}/lock" not in (tmp_path / "other").read_text()


def test_supervisors_that_start_together_end_one_by_one(command):
    async def main():
        supervisors = [Supervisor(os.environ, exclusive=True) for _ in range(3)]
        Supervisor.spawn(supervisors)
        for supervisor in supervisors:
            supervisor.connect()
        for supervisor in supervisors:
            assert (await supervisor.run(command("true"))).rc == 0
            supervisor.hang_up()
            supervisor.wait()

    before = psutil.Process().children()
    asyncio.run(main())
    assert psutil.Process().children() == before


@pytest.mark.parametrize(("shell", "number"), [("exit 137", 0), ("kill -9 $$", 9)])
def test_a_signal_is_told_from_its_exit_code_and_raw_output_is_bare(
    command, tmp_path, shell, number
):
    finished = run(command(f"echo out; {shell}", raw_output=tmp_path / "raw"))
    assert (finished.rc, finished.signal) == (137, number)
    assert (tmp_path / "raw").read_text() == "out\n"


def test_raw_output_is_capped_and_what_was_cut_passes_nothing(command, tmp_path):
    small = "import npuflow.processes.supervised as module; module.RAW_BYTES = 1000"
    flood = command(f"head -c {3 * TAIL_BYTES} /dev/zero", raw_output=tmp_path / "raw")
    finished = run(flood)
    assert not finished.fatal_marker and (tmp_path / "raw").stat().st_size == 3 * TAIL_BYTES
    with patch.dict(os.environ, planted(tmp_path / "planted", small)):
        finished = run(flood)
    assert "too much to be searched" in finished.fatal_marker
    assert (tmp_path / "raw").stat().st_size < TAIL_BYTES + 2000


def test_a_timeout_stands_still_during_a_pause(command):
    async def main():
        async with supervising() as supervisor:
            ended = asyncio.get_running_loop().create_future()
            running = supervisor.start(command("sleep 300"), ended.set_result)
            supervisor.pause(True)
            running.set_timeout(0.01)
            await asyncio.sleep(0.3)
            assert not ended.done()
            supervisor.pause(False)
            assert (await ended).timed_out

    asyncio.run(main())


def test_time_for_which_a_supervisor_is_stopped_does_not_count(command, tmp_path):
    async def main():
        async with supervising() as supervisor:
            running = asyncio.ensure_future(supervisor.run(command(f"echo $PPID > pid; {WAIT}")))
            process = psutil.Process(await asyncio.to_thread(pid_in, tmp_path / "pid"))
            send(process, signal.SIGSTOP)
            eventually(lambda: process.status() == psutil.STATUS_STOPPED)
            await asyncio.sleep(0.8)
            send(process, signal.SIGCONT)
            (tmp_path / "go").touch()
            assert (await running).paused_s > 0.5

    asyncio.run(main())


def test_a_command_for_which_no_descriptor_is_left_reports_a_shortage(command, tmp_path):
    async def main():
        async with supervising(exclusive=False) as supervisor:
            await supervisor.run(command("echo $PPID > pid"))
            resource.prlimit(pid_in(tmp_path / "pid"), resource.RLIMIT_NOFILE, (32, 32))
            runs = [asyncio.ensure_future(supervisor.run(command(WAIT))) for _ in range(16)]
            await runs[-1]
            (tmp_path / "go").touch()
            return await asyncio.gather(*runs)

    ends = {(each.rc, "ulimit -n" in each.shortage) for each in asyncio.run(main())}
    assert ends == {(0, False), (127, True)}


def test_commands_that_run_at_once_get_ports_of_their_own_unless_the_user_chose(command, tmp_path):
    shown = f"echo $MASTER_PORT $HCCL_IF_BASE_PORT >> ports; {WAIT}"
    plain = {name: value for name, value in os.environ.items() if not name.endswith("_PORT")}

    async def main():
        async with supervising(environ=plain) as one, supervising(environ=plain) as other:
            runs = [asyncio.ensure_future(each.run(command(shown))) for each in (one, one, other)]
            await asyncio.sleep(0)
            (tmp_path / "go").touch()
            await asyncio.gather(*runs)

    asyncio.run(main())
    ports = sorted(map(int, (tmp_path / "ports").read_text().split()))
    assert len(ports) == 6 and all(b - a >= 16 for a, b in pairwise(ports))
    run(command(shown, env={"MASTER_PORT": "1"}), environ=plain | {"HCCL_IF_BASE_PORT": "2"})
    assert (tmp_path / "ports").read_text().endswith("\n1 2\n")


def test_no_block_of_ports_is_given_by_two_runs_and_each_is_used_again():
    one, other = PortBlocks(12_288, 24_576), PortBlocks(12_288, 24_576)
    first = one.take()
    one.give_back(first)
    assert other.take() not in (first, None) and one.take() == first
