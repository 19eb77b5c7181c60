"""The Prefect tasks: build, run, verify and batch.

A supervisor starts a stage's command the moment that its turn comes, and the task follows it. A
task that started the command itself would leave the card idle for as long as Prefect takes.
"""

import logging
import threading
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from prefect import State, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Cancelled, Completed, Failed

from npuflow.records.events import CaseEnded, StageEnded
from npuflow.records.logs import GAP, TAIL_BYTES, log_excerpt, log_tail
from npuflow.records.outcomes import Ending, InnerTest, Outcome
from npuflow.server.private_api import TaskFacts
from npuflow.suites.text import counted, listed, one_line

_EXCERPTS = 10  # of a batch's failures
_EXCERPT_LINES = 20
_NAMED = 50


class FailedStage(NamedTuple):
    ended: StageEnded
    name: str
    """Of its log, in the results folder."""
    log: Path
    readable_log: Path
    """The same, or a copy that outlasts the results folder."""
    history: str


@dataclass(eq=False)
class StageGroup(TaskFacts):
    """The stages behind one task run: one stage of a case, or the stages of a batch."""

    cases: set[str] = field(default_factory=set)
    failures: list[FailedStage] = field(default_factory=list)
    results: dict[str, CaseEnded] = field(default_factory=dict)
    """Of the cases whose result is not what their commands' exit codes suggest."""
    tests: list[InnerTest] = field(default_factory=list)
    interrupted: bool = False
    running: threading.Event = field(default_factory=threading.Event)
    over: threading.Event = field(default_factory=threading.Event)
    unnamed: int = 0
    """How many cases passed beside those in `cases`."""
    results_url: str | None = None

    @property
    def size(self) -> int:
        return len(self.cases) + self.unnamed

    def add_cards(self, cards: str | None) -> None:
        self.tags.update(f"card {card}" for card in (cards.split(",") if cards else ()))


def _follow(stages: StageGroup) -> State[None]:
    stages.running.set()
    stages.over.wait()
    if stages.tests:
        _log_inner_tests(stages.tests)
    counting = [each for each in stages.failures if _counts(each.ended, stages)]
    _log_failures(stages, counting)
    return _final_state(stages, [each.ended for each in counting])


TASKS = {
    name: task(name=name, description=job, cache_policy=NO_CACHE, persist_result=False)(_follow)
    for name, job in {
        "build": "Build on the CPU.",
        "run": "Run on a card, under its concurrency limit.",
        "verify": "Check the output on the CPU.",
        "batch": "Build, run and verify short cases that depend on each other.",
    }.items()
}


def _counts(ended: StageEnded, stages: StageGroup) -> bool:
    result = stages.results.get(ended.case)
    return not ended.inconclusive and not (result and result.outcome.status != "FAIL")


def _log_inner_tests(tests: list[InnerTest]) -> None:
    counts = Counter(test.status for test in tests)
    failed_first = sorted(tests, key=lambda test: test.status != "FAIL")[:_NAMED]
    lines = [
        f"{counted(len(tests), 'test')} inside: {counts['PASS']} passed, "
        f"{counts['FAIL']} failed, {counts['SKIP']} skipped",
        *(one_line(f"{test.status} {test.name} {test.message}") for test in failed_first),
    ]
    get_run_logger().info("%s", "\n".join(lines))


def _log_failures(stages: StageGroup, counting: list[FailedStage]) -> None:
    for number, failure in enumerate(counting[:_NAMED]):
        ended = failure.ended
        parts = [f"{ended.case}: {ended.stage}: {ended.detail}", failure.history]
        if ended.logged:
            parts += _log_text(failure, stages.results_url, with_excerpt=number < _EXCERPTS)
        get_run_logger().error("%s", "\n".join(filter(None, parts)))
    if len(counting) > _NAMED:
        get_run_logger().error("%s", f"{len(counting) - _NAMED:,} more are in report.html.")
    for result in list(stages.results.values())[:_NAMED]:
        level = logging.ERROR if result.outcome.status == "FAIL" else logging.INFO
        get_run_logger().log(level, "%s", _described(result))


def _log_text(failure: FailedStage, results_url: str | None, with_excerpt: bool) -> list[str]:
    places = [f"{results_url}/{quote(failure.name)}" if results_url else "", str(failure.log)]
    excerpt = ""
    if with_excerpt:
        excerpt = log_excerpt(failure.readable_log, failure.ended, _EXCERPT_LINES)
    if excerpt != log_tail(failure.readable_log, 2 * _EXCERPT_LINES, 2 * TAIL_BYTES):
        return [f"{GAP} This log is cut.", excerpt, "\nThe whole log:", *places]
    return [excerpt, "\nLog:", *places]


def _final_state(stages: StageGroup, failures: list[StageEnded]) -> State[None]:
    results = list(stages.results.values())
    xpassed = [result for result in results if result.outcome is Outcome.XPASSED]
    if failures or xpassed:
        if stages.size > 1:
            names = [*dict.fromkeys(e.case for e in failures), *(e.case for e in xpassed)]
            share = f"{len(names):,} of {stages.size:,} failed"
            stages.name = f"{stages.task} {one_line(names[0], 200)}: {share}"
        reasons = [f"{one_line(ended.case, 60)}: {ended.detail}" for ended in failures]
        name = "Failed" if failures else "XPassed"
        if not xpassed and all(ended.ending is Ending.TIMED_OUT for ended in failures):
            name = "TimedOut"
        return Failed(name=name, message=listed([*reasons, *map(_described, xpassed)], _NAMED))
    if stages.interrupted:
        return Cancelled(message="The run was stopped.")
    if stages.size == 1 and any(each.ended.inconclusive for each in stages.failures):
        return Cancelled(name="Inconclusive", message="It does not count, and is tried again.")
    name = "Completed"
    if len(results) == stages.size and len({result.outcome for result in results}) == 1:
        name = "XFailed" if results[0].outcome is Outcome.XFAILED else "Skipped"
    return Completed(name=name, message=listed([*map(_described, results)], _NAMED) or None)


def _described(result: CaseEnded) -> str:
    """The reason of an xfailed or an xpassed case already says which it is."""
    word = "" if result.outcome in (Outcome.XFAILED, Outcome.XPASSED) else "skipped"
    return ": ".join(filter(None, [one_line(result.case, 60), word, one_line(result.reason)]))
