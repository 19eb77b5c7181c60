"""Have each entry's source list its tests, and then select among them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from npuflow.devices.card import no_card_env
from npuflow.history.store import History
from npuflow.records.outcomes import Status
from npuflow.runner.execution.resources import Resources
from npuflow.runner.options import PlanOptions, RunOptions
from npuflow.runner.selection.case_options import admitted, chosen_cases, most_cards
from npuflow.runner.setup import RunSetup, on_cards
from npuflow.sources.executor import Executor, Placement
from npuflow.sources.registry import sources
from npuflow.sources.source import Host
from npuflow.suites.case import Case
from npuflow.suites.entry import with_tests
from npuflow.suites.messages import Notify


def with_entries_listed(
    setup: RunSetup,
    options: PlanOptions,
    resources: Resources,
    notify: Notify,
    *,
    will_run: bool,
    sharded: bool = False,
    earlier: Mapping[str, Status] | None = None,
) -> RunSetup:
    """If the run is stopped first, each entry stays as one case."""
    host = Host(
        suite=setup.suite,
        environ=setup.environ,
        jobs=setup.pools.jobs,
        cards=setup.cards,
        slots=setup.pools.slots,
        max_cards=most_cards(len(setup.card_ids), options),
        cpu=Placement(resources.cpu, env=no_card_env(setup.cards)),
        lock_cards=partial(resources.lock_cards, notify),
        skips_wide_cases=options.max_cards is not None,
        builds_only=options.stages == "build",
        sharded=sharded or (isinstance(options, RunOptions) and options.shard is not None),
        earlier=earlier,
        will_run=will_run,
        scratch=resources.scratch,
        notify=notify,
        history=None if options.no_history else History.of(setup.suite, setup.card_kind, notify),
    )
    tests: dict[str, Sequence[Case]] = {}
    executors: dict[str, Executor] = {}
    for entry in setup.suite.entries:
        if entry.template.skip:
            continue
        work = sources()[entry.source].list_tests(entry, host)
        listing = resources.run(resources.unless_stopped(work))
        if listing is None:
            return setup
        tests[entry.name], executors[entry.name] = listing.cases, listing.executor
        resources.executors.append(listing.executor)
        if listing.cards:
            setup = on_cards(setup, listing.cards)
            resources.keep_cards(setup.card_ids)
        setup = replace(setup, is_ordered=setup.is_ordered or listing.is_ordered)
    suite = replace(setup.suite, cases=with_tests(setup.suite.cases, tests))
    selection = chosen_cases(suite, options, notify)
    return replace(
        setup,
        suite=suite,
        cases=selection.cases,
        asked=selection.asked,
        admit=partial(admitted, options, len(setup.card_ids)),
        executors=executors,
    )


def listed_only(
    setup: RunSetup, options: PlanOptions, notify: Notify, *, sharded: bool = False
) -> RunSetup:
    """For a command that runs nothing. It does not run `prepare` either."""
    if not setup.suite.entries:
        return setup
    with Resources(setup, priority=0, held_fds=(), with_cards=True) as resources:
        setup = with_entries_listed(
            setup, options, resources, notify, will_run=False, sharded=sharded
        )
        if resources.stop:
            raise KeyboardInterrupt
    return replace(setup, executors={})
