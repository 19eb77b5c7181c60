"""The interface of a source: recognise a path or an entry, list the cases, give their executor."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel

from npuflow.devices.card import Card
from npuflow.devices.discovery import Found
from npuflow.history.store import History
from npuflow.records.outcomes import Status
from npuflow.sources.executor import Executor, Placement
from npuflow.suites.case import Case, Step
from npuflow.suites.entry import Entry
from npuflow.suites.frozen import frozen
from npuflow.suites.messages import Notify
from npuflow.suites.suite import Suite


@frozen()
class OpenedSuite:
    suite: Suite
    environ: Mapping[str, str] | None = None
    """What every command starts from. None is the caller's, as `env_script` leaves it."""
    found: Found | None = None
    """The cards, if the source had to look for them."""


@frozen()
class Host:
    """What a source may use while it lists an entry's tests."""

    suite: Suite
    environ: Mapping[str, str]
    jobs: int
    """How many builds may run at once."""
    cards: tuple[Card, ...]
    """The run's cards. A plan for cards that this machine lacks has none."""
    slots: int
    """How many cases may run on one card at once."""
    cpu: Placement
    max_cards: int
    """The most cards that a case may have, and so what `cards: all` means."""
    lock_cards: Callable[[Executor, int, int], Awaitable[list[Placement]]]
    """`lock_cards(executor, width, most)` waits for one placement of `width` cards, and returns up
    to `most` that are free. They stay locked until the executor has been told to `leave` them."""
    skips_wide_cases: bool
    """Whether `--max-cards` was given, so that a case with more than `max_cards` is skipped."""
    builds_only: bool
    """Whether the run has `--stages build`, so that a case with no build is skipped."""
    sharded: bool
    """Whether other shards must list the same cases, whatever each host has built."""
    earlier: Mapping[str, Status] | None
    """Under `--resume` and `--rerun-failed`, how each case stood in the earlier run."""
    will_run: bool
    """False under `plan`, `list` and `--dry-run`, which must build and change nothing."""
    scratch: Path
    """A private folder that lasts as long as the executor."""
    notify: Notify
    history: History | None


@frozen()
class Listing:
    cases: Sequence[Case]
    """Each made by `Entry.case`, in the tool's own order."""
    executor: Executor
    cards: Sequence[Card] | None = None
    """If the tests of a suite's only entry may use just some of the run's cards, those."""
    is_ordered: bool = False
    """Whether the cases must start in this order, whatever a plan could gain."""


class Source:
    """A source of whole suites has `locate` and `open`. A source of entries has `list_tests`.

    Every run imports every source's module, so that module imports the rest only when called.
    """

    looks_for: ClassVar[str] = ""
    """What `locate` expects in a folder, for the message that says none was found."""
    entry_model: ClassVar[type[BaseModel] | None] = None
    """The value of the source's key in a suite file."""

    def locate(self, path: Path) -> Path | None:
        """If this existing, absolute path names a suite of this kind, the suite's own path."""
        return None

    def open(self, path: Path, options: Any, *, will_run: bool) -> OpenedSuite:
        """Read what `locate` found. `options` are the plan's or the run's, or None."""
        raise NotImplementedError

    def workers_asked(self, entry: Entry, environ: Mapping[str, str]) -> int | None:
        """How many tests the entry's own arguments want to run at once, on all cards together."""
        return None

    async def list_tests(self, entry: Entry, host: Host) -> Listing:
        """Called after `prepare`. Bad input, and an entry with no tests, raise InputError."""
        raise NotImplementedError


def one_entry_suite(
    source: str, settings: BaseModel, path: Path, command: Sequence[str], end: Sequence[str]
) -> Suite:
    """The suite of a command such as `npuflow pytest`. Its cases are named by their own ids.

    `path` is a folder. With the source's name, it is what the history knows the suite by.
    """
    template = Case(source, path, run=(Step("run", source),))
    return Suite(
        name=source,
        path=path,
        folder=path,
        cases=(template,),
        entries=(Entry(source, settings, template),),
        command=tuple(command),
        command_end=tuple(end),
    )
