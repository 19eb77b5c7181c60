"""Show a run as it goes: a live view on a terminal, and plain lines elsewhere."""

import os
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import datetime, timedelta
from queue import SimpleQueue
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from npuflow.records.events import (
    CardQuarantined,
    CaseEnded,
    Ending,
    Event,
    Notice,
    Outcome,
    RunResumed,
    RunStarted,
    SlotChanged,
    SlotState,
    StageEnded,
    StageStarted,
)
from npuflow.records.record import Record
from npuflow.reports.text import counted, duration, one_line
from npuflow.runner.recorder import Listener
from npuflow.suites.case import Stage

STYLES = {"PASS": "green", "FAIL": "bold red", "SKIP": "yellow"}

_REFRESH_S = 0.25
_IDLE_TEXT = {
    SlotState.FREE: "idle",
    SlotState.HELD: "idle",
    SlotState.QUEUED: "waiting for another flow",
    SlotState.STARTING: "waiting for Prefect or a health query",
    SlotState.SUSPENDED: "under test",
    SlotState.QUARANTINED: "quarantined",
}


class Terminal(Console):
    def __init__(self) -> None:
        super().__init__(highlight=False)

    def on_broken_pipe(self) -> None:
        """A reader that goes away, as `head` does, changes nothing about the run or its verdict."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class Progress:
    """What the view shows, kept up from events."""

    def __init__(self, record: Record) -> None:
        start = self.start = record.start
        self.counts: Counter[str] = Counter(
            case.status for case in record.cases.values() if case.ended
        )
        self.spent_s: defaultdict[str, float] = defaultdict(float)
        self.active: dict[str, StageStarted] = {}
        self.states = {
            (card, slot): SlotState.FREE
            for card in start.cards
            for slot in range(start.pools.slots)
        }
        self.origin = time.monotonic() - record.now_s
        self._runs_left_s = {
            case.id: case.estimate.run_s
            for case in start.cases
            if case.estimate and case.uses_card and not record.cases[case.id].ended
        }

    def apply(self, event: Event) -> None:
        match event:
            case StageStarted():
                self.active[event.case] = event
            case StageEnded():
                self.spent_s[event.case] += event.at_s - self.active.pop(event.case).at_s
            case CaseEnded():
                self.counts[event.outcome.status] += 1
                self._runs_left_s.pop(event.case, None)
            case SlotChanged():
                self.states[event.card, event.slot] = event.state

    def __rich__(self) -> RenderableType:
        now_s = time.monotonic() - self.origin
        runs = {(run.card, run.slot): run for run in self.active.values()}
        width = max(map(len, self.start.cards), default=0)
        lines = [Text()]
        for (card, slot), state in self.states.items():
            line = Text(f"card {card:<{width}}  ", no_wrap=True, overflow="ellipsis")
            if run := runs.get((card, slot)):
                line.append(f"{duration(now_s - run.at_s):>9}  ", "dim").append(one_line(run.case))
            else:
                line.append(f"{'':9}  {_IDLE_TEXT[state]}", "dim")
            lines.append(line)
        return Group(*lines, self._totals(), self._clock(now_s))

    def _totals(self) -> Text:
        stages = Counter(stage.stage for stage in self.active.values())
        line = Text(f"{self.counts.total()}/{len(self.start.cases)} done", "bold", no_wrap=True)
        for status, word in (("PASS", "passed"), ("FAIL", "failed"), ("SKIP", "skipped")):
            count = self.counts[status]
            line.append(f"  {count} {word}", f"not bold {STYLES[status] if count else 'dim'}")
        busy = f"  {stages[Stage.BUILD]} building  {stages[Stage.VERIFY]} verifying"
        return line.append(busy, "not bold")

    def _clock(self, now_s: float) -> Text:
        text = f"{duration(now_s)} so far"
        if self.start.predicted_s is not None:
            # A run that falls behind its plan still has all this card time ahead of it.
            waiting_s = sum(s for case, s in self._runs_left_s.items() if case not in self.active)
            left_s = max(self.start.predicted_s - now_s, waiting_s / max(len(self.states), 1))
            finish = datetime.now() + timedelta(seconds=left_s)
            text += f", about {duration(left_s)} to go: predicted finish {finish:%H:%M:%S}"
        return Text(text, "dim", no_wrap=True)


class LiveView(Listener):
    """Prints from a thread, so that a slow or closed terminal never holds a card."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._events: SimpleQueue[Event | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._show_all, daemon=True)
        self._closing = threading.Event()
        self._progress: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._events.put(None)
        self._closing.set()
        if self._progress:
            self._thread.join()

    def begin(self, record: Record) -> None:
        self._progress = Progress(record)
        self._thread.start()

    def hear(self, event: Event) -> None:
        self._events.put(event)

    def _show_all(self) -> None:
        with (
            suppress(OSError),
            Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            ) as live,
        ):
            while self._show_waiting():
                if self._progress and self._console.is_terminal:
                    live.update(self._progress, refresh=True)
                self._closing.wait(_REFRESH_S)

    def _show_waiting(self) -> bool:
        """Return whether more is to come."""
        assert self._progress
        events = [self._events.get() for _ in range(self._events.qsize())]
        lines = []
        for event in filter(None, events):
            self._progress.apply(event)
            if line := self._line(event, self._progress):
                lines.append(line)
        if lines and self._console.is_terminal:
            self._console.print(*lines, sep="\n", soft_wrap=True)
        elif lines:
            print(*lines, sep="\n", file=self._console.file, flush=True)
        return None not in events

    def _line(self, event: Event, progress: Progress) -> Text | None:
        match event:
            case RunStarted(cards=cards, pools=pools):
                kind = "" if event.device == "auto" else f"{event.device} "
                on = f" on {kind}card{'s' * (len(cards) > 1)} {', '.join(cards)}"
                cases, jobs = counted(len(event.cases), "case"), counted(pools.jobs, "job")
                what = f"{cases}{on if cards else ''}, {jobs}"
                return Text(f"{one_line(event.suite)}: {what}", "bold")
            case RunResumed():
                finished = counted(progress.counts.total(), "finished case")
                return Text(f"Resuming after {finished}", "bold")
            case StageEnded(ending=Ending.FAILED | Ending.TIMED_OUT):
                what = f"{one_line(event.case)}: {event.stage}: {one_line(event.detail)}"
                return Text(f"  !  {what}", "red")
            case CaseEnded(outcome=outcome):
                if self._console.is_terminal and outcome is Outcome.PASSED:
                    return None
                note = one_line(event.reason) or duration(progress.spent_s[event.case])
                status = (outcome.status, STYLES[outcome.status])
                return Text.assemble(status, f" {one_line(event.case)} ", (f"({note})", "dim"))
            case CardQuarantined() if (
                progress.states.get((event.card, 0)) is not SlotState.QUARANTINED
            ):
                return Text(
                    f"Card {event.card} is quarantined: {one_line(event.reason)}", "bold red"
                )
            case Notice():
                return Text(f"note: {one_line(event.message)}")
        return None
