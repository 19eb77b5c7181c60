"""Make a case of each test, and remember what its build and its run need."""

import hashlib
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import field, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from npuflow.sources.ctest.arguments import Arguments
from npuflow.sources.ctest.definitions import definition_of
from npuflow.sources.ctest.launch import environment_of, find_program, shell_command
from npuflow.sources.ctest.listing import ListedTest, default_timeout_s
from npuflow.sources.ctest.resources import CardIds, ResourceGrants, Spec, allocate
from npuflow.sources.ctest.targets import Needs, Targets
from npuflow.sources.ctest.visible_cards import shown_by
from npuflow.sources.source import Host
from npuflow.suites.case import Case, Step
from npuflow.suites.entry import Entry
from npuflow.suites.errors import InputError
from npuflow.suites.frozen import frozen

_BUILD_COMMAND = re.compile(r"(?:^|[/\s])(?:cmake['\"]? --build|g?make|ninja)(?:\s|$)")


@frozen()
class CatalogEntry:
    test: ListedTest
    needs: Needs
    builds: bool = False
    """Whether the test itself starts a build."""
    set_ups: tuple[str, ...] = ()
    """The names of the cases whose failure keeps it from running."""
    allocation: ResourceGrants = field(default_factory=ResourceGrants)
    unset: Sequence[str] = ()
    problem: str = ""
    """Why it is "Not Run", if that is known from the start."""

    @property
    def skip(self) -> str:
        properties = self.test.properties
        if properties.get("DISABLED"):
            return "disabled"
        return self.allocation.shortage if properties.get("RESOURCE_ERROR_ACTION") == "SKIP" else ""


class Catalog:
    def __init__(self, entry: Entry, host: Host, folder: Path, arguments: Arguments) -> None:
        self.listed: dict[str, CatalogEntry] = {}
        """By test id."""
        self.targets = Targets()
        self.build_command: Sequence[str] = ()
        """Empty if the tree is used as it is."""
        self.spec: Spec | None = None
        self.card_ids: CardIds = {}
        self.cards = host.cards
        """Those of the run's cards that the specification has."""
        self.followed: set[str] = set()
        """The names of the cases that others come after."""
        self.spec_test: str | None = None
        self.config = arguments.config
        self._entry = entry
        self._host = host
        self._folder = folder
        self._timeout_s = arguments.timeout_s or default_timeout_s(folder)
        self._inherited = {**host.environ, **entry.template.env}
        self._lock_prefix = f"ctest-{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:12]}"
        self._ids: dict[tuple[str, str, int], str] = {}
        self._ids_by_name: defaultdict[str, list[str]] = defaultdict(list)
        self._fixtures: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        self._declares_resources = False
        has_one_slot = len(host.cards) <= 1 and host.max_cards == host.slots == 1
        level = self._inherited.get("CTEST_PARALLEL_LEVEL", "1")
        is_parallel = arguments.is_parallel or level != "1"
        # Some trees rely on the order in which a plain `ctest` runs their tests.
        is_in_order = has_one_slot and not (is_parallel or host.sharded)
        self.sequence = self._lock_prefix + entry.name if is_in_order else None

    def __getitem__(self, case: Case) -> CatalogEntry:
        return self.listed[self._entry.test_id(case)]

    @property
    def has_tests(self) -> bool:
        return any(listed.test.defined_in for listed in self.listed.values())

    def has_given_cards(self, case: Case) -> bool:
        """Whether the user has said how many cards the case takes."""
        keys = self._entry.keys(self._entry.test_id(case), {"tags": case.tags})
        return "cards" in keys or "cards" in self._entry.given

    def program(self, test: ListedTest) -> str | None:
        return find_program(test, self.config, self._inherited.get("PATH"))

    def placeholder_name(self, target: str) -> str:
        return self._entry.case_name(f"{target}_NOT_BUILT")

    def placeholder(self, target: str) -> Case:
        """CTest's own may outlast the build. That one is then a namesake, and fails as there."""
        name = f"{target}_NOT_BUILT"
        self._ids_by_name[name].append(name)
        test = ListedTest(name, (name,), {"WORKING_DIRECTORY": str(self._folder)}, "")
        listed = self.listed[name] = CatalogEntry(test, Needs((target,) if self.targets else ()))
        return replace(self._case(name, listed, {}), placeholder=True, family=None, skip=None)

    def add(self, tests: Sequence[ListedTest], of_tree: Iterable[ListedTest]) -> list[Case]:
        """The cases of the selected ones among `tests` that have none yet."""
        self._declares_resources |= any(test.values("RESOURCE_GROUPS") for test in of_tree)
        new = {name: test for name, test in self._named(tests) if test.selected}
        for name, test in new.items():
            for role in ("FIXTURES_SETUP", "FIXTURES_CLEANUP"):
                for fixture in test.values(role):
                    self._fixtures[role, fixture].append(name)
        self.listed |= {name: self._listed(name, test) for name, test in new.items()}
        after = self._order(new)
        self.followed.update(self._entry.case_name(n) for names in after.values() for n in names)
        return [self._case(name, self.listed[name], after) for name in new]

    def in_ctest_order(self, cases: Sequence[Case]) -> list[Case]:
        """With no -j: as written, but the costly first, and each after those it depends on."""
        places = {case.id: place for place, case in enumerate(cases)}
        by_cost = sorted(cases, key=lambda case: -self[case].test.properties.get("COST", 0))
        stack = [(case, False) for case in reversed(by_cost)]
        ordered, seen = [], set()
        while stack:
            case, is_due = stack.pop()
            if is_due:
                ordered.append(case)
            elif case.id not in seen:
                seen.add(case.id)
                earlier = sorted(places[name] for name in case.after if name in places)
                stack += [(case, True), *((cases[place], False) for place in reversed(earlier))]
        return ordered

    def _named(self, tests: Iterable[ListedTest]) -> Iterable[tuple[str, ListedTest]]:
        """CTest lets tests share a name. The later ones are numbered."""
        seen: Counter[tuple[str, str]] = Counter()
        for test in tests:
            seen[test.name, test.defined_in] += 1
            if (key := (test.name, test.defined_in, seen[test.name, test.defined_in])) in self._ids:
                continue
            namesakes = self._ids_by_name[test.name]
            name = self._ids[key] = (
                f"{test.name} ({len(namesakes) + 1})" if namesakes else test.name
            )
            namesakes.append(name)
            yield name, test

    def _of_fixtures(self, role: str, test: ListedTest) -> list[str]:
        return [n for f in test.values("FIXTURES_REQUIRED") for n in self._fixtures[role, f]]

    def _listed(self, name: str, test: ListedTest) -> CatalogEntry:
        needs, command = self.targets.needed_by(test), " ".join(test.command)
        if builds := bool(_BUILD_COMMAND.search(command)):
            # It builds the targets that it calls by name, and may well expect them to fail.
            named = re.split(r"""[\s=;&|'"]+""", command)
            needs = Needs(tuple(target for target in needs.targets if target not in named))
        # A test that is meant to fail could pass just because a file is not built yet.
        if builds or test.properties.get("WILL_FAIL") or test.properties.get("RUN_SERIAL"):
            needs = replace(needs, whole_build=True)
        allocation, cards = allocate(test, self.spec, self.card_ids), len(self.cards)
        if 0 < cards < allocation.cards and not self._host.skips_wide_cases:
            shortage = (
                f"RESOURCE_GROUPS wants {allocation.cards} cards, and this run has {cards}. "
                f"Give more with --cards, or skip such tests with --max-cards {cards}"
            )
            fitted = replace(allocation, cards=cards)
            allocation = fitted if self.spec is None else ResourceGrants(shortage=shortage)
        environment = environment_of(test, self._inherited)
        set_ups = (other for other in self._of_fixtures("FIXTURES_SETUP", test) if other != name)
        return CatalogEntry(
            test,
            needs,
            builds,
            tuple(map(self._entry.case_name, set_ups)),
            allocation,
            environment.unset,
            environment.problem or test.invalid_property or allocation.shortage,
        )

    def _order(self, tests: Mapping[str, ListedTest]) -> dict[str, list[str]]:
        """What each comes after. A test that never runs hands its own edges on."""
        after = {
            name: [
                other
                for needed in test.values("DEPENDS")
                for other in self._ids_by_name.get(needed, ())
                if other in self.listed and needed != test.name
            ]
            for name, test in tests.items()
            if test.values("DEPENDS")
        }
        try:
            for name in TopologicalSorter(after).static_order():
                for other in list(after.get(name, ())):
                    if self.listed[other].skip:
                        after[name] += set(after.get(other, ())).difference(after[name])
        except CycleError as error:
            raise InputError(
                f"{self._folder}: these tests wait for each other, through DEPENDS or fixtures: "
                f"{' -> '.join(error.args[1])}. Remove one of those edges."
            ) from None
        return after

    def _case(self, name: str, listed: CatalogEntry, after: Mapping[str, Collection[str]]) -> Case:
        test, given = listed.test, self._entry.given
        properties = test.properties
        env = {"CTEST_INTERACTIVE_DEBUG_MODE": "1"}
        env |= {"CMAKE_CONFIG_TYPE": self.config} if self.config else {}
        locks = [f"lock-{lock}" for lock in test.values("RESOURCE_LOCK")]
        locks += [f"resource-{kind}" for kind in listed.allocation.other_types]
        locks += ["build"] if listed.builds else []
        # Namesakes go together, as they do under CTest's -R: which is which may differ by run.
        companions = [other for other in self._ids_by_name[test.name] if other != name]
        companions += self._of_fixtures("FIXTURES_CLEANUP", test)
        for fixture in test.values("FIXTURES_CLEANUP"):  # a resumed run must set it up again
            companions += self._fixtures["FIXTURES_SETUP", fixture]
        env |= environment_of(test, self._inherited).values
        own: dict[str, Any] = {
            "cwd": test.cwd,
            "build": self._build_steps(listed.needs),
            "run": (Step("run", shell_command(test, self._shown_program(listed), listed.unset)),),
            "env": env,
            "definition": definition_of(test, self._host.suite.folder),
            "sequence": self.sequence,
            "tags": tuple(test.values("LABELS")),
            "after": tuple(map(self._entry.case_name, dict.fromkeys(after.get(name, ())))),
            "companions": (*listed.set_ups, *map(self._entry.case_name, companions)),
            "locks": tuple(f"{self._lock_prefix}-{lock}" for lock in locks),
            "serial": bool(properties.get("RUN_SERIAL")),
            "cpu_slots": max(1, properties.get("PROCESSORS", 1)),
            "writes_in_cwd": True,
            "builds_last": listed.needs.whole_build,
        }
        if discoverer := self.targets.discoverer_of(test):
            own["family"] = self.placeholder_name(discoverer)
        if test.values("RESOURCE_GROUPS"):
            own["cards"] = listed.allocation.cards
        elif (shown := shown_by(env, self.cards)) is not None and "cards" not in given:
            own["cards"] = min(len(shown), self._host.max_cards, len(self.cards))
        elif self._declares_resources and "cards" not in given:
            own["cards"] = int(test.name == self.spec_test)  # it looks at the cards
        if "TIMEOUT" in properties:
            own |= {"run_timeout": max(properties["TIMEOUT"], 0) or None, "keeps_timeout": True}
        elif "run_timeout" not in given:
            own["run_timeout"] = self._timeout_s or None
        if listed.skip:
            own["skip"] = listed.skip
        return self._entry.case(name, **own)

    def _shown_program(self, listed: CatalogEntry) -> str:
        """A program that is not built yet cannot be found."""
        test, word = listed.test, listed.test.command[0]
        if word.startswith("/"):
            return word
        local = str(test.cwd / word)
        is_target = any(local in self.targets[name].artifacts for name in listed.needs.targets)
        return local if is_target else self.program(test) or local

    def _build_steps(self, needs: Needs) -> tuple[Step, ...]:
        if not self.build_command:
            return ()
        goals = (*needs.targets, "all") if needs.whole_build else needs.targets or ("all",)
        return (Step("build", shlex.join([*self.build_command, "--target", *goals])),)
