"""Try the case at one commit: an ordinary run in a worktree, in a process of its own."""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Collection
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel

from npuflow.files.atomic import write_atomically
from npuflow.files.removal import remove
from npuflow.processes.descendants import descendant
from npuflow.processes.signals import Stopped, on_stop_signals, raise_stopped, send_signal
from npuflow.records.layout import WORK
from npuflow.records.record import CaseRecord, Record
from npuflow.reports.results import why
from npuflow.runner.bisect.numbered_names import differ_in_position
from npuflow.runner.bisect.signature import way_of_failing
from npuflow.runner.bisect.target import BisectTarget
from npuflow.runner.flow.link import FlowLink
from npuflow.runner.git.checkout import check_out, remove_checkout
from npuflow.runner.git.isolation import isolation_of
from npuflow.runner.options import RunOptions
from npuflow.runner.results.recorder import Listener
from npuflow.runner.run import run_suite
from npuflow.runner.selection.repeat import with_repeats
from npuflow.runner.setup import RunSetup
from npuflow.suites.errors import InputError, MachineError, NoSuchCaseError
from npuflow.suites.frozen import frozen
from npuflow.suites.selection import is_named, with_all_they_need, without_outside_edges
from npuflow.suites.text import one_line

FINDING = "finding.json"
RESULTS = "results"


class TrialOptions(RunOptions):
    is_bisect: ClassVar[bool] = True


class Result(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    MIXED = "mixed"
    BROKEN = "broken"
    """Something failed before the case could run: its build, a prerequisite, or `prepare`."""
    ABSENT = "absent"
    SKIPPED = "skipped"


class TrialFinding(BaseModel, frozen=True, defer_build=True):
    result: Result
    detail: str
    """For people, as a clause: "it passes"."""
    broken: str = ""
    """What failed, if the result is BROKEN."""
    cards: int = 0
    """How many the run had."""
    failures: dict[str, list[str]] = {}
    """By name, the signatures with which each case failed."""
    refusal: str = ""
    """Why the case could not be given this commit's code."""

    @property
    def signatures(self) -> set[str]:
        return set().union(*self.failures.values())


@frozen()
class Trial:
    target: BisectTarget
    commit: str
    case: str
    options: TrialOptions
    """Their `exact_filter` selects the case, or else their `filter` selects its neighbours."""
    runs: int
    folder: Path


def _try(trial: Trial) -> TrialFinding:
    asked: set[str] = set()

    def repeated(setup: RunSetup) -> RunSetup:
        """One build serves every run. The runs take turns, since they may share files."""
        name = trial.case
        if trial.options.filter:
            setup = _with_neighbours_of(name, setup)
        asked.update(setup.asked)
        # A file that cannot be collected hides the case, as a failed build does.
        own = [
            c for c in setup.cases if c.id in asked and (not c.always_selected or is_named(c, name))
        ]
        if not any(case.run or case.verify or case.placeholder for case in own):
            return setup
        setup = with_repeats(setup, trial.options.model_copy(update={"repeat": trial.runs}))
        cases, previous = list(setup.cases), dict[str, str]()
        for index, case in enumerate(cases):
            if case.repeat_of:
                if (before := previous.get(case.original_id)) and before not in case.after:
                    cases[index] = replace(case, after=(*case.after, before))
                previous[case.original_id] = case.id
        return replace(setup, cases=cases)

    def ignore(_notice: str) -> None:
        """The journal has it."""

    options = trial.options.model_copy(update={"results": trial.folder / RESULTS})
    tree = check_out(trial.target.top, trial.commit, trial.folder, ignore)
    isolation = isolation_of(tree)
    assert isolation
    try:
        suite = trial.target.suite_in(isolation)
        record = run_suite(suite, options, FlowLink(), Listener(), ignore, adjust=repeated).record
    except InputError as error:
        if refusal := isolation.refusal():
            return TrialFinding(result=Result.SKIPPED, detail=refusal, refusal=refusal)
        said = one_line(str(error).replace(f"{tree}/", ""), 600).rstrip(".")
        if isinstance(error, NoSuchCaseError):
            return TrialFinding(result=Result.ABSENT, detail=f"it lacks the case: {said}")
        detail = f"the suite is refused: {said}"
        return TrialFinding(result=Result.BROKEN, detail=detail, broken="suite")
    if refusal := isolation.refusal():
        return TrialFinding(result=Result.SKIPPED, detail=refusal, refusal=refusal)
    if record.stop and record.stop.exit_code != 1:
        raise MachineError(f"The run stopped: {record.stop.reason}.")
    result, detail, broken, failed = _judged(record, asked)
    failures: dict[str, list[str]] = {}
    for case in failed:
        failures.setdefault(case.case.original_id, []).append(way_of_failing(record, case))
    cards = len(record.start.cards)
    return TrialFinding(result=result, detail=detail, broken=broken, cards=cards, failures=failures)


def _with_neighbours_of(name: str, setup: RunSetup) -> RunSetup:
    """Only the tests that differ from this one in their position, and what those need."""
    by_id = {case.id: case for case in setup.cases}
    asked = frozenset(other for other in by_id if differ_in_position(name, other))
    if not asked and not any(case.placeholder for case in setup.cases):
        raise NoSuchCaseError("It has no neighbours.")
    kept = with_all_they_need([*asked, *(c.id for c in setup.cases if c.placeholder)], by_id)
    cases = without_outside_edges([case for case in setup.cases if case.id in kept])
    return replace(setup, cases=cases, asked=setup.asked & set(kept))


def _judged(record: Record, asked: Collection[str]) -> tuple[Result, str, str, list[CaseRecord]]:
    """The finding's result, detail and broken part, and the failures that it rests on."""
    repeats: dict[str, list[CaseRecord]] = {}
    for case in record.cases.values():
        if case.case.repeat_of and case.status != "SKIP":
            repeats.setdefault(case.case.original_id, []).append(case)
    failed = [([run for run in runs if run.status == "FAIL"], runs) for runs in repeats.values()]
    for failures, runs in sorted(failed, key=lambda pair: -len(pair[0]) / len(pair[1])):
        if failures:
            result = Result.FAILED if len(failures) == len(runs) else Result.MIXED
            detail = f"{len(failures)} of {len(runs)} runs fail ({why(failures[0])})"
            return result, detail, "", [run for own, _ in failed for run in own]
    has_runs = any(case.case.repeat_of for case in record.cases.values())
    own = [case for name, case in record.cases.items() if name in asked]
    blocked = [c for c in record.cases.values() if c.case.repeat_of] if has_runs else own
    for cause in map(record.cause_of, blocked):
        if cause.status == "FAIL":
            name, stage = cause.case.id, cause.stages[-1].stage if cause.stages else ""
            detail = f'"{one_line(name)}" fails ({why(cause)})'
            return Result.BROKEN, detail, f"{stage} {name}", [cause]
    if repeats or (not has_runs and any(case.status == "PASS" for case in own)):
        return Result.PASSED, "it passes", "", []
    if record.stop:
        return Result.BROKEN, one_line(record.stop.reason), "prepare", []
    if not blocked:
        return Result.ABSENT, "it lacks the case", "", []
    return Result.SKIPPED, f"the case is skipped ({why(blocked[0])})", "", []


def _stop_when_orphaned() -> None:
    """The bisect closes our standard input to stop us, and so does its death."""
    os.read(sys.stdin.fileno(), 1)
    send_signal(descendant(os.getpid()), signal.SIGTERM)


def main() -> int:
    trial: Trial = pickle.load(sys.stdin.buffer)
    try:
        on_stop_signals(raise_stopped)
        threading.Thread(target=_stop_when_orphaned, daemon=True).start()
        write_atomically(trial.folder / FINDING, _try(trial).model_dump_json())
    except Stopped as stopped:
        return stopped.exit_code
    except (InputError, MachineError, OSError) as error:
        print(error, file=sys.stderr)
        return MachineError.exit_code
    finally:
        on_stop_signals(signal.SIG_IGN)
        remove_checkout(trial.folder)
        remove(trial.folder / RESULTS / WORK)
    return 0
