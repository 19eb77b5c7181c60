"""Turn collected tests into cases."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from npuflow.sources.pytest.card_needs import FACT
from npuflow.sources.pytest.collected import Collected, CollectedTest
from npuflow.sources.pytest.settings import PytestEntry
from npuflow.sources.source import Host
from npuflow.sources.suite_file import field_types as kinds
from npuflow.suites.case import ALL_CARDS, Case, Definition, Step
from npuflow.suites.entry import Entry
from npuflow.suites.errors import InputError
from npuflow.suites.messages import did_you_mean

Pairs = Sequence[tuple[CollectedTest, Case]]

_CHAINING_MARKS = frozenset(("dependency", "order", "run"))  # the last is pytest-ordering's
DEFAULT_TIMEOUT_S = 1800.0


class _Mark(BaseModel):
    """The arguments of `@pytest.mark.npuflow`, which read as the same keys of a suite file."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    timeout: kinds.Limit = None
    isolate: kinds.Flag = False
    cards: kinds.Cards = 1
    locks: kinds.Labels = ()
    retries: kinds.Retries = None
    tags: kinds.Tags = ()


class CaseMaker:
    def __init__(self, entry: Entry, host: Host, collected: Collected) -> None:
        settings: PytestEntry = entry.settings
        options = collected.options
        self._entry = entry
        self._host = host
        self._collected = collected
        by_file = options.dist in ("loadfile", "loadscope")
        self._is_split = settings.split_files or (bool(options.xdist_count) and not by_file)
        self._joins_files = not self._is_split and settings.isolate != "test"
        self._relative = cache(lambda path: os.path.relpath(path or ".", entry.template.cwd))
        self._in_suite = cache(lambda path: os.path.relpath(path or ".", host.suite.folder))
        self._file_name = cache(lambda file: entry.case_name(_escaped(file)))
        self._pytest = shlex.join((settings.program, "-m", "pytest", *options.arguments))
        self._precompile = ""
        if settings.precompile:  # its values may be secrets, and commands are stored
            names = (f'{name}="${name}"' for name in settings.precompile.env)
            self._precompile = " ".join(("env", *names, *map("=".join, host.cpu.env.items())))

    def cases(self, tests: Sequence[CollectedTest]) -> Iterator[tuple[CollectedTest, Case]]:
        seen: Counter[str] = Counter()
        for test in tests:
            name = _escaped(test.node_id)
            seen[name] += 1
            name += f" ({seen[name]})" if seen[name] > 1 else ""
            fields = self._fields(test)
            if test.needs or self._entry.overrides:
                test.isolate = bool(self._entry.keys(name, fields).get("isolate"))
            yield test, self._entry.case(name, **fields)

    def arranged(self, pairs: Pairs) -> list[Case]:
        """Give the cases their cards, and their sequences, which one process runs in order."""
        if self._collected.is_one_session:
            return [self._in_one_session(case) for _, case in pairs]
        usual, history = self._entry.template.cards, self._host.history
        # Shards must agree on the cases, whatever each host has learned.
        learned = history.facts(FACT) if history and not self._host.sharded else {}
        joined, cases = self._joined_files(pairs), []
        whole = {test.path for test, _ in pairs if test.is_unstable}
        chained = {test.path for test, _ in pairs if not _CHAINING_MARKS.isdisjoint(test.marks)}
        for test, case in pairs:
            name, cards = joined.get(test.path) or case.sequence, case.cards
            is_chained = test.path in chained
            if is_chained:  # which must not part because one of them needs more cards
                name = self._entry.case_name("tests that depend on each other")
            is_wide = is_chained or test.function.counts_cards or case.id in learned
            if is_wide and 0 < usual == cards < self._collected.width:
                cards = self._collected.width
            if cards != usual:
                name = f"{name} [cards: {cards:g}]"
            splittable = case.splittable and not is_chained and test.path not in whole
            if (name, cards, splittable) != (case.sequence, case.cards, case.splittable):
                case = replace(case, sequence=name, cards=cards, splittable=splittable)
            cases.append(case)
        return _with_order_kept([test for test, _ in pairs], cases) if chained else cases

    def _in_one_session(self, case: Case) -> Case:
        """A shard is a session of its own, so the files stay apart for it."""
        sequence = case.sequence if self._host.sharded else self._entry.name
        width = self._collected.width
        cards = case.cards if width < case.cards != ALL_CARDS and self._host.cards else width
        if not self._host.cards:  # a plan for another machine
            cards = ALL_CARDS if case.cards else 0
        return replace(case, sequence=sequence, cards=cards, splittable=False)

    def _joined_files(self, pairs: Pairs) -> dict[str, str]:
        """Files that stay whole, and have tests in one xdist_group, all need the same worker."""
        links = {(test.path, self._sequence_of(test)) for test, _ in pairs if test.group}
        if not (links and self._joins_files):
            return {}
        import networkx  # off the path to the first case

        parts = networkx.connected_components(networkx.Graph(links))
        groups = {group for _, group in links}
        return {path: min(part & groups) for part in parts for path in part}

    def _sequence_of(self, test: CollectedTest) -> str:
        own = f"xdist_group {test.group}" if test.group else self._relative(test.path)
        return self._file_name(own)

    def _fields(self, test: CollectedTest) -> dict[str, Any]:
        file, separator, inner = test.node_id.partition("::")
        if test.is_unstable:  # such an id selects nothing in another process
            inner = test.function.name
        command = f"{self._pytest} {shlex.quote(self._relative(test.path) + separator + inner)}"
        command = _escaped(command)
        fields: dict[str, Any] = {
            "run": (Step("run", command),),
            "definition": Definition(
                _escaped(self._in_suite(test.path)), _escaped(test.function.name), test.params
            ),
            "sequence": self._sequence_of(test),
            "splittable": self._is_split and not test.group,
            "tags": tuple(dict.fromkeys(test.marks)),
            "measures_speed": test.function.measures_speed,
        }
        if "run_timeout" not in self._entry.given:
            fields["run_timeout"] = DEFAULT_TIMEOUT_S
        if test.is_collected and not self._entry.template.family:
            # So the name of a file that could not be collected selects its tests once it is fixed.
            fields["family"] = self._file_name(file)
        if test.skip:
            fields["skip"] = test.skip
        elif test.error:
            fields["always_selected"] = True
        elif self._precompile:
            fields["build"] = (Step("build", f"{self._precompile} {command} || true"),)
        if test.needs:
            mark = _read_mark(test.node_id, test.needs)
            fields |= {name: getattr(mark, name) for name in test.needs}
            fields["tags"] = tuple(dict.fromkeys((*test.marks, *mark.tags)))
            if "timeout" in fields:
                fields |= {"run_timeout": fields.pop("timeout"), "keeps_timeout": True}
        return fields


def differ_in_process(entry: Entry, pairs: Pairs) -> bool:
    """Whether some test asks for another process than the rest."""
    usual = entry.template
    return any(t.isolate or c.env != usual.env or c.cards < min(usual.cards, 1) for t, c in pairs)


def _with_order_kept(tests: Sequence[CollectedTest], cases: Sequence[Case]) -> list[Case]:
    """A test with an order mark waits for all before it, and all after it wait for that test."""
    ordered: list[Case] = []
    marked: tuple[str, ...] = ()
    since: list[str] = []
    for test, case in zip(tests, cases, strict=True):
        after = marked
        if "order" in test.marks or "run" in test.marks:
            after, marked, since = tuple(since) or marked, (case.id,), []
        elif test.is_collected:
            since.append(case.id)
        ordered.append(replace(case, after=(*case.after, *after)) if after else case)
    return ordered


def _escaped(text: str) -> str:
    """pytest lets an id have any character if it is told to, and a file's name any byte."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _read_mark(node_id: str, needs: Mapping[str, Any]) -> _Mark:
    try:
        return _Mark.model_validate(needs)
    except ValidationError as error:
        fault = error.errors()[0]
        key, known = str(fault["loc"][0]), _Mark.model_fields
        if key in known:
            problem = f"{key}: {fault['ctx']['error']}"
        else:
            fix = did_you_mean(key, known) or f"Its keywords are {', '.join(known)}."
            problem = f"{key} is not one of its keywords. {fix}"
        raise InputError(f"{node_id}: in @pytest.mark.npuflow, {problem}") from None
