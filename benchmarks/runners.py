"""npuflow and its peers, set up for the same workload, and timed from outside."""

import json
import os
import secrets
import select
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
from workloads import STAGES, Case, Shape

from npuflow.processes.commands import without_prefect
from npuflow.records.logs import log_tail
from npuflow.server.api import Api
from npuflow.server.local import START_S, local_server

Priority = Mapping[tuple[str, int], float]
"""By case and stage; the highest goes first."""

NO_PREFECT, WITH_SERVER = "npuflow --no-prefect", "npuflow with a server"

_SAMPLE_S = 0.5


@dataclass(frozen=True)
class Timed:
    wall_s: float
    peak_mb: float
    """The proportional set size of the runner's own processes, without the cases'."""


def npuflow(shape: Shape, *flags: str) -> list[str]:
    command = [str(Path(sys.executable).with_name("npuflow")), "run", "--results", "out"]
    command += ["--cards", ",".join(map(str, range(shape.cards))), "--jobs", str(shape.jobs)]
    return [*command, "--no-history", "--schedule-report", "timings.tsv", *flags]


def ctest(cases: list[Case], shape: Shape, priority: Priority, folder: Path) -> list[str]:
    """One test a stage, with DEPENDS, COST and a resource for each pool."""
    lines = []
    for case in cases:
        for stage, name in enumerate(STAGES):
            test, depends = f"{case.name}.{name}", ";".join(_inputs(case, stage))
            groups = f"{case.cards if name == 'run' else 1},{name}:1"
            lines.append(f"add_test({test} {' '.join(case.command(stage))})")
            lines.append(
                f'set_tests_properties({test} PROPERTIES DEPENDS "{depends}" '
                f'COST {priority[case.name, stage] + 1:.3f} RESOURCE_GROUPS "{groups}")'
            )
    (folder / "CTestTestfile.cmake").write_text("\n".join(lines) + "\n")
    widths = _widths(shape)
    pools = {name: [{"id": str(n)} for n in range(width)] for name, width in widths.items()}
    spec = {"version": {"major": 1, "minor": 0}, "local": [pools]}
    (folder / "pools.json").write_text(json.dumps(spec))
    return ["ctest", "-Q", "-j", str(sum(widths.values())), "--resource-spec-file", "pools.json"]


def ninja(cases: list[Case], shape: Shape, priority: Priority, folder: Path) -> list[str]:
    """One edge a stage and a pool for each kind, written in order of priority."""
    widths = _widths(shape)
    lines = [f"pool {name}\n  depth = {width}" for name, width in widths.items()]
    lines.append("rule stage\n  command = $what")
    stages = [(case, stage) for case in cases for stage in range(len(STAGES))]
    stages.sort(key=lambda pair: -priority[pair[0].name, pair[1]])
    for case, stage in stages:
        lines.append(f"build {case.name}.{STAGES[stage]}: stage {' '.join(_inputs(case, stage))}")
        lines.append(f"  what = {' '.join(case.command(stage))}\n  pool = {STAGES[stage]}")
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")
    return ["ninja", "-j", str(sum(widths.values()))]


def longest_path_first(cases: list[Case]) -> Priority:
    dependents: dict[str, list[Case]] = {}
    for case in cases:
        for other in case.needs:
            dependents.setdefault(other, []).append(case)

    @cache
    def to_go_s(case: Case, stage: int) -> float:
        later = (to_go_s(other, 0) for other in dependents.get(case.name, ()))
        return sum(case.estimated_s[stage:]) + max(later, default=0)

    return {(case.name, stage): to_go_s(case, stage) for case in cases for stage in range(3)}


def prerequisites_first(cases: list[Case]) -> Priority:
    """Cases that others wait for, by longest path; the rest in the suite's order."""
    longest, needed = longest_path_first(cases), {n for case in cases for n in case.needs}
    return {
        (case.name, stage): len(cases) + longest[case.name, stage] if case.name in needed else rank
        for rank, case in enumerate(reversed(cases))
        for stage in range(3)
    }


def widest_first(cases: list[Case]) -> Priority:
    longest = longest_path_first(cases)
    most_s, cards = max(longest.values()), {case.name: case.cards for case in cases}
    return {key: most_s * cards[key[0]] + seconds for key, seconds in longest.items()}


def priorities(shape: Shape) -> list[Callable[[list[Case]], Priority]]:
    """The ways of setting priorities that a peer may choose from."""
    return [longest_path_first, widest_first if max(shape.widths) > 1 else prerequisites_first]


def timed(command: list[str], folder: Path, environ: Mapping[str, str]) -> Timed:
    started_s, peak_bytes = time.monotonic(), 0
    environ = {**environ, "LC_NUMERIC": "C"}
    with (
        (folder / "output").open("wb") as output,
        subprocess.Popen(command, cwd=folder, env=environ, stdout=output, stderr=output) as runner,
    ):
        pidfd = os.pidfd_open(runner.pid)
        while not select.select([pidfd], [], [], _SAMPLE_S)[0]:
            peak_bytes = max(peak_bytes, _own_bytes(runner.pid))
        os.close(pidfd)
    if runner.returncode:
        said = log_tail(folder / "output")
        raise SystemExit(f"{said}\n{command[0]} exited with {runner.returncode}.")
    took = Timed(time.monotonic() - started_s, peak_bytes / 1e6)
    while (url := environ.get("PREFECT_API_URL")) and _has_a_flow(url):
        time.sleep(0.2)
    return took


def _has_a_flow(url: str) -> bool:
    """A flow stores its last tasks after its command has returned, and must not slow a peer."""
    for process in psutil.process_iter(["cmdline"]):
        if "npuflow.flows.local_flow" in (process.info["cmdline"] or ()):
            with suppress(psutil.Error):
                if process.environ().get("PREFECT_API_URL") == url:
                    return True
    return False


def laps(
    commands: Mapping[str, list[str]], rounds: int, folder: Path, environ: Mapping[str, str]
) -> dict[str, list[Timed]]:
    """The runners take turns."""
    times: dict[str, list[Timed]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            times[name].append(timed(command, folder, environ))
    return times


def scratch_home(scratch: Path) -> dict[str, str]:
    """The environment for runs that touch neither the user's data nor the user's server."""
    os.environ.update(NPUFLOW_HOME=str(scratch / "home"), NPUFLOW_LOCK_DIR=str(scratch / "locks"))
    return without_prefect(os.environ) | {"PREFECT_HOME": str(scratch / "client")}


@contextmanager
def running_server() -> Iterator[dict[str, str]]:
    """A server with the settings of `npuflow up`, and the variables that point at it."""
    listener = socket.create_server(("127.0.0.1", 0))
    password, no_ui = secrets.token_hex(16), {"PREFECT_SERVER_UI_ENABLED": "false"}
    with local_server(listener, password, no_ui) as server, Api(server.settings, START_S) as api:
        api.get("/health")
        yield server.settings


def _own_bytes(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        runner = psutil.Process(pid)
        for process in (runner, *runner.children(recursive=True)):
            with suppress(psutil.Error):
                is_a_test = "NPUFLOW_CARD" in process.environ()  # as a pytest worker is
                if not is_a_test and process.name() not in ("sh", "bash", "sleep"):
                    total += process.memory_full_info().pss
    return total


def _inputs(case: Case, stage: int) -> list[str]:
    return [f"{case.name}.{STAGES[stage - 1]}"] if stage else [f"{n}.verify" for n in case.needs]


def _widths(shape: Shape) -> dict[str, int]:
    return {"build": shape.jobs, "run": shape.cards, "verify": shape.jobs}
