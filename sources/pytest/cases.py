"""Turn collected tests into cases."""

import os
import shlex
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from npuflow.devices.card import NO_CARD_ENV
from npuflow.sources.pytest.collected import SessionOptions, Test
from npuflow.sources.pytest.pool import python_of
from npuflow.sources.pytest.source import PytestEntry
from npuflow.sources.suite_file import field_types as kinds
from npuflow.suites.case import Case, Step
from npuflow.suites.entry import Entry
from npuflow.suites.errors import InputError
from npuflow.suites.messages import did_you_mean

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
    def __init__(self, entry: Entry, options: SessionOptions) -> None:
        settings: PytestEntry = entry.settings
        self._entry = entry
        self._is_split = settings.split_files or options.splits_files
        self._joins_files = not self._is_split and settings.isolate != "test"
        self._relative = cache(lambda path: os.path.relpath(path or ".", entry.template.cwd))
        self._pytest = shlex.join((python_of(settings), "-m", "pytest", *options.arguments))
        self._precompile = ""
        if settings.precompile:
            variables = {**settings.precompile.env, **NO_CARD_ENV}
            self._precompile = shlex.join(("env", *map("=".join, variables.items())))

    def cases(self, tests: Sequence[Test]) -> Iterator[tuple[Test, Case]]:
        seen: Counter[str] = Counter()
        for test in tests:
            name = _escaped(test.node_id)
            seen[name] += 1
            number = f" ({seen[name]})" if seen[name] > 1 else ""
            fields = self._fields(test)
            if self._entry.keys(name + number, fields).get("isolate"):
                test = replace(test, isolate=True)
            yield test, self._entry.case(name + number, **fields)

    def in_sequences(self, pairs: Sequence[tuple[Test, Case]]) -> list[Case]:
        """A sequence is what one worker runs in order, so its tests must agree on their cards."""
        joined = self._joined_files(pairs)
        cases = []
        for test, case in pairs:
            name = joined.get(test.path) or self._sequence_of(test)
            if case.cards != self._entry.template.cards:
                name += f" [cards: {case.cards:g}]"
            cases.append(case if name == case.sequence else replace(case, sequence=name))
        return cases

    def _joined_files(self, pairs: Sequence[tuple[Test, Case]]) -> dict[str, str]:
        """Files that stay whole, and have tests in one xdist_group, all need the same worker."""
        links = {(test.path, self._sequence_of(test)) for test, _ in pairs if test.group}
        if not (links and self._joins_files):
            return {}
        import networkx  # off the path to the first case

        parts = networkx.connected_components(networkx.Graph(links))
        groups = {group for _, group in links}
        return {path: min(part & groups) for part in parts for path in part}

    def _sequence_of(self, test: Test) -> str:
        own = f"xdist_group {test.group}" if test.group else self._relative(test.path)
        return self._entry.case_name(_escaped(own))

    def _fields(self, test: Test) -> dict[str, Any]:
        file, separator, inner = test.node_id.partition("::")
        command = f"{self._pytest} {shlex.quote(self._relative(test.path) + separator + inner)}"
        command = _escaped(command)
        fields: dict[str, Any] = {
            "run": (Step("run", command),),
            "sequence": self._sequence_of(test),
            "splittable": self._is_split and not test.group,
            "tags": tuple(dict.fromkeys(test.marks)),
        }
        if "run_timeout" not in self._entry.given:
            fields["run_timeout"] = DEFAULT_TIMEOUT_S
        if test.is_collected and not self._entry.template.family:
            # So the name of a file that could not be collected selects its tests once it is fixed.
            fields["family"] = sys.intern(self._entry.case_name(_escaped(file)))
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
