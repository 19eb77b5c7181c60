"""The Prefect tasks: build, run, verify, and a chain of dependent cases.

A supervisor starts a stage's command the moment that its turn comes, and the task follows it. A
task that started the command itself would leave the card idle for as long as Prefect takes.
"""

import logging
import threading
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from uuid import UUID, uuid4

from prefect import State, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Cancelled, Completed, Failed

from npuflow.records.events import Ending, StageEnded
from npuflow.reports.logs import log_tail
from npuflow.reports.text import listed, one_line

_TAILS = 10  # of a batch's failures

# Prefect would follow each failure's log tail with the state's repr and an empty traceback.
logging.getLogger("prefect.task_runs").addFilter(
    lambda record: not str(record.msg).startswith("Task run failed with state")
)


@dataclass(eq=False)
class Work:
    """The commands behind one task run: one stage of a case, or the stages of a batch."""

    kind: str
    """The task's name."""
    name: str
    key: str
    """Unique among the flow run's tasks of that kind."""
    started_at: datetime
    ended_at: datetime
    id: UUID = field(default_factory=uuid4)
    upstream: set[UUID] = field(default_factory=set)
    tags: set[str] = field(default_factory=set)
    failures: list[tuple[StageEnded, Path]] = field(default_factory=list)
    """Each with its log."""
    interrupted: bool = False
    running: threading.Event = field(default_factory=threading.Event)
    over: threading.Event = field(default_factory=threading.Event)


def _follow(work: Work) -> State[None]:
    work.running.set()
    work.over.wait()
    return _final_state(work)


def _final_state(work: Work) -> State[None]:
    logger = get_run_logger()
    for number, (ended, log) in enumerate(work.failures):
        tail = f"\n{log_tail(log)}" if number < _TAILS else ""
        logger.error("%s: %s: %s%s\n\nLog: %s", ended.case, ended.stage, ended.detail, tail, log)
    if work.failures:
        events = [ended for ended, _ in work.failures]
        timed_out = all(ended.ending is Ending.TIMED_OUT for ended in events)
        message = listed([f"{one_line(e.case, 60)}: {e.detail}" for e in events], limit=50)
        return Failed(name="TimedOut" if timed_out else "Failed", message=message)
    return Cancelled(message="The run was stopped.") if work.interrupted else Completed()


TASKS = {
    kind: task(name=kind, description=description, cache_policy=NO_CACHE, persist_result=False)(
        _follow
    )
    for kind, description in {
        "build": "Build on the CPU.",
        "run": "Run on a card, under its concurrency limit.",
        "verify": "Check the output on the CPU.",
        "chain": "Build, run and verify short cases that depend on each other.",
    }.items()
}
