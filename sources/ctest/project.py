"""A CTest tree in one run: its first listing, and the tests that later builds discover."""

import shlex
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from npuflow.processes.commands import Command
from npuflow.sources.ctest.arguments import parse_arguments
from npuflow.sources.ctest.build_tools import build_tool, chosen_config, read_cache
from npuflow.sources.ctest.builder import Builder, BuildFailure
from npuflow.sources.ctest.catalog import Catalog
from npuflow.sources.ctest.launch import argv_of, environment_of
from npuflow.sources.ctest.listing import (
    ListedTest,
    TreeLister,
    TreeListing,
    has_silent_discovery,
    may_discover,
)
from npuflow.sources.ctest.resources import card_ids, read_spec
from npuflow.sources.ctest.targets import Targets, read_targets
from npuflow.sources.ctest.tools import Tools
from npuflow.sources.ctest.visible_cards import callers_cards, with_variables
from npuflow.sources.executor import Executor
from npuflow.sources.source import Host
from npuflow.suites.case import Case
from npuflow.suites.entry import Entry
from npuflow.suites.errors import InputError
from npuflow.suites.messages import quoted_list

_SPEC_TEST_TIMEOUT_S = 120.0
_ORDERING = {"COST", "DEPENDS"}


class CTestTree:
    def __init__(self, entry: Entry, host: Host, folder: Path) -> None:
        template = entry.template
        self.host = host
        self.tools = Tools(host, template.env)
        self.tools.may_discover = may_discover(folder)
        self.builder: Builder | None = None
        """None if this run builds nothing."""
        self._folder = folder
        self._arguments = parse_arguments(entry.settings.args, [template.cwd, folder])
        self._lister = TreeLister(folder, self._arguments, self.tools, host)
        self._tests: Sequence[ListedTest] = ()
        self._discovered: dict[str | None, list[ListedTest]] = {}
        """The latest listing, by the target that discovered each test, or None."""
        self.unlisted: set[str] = set()
        """The targets whose tests cannot be listed yet."""
        self.unexpanded: set[str] = set()
        """The targets whose tests have not joined the run yet."""
        self._first_ids: list[str] = []
        self.catalog = Catalog(entry, host, folder, self._arguments)

        cache = read_cache(folder)
        config = chosen_config(cache, self._arguments.config)
        if cache and entry.settings.build:
            tool = build_tool(cache, config, self.tools)
            self.catalog.build_command = [tool.cmake, "--build", str(tool.tree)]
            self.catalog.build_command += ["--config", config] if config else []
            if host.will_run:
                limit = template.build_timeout
                timeout_s = None if limit == "auto" else limit
                self.builder = Builder(tool, self.tools, host.jobs, timeout_s)
            else:
                self.catalog.targets = read_targets(tool.tree, config) or Targets()

    async def first_cases(self, executor: Executor) -> list[Case]:
        if self.builder:
            await self.builder.load()
            self.tools.may_discover = may_discover(self._folder)
            self.catalog.targets = self.builder.targets
        listing = await self._first_listing()
        if self.builder:
            deferred = await self._deferred(self.builder, needs_all=bool(listing.before))
            if self.builder.logs:  # something was built
                listing = await self.list_again()
        else:
            deferred = set(self._discovering if self.host.sharded else self._standing_in)
        self.unlisted, self.unexpanded = set(deferred), set(deferred)
        if self._arguments.is_parallel:
            self.host.notify("--cards says how many tests run at once, and CTest's -j does not.")
        self.listing = listing
        if self.host.will_run:
            await self.run_custom(listing.before)
        await self._read_spec(listing, executor)
        if deferred or any(test.values("RESOURCE_GROUPS") for test in self._tests):
            self._fit_cards_to_spec()

        later = {test for target in deferred for test in self._discovered.get(target, ())}
        cases = self.catalog.add([test for test in self._tests if test not in later], self._tests)
        places = {test: place for place, test in enumerate(self._tests)}
        placed = [(places[self.catalog[case].test], case) for case in cases]
        for target in sorted(deferred):
            place = min((places[test] for test in self._discovered.get(target, ())), default=0)
            placed.append((place, self.catalog.placeholder(target)))
        cases = [case for _, case in sorted(placed, key=lambda each: each[0])]
        cases = self.catalog.in_ctest_order(cases)
        self._first_ids = [case.id for case in cases]
        if not cases:
            raise InputError(f"{self._folder}: {self.why_empty()}")
        return cases

    async def run_custom(self, commands: Iterable[str]) -> None:
        """Run those of CTEST_CUSTOM_PRE_TEST or CTEST_CUSTOM_POST_TEST, which have no shell."""
        variables = self.listing.variables
        env = {name: value for name, value in variables.items() if value is not None}
        unset = dict.fromkeys(variables.keys() - env.keys())
        for command in commands:
            try:
                argv = shlex.split(command) or ["true"]
                await self.tools.output(with_variables(unset, argv), self._folder, env)
            except (InputError, ValueError) as error:
                raise InputError(f"the command `{command}` of CTestCustom: {error}") from None

    async def _first_listing(self) -> TreeListing:
        """Discovery may run a program that is out of date, or need a file that is not built."""
        try:
            return await self.list_again()
        except InputError:
            if not self.builder:
                raise
        await self._build_now(self.builder, self.builder.default)
        return await self.list_again()

    async def list_again(self) -> TreeListing:
        # A build may be writing a list of tests.
        async with self.builder.exclusive() if self.builder else nullcontext():
            listing = await self._lister.read(self.catalog.targets.programs)
        self._tests = listing.tests
        self._sort_by_discoverer()
        return listing

    def _sort_by_discoverer(self) -> None:
        self._discovered = {}
        for test in self._tests:
            self._discovered.setdefault(self._discoverer_of(test), []).append(test)

    async def list_discovered(self) -> None:
        """Call this between two builds, since a build may be writing a list of tests."""
        assert self.builder
        targets = self.unlisted & self.builder.built
        if good := targets - self.builder.failures.keys():
            try:
                await self.list_again()
            except InputError as error:  # discovery may run the program only now
                call = self.tools.failed_call(str(error))
                self.builder.failures |= {name: BuildFailure(name, call) for name in good}
        self.unlisted -= targets

    def can_expand(self, target: str) -> bool:
        """Tests with edges between their targets all join at once."""
        return not self.unlisted or not (target in self.unlisted or self.links_to_others(target))

    def expand(self, placeholder: Case, target: str) -> list[Case]:
        """The new cases in the latest listing. Those of an unknown target come with the first."""
        assert self.builder
        targets = {target}
        if self.links_to_others(target):
            targets |= self.unexpanded - self.builder.failures.keys()
        self.unexpanded.discard(target)
        names = [name for name in self._discovered if name is None or name in targets]
        tests = [test for name in names for test in self._discovered[name]]
        cases = self.catalog.in_ctest_order(self.catalog.add(tests, self._tests))
        earlier = self._first_ids[: self._first_ids.index(placeholder.id)]
        known = {*earlier, *placeholder.after, *(case.id for case in cases)}
        sequence = placeholder.sequence
        if sequence and not all(known.issuperset(case.after) for case in cases):
            sequence += target  # in the placeholder's turn, they would wait for ever
        return [replace(c, after=(*c.after, *placeholder.after), sequence=sequence) for c in cases]

    def links_to_others(self, target: str | None) -> bool:
        """Whether its tests may have edges to tests that another target discovers."""
        tests = self._discovered.get(target, ())
        known = {test.name for test in (*tests, *self._discovered.get(None, ()))}
        return any(t.has_fixtures or not known.issuperset(t.values("DEPENDS")) for t in tests)

    def _discoverer_of(self, test: ListedTest) -> str | None:
        if not (self.builder or self.catalog.build_command):
            return None
        # A plan may not ask CMake for the targets, and then has only the placeholder's name.
        return self.catalog.targets.discoverer_of(test) or (
            None if self.builder else test.stands_for
        )

    @property
    def _discovering(self) -> list[str]:
        return [target for target in self._discovered if target]

    @property
    def _standing_in(self) -> list[str]:
        return [n for n in self._discovering if any(t.stands_for for t in self._discovered[n])]

    async def _deferred(self, builder: Builder, *, needs_all: bool) -> set[str]:
        """The targets whose tests join the run later. Any others are listed now, so built now."""
        targets, host = builder.targets, self.host
        named = {name for test in self._tests for name in targets.needed_by(test).targets}
        fresh = await builder.put_off(named.union(self._discovering))
        self.catalog.targets = targets.only(builder.wanted)
        self._sort_by_discoverer()

        # Another case may still change a source, and shards must agree on the stages.
        is_alone = len(host.suite.cases) == 1 and not (host.sharded or host.builds_only)
        if is_alone and fresh and await builder.find_all_built():
            self.catalog.build_command = ()
            return set()

        kinds = {targets[name].kind for name in self._discovering}
        if needs_all or has_silent_discovery(self._folder) or kinds - {"EXECUTABLE"}:
            await self._build_now(builder, builder.wanted)
            return set(self._discovering).intersection(builder.failures)
        unsure = set(self._discovering) - fresh.difference(self._standing_in)
        if any(test.is_included for test in self._discovered.get(None, ())):
            await self._build_now(builder, builder.wanted)
        discovered = (test for name in self._discovering for test in self._discovered[name])
        moves = self.catalog.sequence and any(t.properties.keys() & _ORDERING for t in discovered)
        if moves or self._arguments.by_number or any(map(self.links_to_others, self._discovered)):
            deferred = set()
        elif host.earlier is not None:
            names = {n: self.catalog.placeholder_name(n) for n in self._discovering}
            deferred = {n for n, name in names.items() if host.earlier.get(name, "PASS") != "PASS"}
        else:
            deferred = set(self._discovering) if host.sharded else unsure
        if unsure - deferred:
            await self._build_now(builder, unsure - deferred)
        return deferred | unsure.intersection(builder.failures)

    async def _build_now(self, builder: Builder, names: Iterable[str]) -> None:
        if new := sorted(set(names) - builder.built):
            self.host.notify(f"Building {quoted_list(new)} first, since the listing depends on it.")
        await builder.build(new)

    async def _read_spec(self, listing: TreeListing, executor: Executor) -> None:
        path = listing.spec_file
        self.catalog.spec_test = listing.spec_test
        writer = next((t for t in listing.tests if t.name == listing.spec_test), None)
        if path and writer and writer.selected and self.host.will_run and self.host.cards:
            path.unlink(missing_ok=True)
            await self._write_spec(writer, executor)
        if path:
            self.catalog.spec = None if writer and not path.exists() else read_spec(path)

    def _fit_cards_to_spec(self) -> None:
        host, catalog = self.host, self.catalog
        catalog.card_ids = card_ids(catalog.spec or {}, host.cards, host.environ)
        kinds = catalog.card_ids.values()
        catalog.cards = tuple(card for card in host.cards if all(card in ids for ids in kinds))
        # The other cases of a suite would lose these cards too.
        if catalog.cards != host.cards and (len(host.suite.cases) > 1 or not catalog.cards):
            absent = ",".join(card.id for card in host.cards if card not in catalog.cards)
            raise InputError(
                f"{self.listing.spec_file}: the cards {absent} of this run are not in it. "
                "Add them, or choose others with --cards."
            )

    async def _write_spec(self, test: ListedTest, executor: Executor) -> None:
        """The plan needs the cards' slots, so this test runs once ahead of its turn."""
        if self.builder:
            needs = self.catalog.targets.needed_by(test)
            rest = self.builder.wanted if needs.whole_build else ()
            await self._build_now(self.builder, (*needs.targets, *rest))
        if program := self.catalog.program(test):
            placement = (await self.host.lock_cards(executor, 1, 1))[0]
            environment = environment_of(test, self.host.environ)
            shown = callers_cards(self.host.cards, self.host.environ)  # it counts them
            argv = argv_of(test, program, {**dict.fromkeys(environment.unset), **shown})
            command = Command(
                shlex.join(argv),
                test.cwd,
                self.tools.new_path(),
                env={**environment.values, **placement.env},
                timeout_s=test.properties.get("TIMEOUT") or _SPEC_TEST_TIMEOUT_S,
                argv=argv,
            )
            await placement.supervisor.run(command)

    def why_empty(self) -> str:
        if not self._tests:
            return "this tree has no tests. Does the project call enable_testing() and add_test()?"
        return (
            f"`{shlex.join(self._arguments.selection)}` selects none of its "
            f"{len(self._tests):,} tests. `ctest -N` and `ctest --print-labels` show what there is."
        )
