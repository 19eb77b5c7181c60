"""Show a run as it goes: a live view on a terminal, and plain lines elsewhere."""

import os
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from functools import cached_property
from importlib import import_module
from itertools import groupby
from queue import SimpleQueue
from typing import TYPE_CHECKING, Self

from npuflow.records.events import (
    BatchPassed,
    CardQuarantined,
    CaseEnded,
    CasesAdded,
    Event,
    Notice,
    Replanned,
    RunResumed,
    RunStarted,
    SlotChanged,
    SlotState,
    StageEnded,
    StageStarted,
)
from npuflow.records.outcomes import Ending, Outcome
from npuflow.records.planned import PlannedCase
from npuflow.records.record import Record
from npuflow.reports.text import Line, choice_lines, commit_text
from npuflow.runner.results.recorder import Listener
from npuflow.suites.case import Stage
from npuflow.suites.text import counted, duration, for_terminal, listed, one_line

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

_STYLES = {"PASS": "green", "FAIL": "bold red", "SKIP": "yellow"}
_REFRESH_S = 0.25
_LARGE_RUN = 1000
"""With more cases, the view counts passes and skips, and names only the first failures."""
_FAILURES_OF_A_LARGE_RUN = 100
_IDLE_TEXT = {
    SlotState.QUEUED: "waiting for another flow",
    SlotState.STARTING: "waiting for Prefect or a health query",
    SlotState.SUSPENDED: "under test",
    SlotState.QUARANTINED: "quarantined",
}


class Terminal:
    """Standard output. Rich is slow to import and to print, so it is used only for a person."""

    def __init__(self) -> None:
        forced = os.environ.get("FORCE_COLOR") or os.environ.get("TTY_COMPATIBLE") == "1"
        self.is_interactive = sys.stdout.isatty() or bool(forced)

    def say(self, *lines: Line | str) -> None:
        """Whatever the lines hold, they are shown as text."""
        styled = [Line(line) if isinstance(line, str) else line for line in lines]
        if not self.is_interactive:
            self.write(for_terminal("".join(f"{line.text}\n" for line in styled)))
        elif styled:
            self._console.print(_rich_text(styled), soft_wrap=True)

    def write(self, text: str) -> None:
        try:
            print(text, end="", flush=True)
        except BrokenPipeError:
            _ignore_output()

    @contextmanager
    def status(self) -> Iterator[Callable[[list[Line]], None]]:
        """Lines that stay below what is said until the block ends. Call the result to set them."""
        if not self.is_interactive:
            yield lambda _: None
            return
        from rich.live import Live

        with Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as live:
            yield lambda lines: live.update(_rich_text(lines), refresh=True)

    @cached_property
    def _console(self) -> "Console":
        from rich.console import Console

        console = Console(highlight=False)
        console.on_broken_pipe = _ignore_output  # type: ignore[method-assign]
        return console


def _rich_text(lines: list[Line]) -> "Text":
    from rich.text import Text

    between = Text("\n", no_wrap=True, overflow="ellipsis")
    return between.join(Text(for_terminal(text), style) for text, style in lines)


def _ignore_output() -> None:
    """A reader that goes away, as `head` does, changes nothing about the run or its verdict."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class RunProgress:
    """What the view shows, kept up from events."""

    def __init__(self, record: Record) -> None:
        start = self.start = record.start
        cases = record.cases.values()
        self.total = len(cases)
        self.counts: Counter[str] = Counter(case.status for case in cases if case.ended)
        self.spent_s: defaultdict[str, float] = defaultdict(float)
        self.active: dict[str, StageStarted] = {}
        self.states = {
            (card, slot): SlotState.FREE
            for card in start.cards
            for slot in range(start.pools.slots)
        }
        self._origin = time.monotonic() - record.now_s
        self._predicted_s = start.predicted_s
        self._card_s = _card_seconds(case.case for case in cases if not case.ended)
        self._card_left_s = sum(self._card_s.values())

    def apply(self, event: Event) -> None:
        match event:
            case StageStarted():
                self.active[event.case] = event
            case StageEnded():
                self.spent_s[event.case] += event.at_s - self.active.pop(event.case).at_s
            case CaseEnded():
                self.counts[event.outcome.status] += 1
                self._card_left_s -= self._card_s.pop(event.case, 0.0)
            case BatchPassed():
                self.counts["PASS"] += len(event.cases)
                self._card_left_s -= sum(self._card_s.pop(case, 0.0) for case in event.cases)
            case SlotChanged():
                self.states[event.card, event.slot] = event.state
            case Replanned():
                self._predicted_s = event.predicted_s
            case CasesAdded():
                self.total += len(event.cases) - 1
                self.active.pop(event.placeholder, None)
                self._card_s.pop(event.placeholder, None)
                self._card_s |= _card_seconds(event.cases)
                self._card_left_s = sum(self._card_s.values())

    def status(self) -> list[Line]:
        now_s = time.monotonic() - self._origin
        runs = defaultdict(list)
        for run in self.active.values():
            for card in run.card.split(",") if run.card else ():
                runs[card].append(run)
        width = max(map(len, self.start.cards), default=0)
        lines = [Line()]
        for card in dict.fromkeys([*self.start.cards, *runs]):
            label = f"card {card:<{width}}"
            if own := runs.get(card):
                names = listed([run.case for run in own])
                lines.append(Line(f"{label}  {duration(now_s - own[0].at_s):>9}  {names}"))
            else:
                idle = _IDLE_TEXT.get(self.states[card, 0], "idle")
                lines.append(Line(f"{label}  {'':9}  {idle}", "dim"))
        stages = Counter(stage.stage for stage in self.active.values())
        busy = f"{stages[Stage.BUILD]} building  {stages[Stage.VERIFY]} verifying"
        totals = Line(f"{self.totals()}  {busy}", "bold red" if self.counts["FAIL"] else "bold")
        return [*lines, totals, Line(self._clock(now_s), "dim")]

    def totals(self) -> str:
        counts = self.counts
        tally = f"{counts['PASS']} passed  {counts['FAIL']} failed  {counts['SKIP']} skipped"
        return f"{counts.total()}/{self.total} done  {tally}"

    def _clock(self, now_s: float) -> str:
        text = f"{duration(now_s)} so far"
        if self._predicted_s is not None:
            # A run that falls behind its plan still has all this card time ahead of it.
            waiting_s = self._card_left_s - sum(self._card_s.get(case, 0.0) for case in self.active)
            left_s = max(self._predicted_s - now_s, waiting_s / max(len(self.states), 1), 0)
            finish = datetime.now() + timedelta(seconds=left_s)
            text += f", about {duration(left_s)} to go: predicted finish {finish:%H:%M:%S}"
        return text


def _card_seconds(cases: Iterable[PlannedCase]) -> dict[str, float]:
    return {case.id: case.estimate.run_s * case.cards for case in cases if case.estimate}


class LiveView(Listener):
    """Prints from a thread, so that a slow or closed terminal never holds a card."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._waiting: SimpleQueue[Event | str] = SimpleQueue()
        self._shows_tool = self._is_amid_line = False
        self._thread = threading.Thread(target=self._show_all, daemon=True)
        self._closing = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        if self._thread.ident:
            self._thread.join()

    def begin(self, record: Record) -> None:
        self._folder, self._progress = record.folder, RunProgress(record)
        self._thread.start()

    def hear(self, event: Event) -> None:
        self._waiting.put(event)

    def show(self, text: str) -> None:
        self._shows_tool = True
        self._waiting.put(text)

    def _show_all(self) -> None:
        with suppress(OSError):
            # The first commands start meanwhile, without sharing the interpreter with an import.
            self._closing.wait(_REFRESH_S / 2)
            import_module("npuflow.reports.page")  # while they run, rather than after the last
            with self._terminal.status() as set_status:
                while not (self._closing.is_set() or self._shows_tool):
                    self._print_news()
                    set_status(self._progress.status())
                    self._closing.wait(_REFRESH_S)
            while not self._closing.wait(_REFRESH_S / 2):
                self._print_news()
            self._print_news()
            self._terminal.write("\n" if self._is_amid_line else "")

    def _print_news(self) -> None:
        for is_tools, news in groupby(self._news(), key=lambda each: isinstance(each, str)):
            if not is_tools:
                self._terminal.write("\n" if self._is_amid_line else "")
                self._terminal.say(*news)
                self._is_amid_line = False
            elif text := "".join(map(str, news)):
                self._terminal.write(text)
                self._is_amid_line = not text.endswith("\n")

    def _news(self) -> Iterator[Line | str]:
        """Our own lines, and a tool's text."""
        for _ in range(self._waiting.qsize()):
            if isinstance(news := self._waiting.get(), str):
                yield news
                continue
            self._progress.apply(news)
            yield from self._lines(news)

    def _lines(self, event: Event) -> Iterator[Line]:
        progress = self._progress
        match event:
            case StageEnded() | CaseEnded() if self._shows_tool:
                pass
            case StageEnded(ending=Ending.FAILED | Ending.TIMED_OUT):
                if progress.total <= _LARGE_RUN:
                    what = f"{one_line(event.case)}: {event.stage}: {one_line(event.detail)}"
                    excused = " (it runs again)" if event.inconclusive else ""
                    yield Line(f"  !  {what}{excused}", "red")
            case CaseEnded():
                yield from self._results(event)
            case BatchPassed():
                yield from self._totals(newly_ended=len(event.cases))
            case RunStarted():
                yield Line(_heading(event), "bold")
                yield from map(Line, choice_lines(event.cases, limit=10))
            case RunResumed():
                finished = counted(progress.counts.total(), "finished case")
                yield Line(f"Resuming after {finished}", "bold")
            case CasesAdded():
                yield Line(f"{one_line(event.placeholder)}: {counted(len(event.cases), 'case')}")
            case CardQuarantined(card=card, reason=reason):
                if progress.states.get((card, 0)) is not SlotState.QUARANTINED:
                    yield Line(f"Card {card} is quarantined: {one_line(reason)}", "bold red")
            case Notice():
                yield Line(f"note: {one_line(event.message, 1000)}")

    def _results(self, event: CaseEnded) -> Iterator[Line]:
        progress, status = self._progress, event.outcome.status
        spent_s = progress.spent_s.pop(event.case, 0.0)
        is_plain_pass = event.outcome is Outcome.PASSED and not event.reason
        if progress.total > _LARGE_RUN:
            named = status == "FAIL" and progress.counts[status] <= _FAILURES_OF_A_LARGE_RUN
        else:
            named = not (is_plain_pass and self._terminal.is_interactive)
        if named:
            note = one_line(event.reason) or duration(spent_s)
            yield Line(f"{status} {one_line(event.case)} ({note})", _STYLES[status])
        yield from self._totals(newly_ended=1)

    def _totals(self, newly_ended: int) -> Iterator[Line]:
        """Twenty times in a large run that has no status lines."""
        progress = self._progress
        is_counted = progress.total > _LARGE_RUN and not self._terminal.is_interactive
        if is_counted and progress.counts.total() % (progress.total // 20) < newly_ended:
            yield Line(progress.totals())


def _heading(start: RunStarted) -> str:
    kind, cards = "" if start.device == "auto" else f"{start.device} ", start.cards
    on = f" on {kind}{'cards' if cards[1:] else 'card'} {', '.join(cards)}" if cards else ""
    what = f"{counted(len(start.cases), 'case')}{on}, {counted(start.pools.jobs, 'job')}"
    commit = commit_text(start)
    return f"{one_line(start.suite)}: {what}" + (f", {commit}" if commit else "")
