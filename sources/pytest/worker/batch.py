"""Run a batch of quick tests without asking the runner between them."""

from __future__ import annotations

from contextlib import suppress
from io import FileIO
from os import access, listdir, mkdir, rename, rmdir
from time import CLOCK_MONOTONIC, clock_gettime  # which libraries that stop time leave alone
from typing import Callable, Sequence

from .link import Message, RunnerLink

_OF_A_QUIET_PASS = {"status", "message", "events", "device_memory_bytes", "ended_shared_fixture"}


def run_batch(
    orders: Sequence[Message],
    until_s: float,
    passes_file: str,
    link: RunnerLink,
    run: Callable[[Message], Message],
) -> Message:
    """Return the reply of the first test that is no quiet pass. Start none after `until_s`.

    Each quiet pass is a line in a file at once, so a crash loses none. The line has the start, the
    duration and the device memory, and then the record for the main session.
    """
    folder, logged = "", link.logged_bytes()
    with FileIO(passes_file, "a") as passes:
        for order in orders:
            start_s, env = clock_gettime(CLOCK_MONOTONIC), order["env"]
            if folder and start_s > until_s:
                break
            try:
                if folder:  # on some disks, removing one takes longer than a tiny test
                    rename(folder, env["NPUFLOW_WORK_DIR"])  # noqa: PTH104
                else:
                    mkdir(env["NPUFLOW_WORK_DIR"])  # noqa: PTH102
            except OSError:  # the runner meets this too, and says what is wrong
                break
            folder = env["NPUFLOW_WORK_DIR"]
            reply = run(order)
            if reply["status"] != "passed" or not _OF_A_QUIET_PASS.issuperset(reply):
                return reply
            has_files = any(access(env[name], 0) for name in ("NPUFLOW_JUNIT", "NPUFLOW_METRICS"))
            if has_files or not _is_empty(folder) or link.logged_bytes() != logged:
                return reply
            record = link.encode({**order["record"], "events": reply.get("events")})
            memory = reply.get("device_memory_bytes", 0)
            passes.write(
                f"{start_s} {clock_gettime(CLOCK_MONOTONIC) - start_s} {memory} {record}\n".encode()
            )
    with suppress(OSError):
        rmdir(folder)  # noqa: PTH106
    return {}


def _is_empty(folder: str) -> bool:
    try:
        return not listdir(folder)  # noqa: PTH208
    except OSError:
        return False
