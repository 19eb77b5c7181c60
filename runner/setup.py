"""From a suite's path and the options to what is run, and on what."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import field, replace
from functools import partial
from pathlib import Path

from npuflow.devices.card import Card, ascending, vendor_env
from npuflow.devices.cpus import auto_jobs, usable_cpus, workers_that_fit
from npuflow.devices.discovery import Found, find_cards
from npuflow.processes.commands import without_prefect
from npuflow.runner.cards.slot_count import with_slots
from npuflow.runner.git.state import GitState
from npuflow.runner.options import PlanOptions
from npuflow.runner.selection.case_options import chosen_cases, fitted_to_cards
from npuflow.scheduling.workload import Pools
from npuflow.sources.environment import suite_environment
from npuflow.sources.executor import Executor
from npuflow.sources.registry import find_source, sources
from npuflow.sources.source import OpenedSuite
from npuflow.suites.case import Case
from npuflow.suites.errors import NpuflowError
from npuflow.suites.frozen import frozen
from npuflow.suites.messages import Notify
from npuflow.suites.quantities import parse_bytes, split_ids
from npuflow.suites.selection import Selection
from npuflow.suites.suite import Suite


@frozen()
class RunSetup:
    suite: Suite
    cases: Sequence[Case]
    """The selection, skipped cases included. Until a suite's entries are listed, all its cases."""
    environ: Mapping[str, str]
    device: str
    card_ids: tuple[str, ...]
    cards: tuple[Card, ...]
    """Empty if no case uses one, or if the cards were only counted."""
    card_kind: str | None
    pools: Pools
    git: GitState
    asked: frozenset[str] = frozenset()
    """The ids that were selected for their own sake, and not as prerequisites."""
    of_all_shards: Sequence[Case] = ()
    """Under `--shard`, the selection of which `cases` are a part."""
    admit: Callable[[Sequence[Case]], Sequence[Case]] = list
    """Applies the selection and the options to tests that are discovered during the run."""
    is_ordered: bool = False
    """As in `Listing`, for any entry."""
    executors: Mapping[str, Executor] = field(default_factory=dict)
    """By the name of each entry whose tests have been listed."""
    cards_for_builds: tuple[Card, ...] = ()
    """Those that the user named, where no case runs on a card. A build may still look at them."""

    @property
    def cpu_environ(self) -> dict[str, str]:
        """A build may ask a card for its arch, so it sees those of the run, and no others."""
        return {**self.environ, **vendor_env(self.cards or self.cards_for_builds)}


def set_up(
    target: Path | Suite, options: PlanOptions, notify: Notify, *, count_only: bool
) -> RunSetup:
    """With `count_only`, cards that are named need not exist on this machine."""
    opened = _open(target, options, will_run=not count_only)
    suite, environ = opened.suite, opened.environ
    git = GitState(suite.source_folder or suite.folder, options.branch)
    if git.isolation:  # before `env_script`, which may activate one
        git.isolation.borrow_environments(suite.folder, suite.prepare)
    if environ is None and count_only and not suite.entries:
        environ = dict(os.environ)
    elif environ is None:
        environ = suite_environment(suite, without_prefect(os.environ))
    selection = Selection(suite.cases) if suite.entries else chosen_cases(suite, options, notify)
    cases = selection.cases

    device = (suite.device or "auto") if options.device == "auto" else options.device
    wanted, found = split_ids(options.cards), opened.found
    card_ids = tuple(dict.fromkeys(wanted or ()))
    variable = options.card_variable or suite.card_variable
    find = partial(
        find_cards,
        options.device,
        wanted,
        required=suite.device,
        variable=variable,
        environ=environ,
    )
    cards_for_builds: tuple[Card, ...] = ()
    if not suite.entries and not needs_card(cases):
        found = Found("host", ())
        with suppress(NpuflowError):  # a host that only builds need not have them
            if not (count_only or options.source) and (wanted or device == "host"):
                cards_for_builds = ascending(find().cards)
    elif count_only and wanted and device != "host":
        found = None
        with suppress(NpuflowError):  # listing should see the real cards, where there are any
            if suite.entries:
                found = find()
    elif found is None or (count_only and wanted):
        found = find()
    cards = tuple(sorted(found.cards if found else (), key=lambda card: _number(card.id)))
    card_ids = tuple(card.id for card in cards) if found else tuple(sorted(card_ids, key=_number))
    for notice in found.notices if found else ():
        notify(notice)

    jobs = auto_jobs() if options.jobs == "auto" else int(options.jobs)
    cpu_slots = usable_cpus() if options.cpu_run_slots == "auto" else int(options.cpu_run_slots)
    if not count_only:
        jobs = workers_that_fit(jobs, "--jobs", notify)
        cpu_slots = workers_that_fit(cpu_slots, "--cpu-run-slots", notify)
    budget = parse_bytes(options.memory) if options.memory else None
    numbers = tuple(map(int, card_ids)) if all(map(str.isdecimal, card_ids)) else ()
    pools = Pools(jobs, len(card_ids), 1, cpu_slots, budget, numbers, _boards(cards))
    return RunSetup(
        suite=suite,
        cases=cases,
        git=git,
        asked=selection.asked,
        environ=environ,
        device=found.device if found else device,
        card_ids=card_ids,
        cards=cards,
        cards_for_builds=cards_for_builds,
        card_kind=(cards[0].kind if cards else "host") if found else None,
        pools=with_slots(pools, options.npu_slots, suite, cards, environ, notify),
    )


def fitted(setup: RunSetup, options: PlanOptions) -> RunSetup:
    """Give `cards: all` its number, and refuse a case that wants more cards than the run has."""
    return replace(setup, cases=fitted_to_cards(setup.cases, len(setup.card_ids), options))


def on_cards(setup: RunSetup, cards: Sequence[Card]) -> RunSetup:
    """With only these of its cards."""
    ids = tuple(card.id for card in cards)
    numbers = tuple(map(int, ids)) if setup.pools.numbers else ()
    free = dict(zip(setup.card_ids, setup.pools.card_free_bytes, strict=False))
    pools = replace(setup.pools, cards=len(ids), numbers=numbers, boards=_boards(cards))
    pools = replace(pools, card_free_bytes=tuple(free[card] for card in ids if card in free))
    return replace(setup, cards=tuple(cards), card_ids=ids, pools=pools)


def needs_card(cases: Sequence[Case]) -> bool:
    return any(case.run and case.uses_card and not case.skip for case in cases)


def _number(card_id: str) -> tuple[int, str]:
    """Sorts 2 before 10."""
    return len(card_id), card_id


def _boards(cards: Sequence[Card]) -> tuple[int, ...]:
    """A card's address starts with its board."""
    boards = [card.address[:1] or (card.id,) for card in cards]
    return tuple(map(boards.index, boards)) if len(set(boards)) < len(boards) else ()


def _open(target: Path | Suite, options: PlanOptions, will_run: bool) -> OpenedSuite:
    if isinstance(target, Suite):
        return OpenedSuite(target)
    if options.source:
        return sources()[options.source].open(target.resolve(), options, will_run=will_run)
    source, path = find_source(target)
    return source.open(path, options, will_run=will_run)
