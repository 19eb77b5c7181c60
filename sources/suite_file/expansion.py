"""Turn npuflow.yaml into a suite: defaults applied, matrices written out, edges checked."""

import graphlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from npuflow.sources.suite_file.case_fields import fields_of, with_defaults
from npuflow.sources.suite_file.document import Document, read_document
from npuflow.sources.suite_file.field_types import Globs
from npuflow.sources.suite_file.matrix import (
    case_name,
    combinations,
    exclusion_faults,
    matching_files,
)
from npuflow.sources.suite_file.model import SOURCE_KEYS, SuiteFile, validate
from npuflow.suites.case import STAGES, Case, Definition, Step
from npuflow.suites.collector import collector_paused
from npuflow.suites.entry import Entry, Override
from npuflow.suites.errors import InputError
from npuflow.suites.limits import MAX_CASES, MAX_CHARS, MAX_EDGES, MAX_VALUES
from npuflow.suites.messages import did_you_mean
from npuflow.suites.suite import Nightly, Suite

_EDGE_KEYS = ("needs", "after")
_CYCLE_SHOWN = 12


@collector_paused()
def read_suite_file(path: Path) -> Suite:
    return suite_of(read_document(path))


def suite_of(document: Document) -> Suite:
    path, file = document.path, validate(document)
    script = file.env_script and os.path.expandvars(file.env_script)
    expansion = _Expansion(document, file)
    cases = expansion.cases()
    return Suite(
        name=file.name or path.parent.name or path.stem,
        path=path,
        folder=path.parent,
        cases=cases,
        entries=tuple(expansion.listed),
        ignore_paths=file.ignore_paths,
        env_script=_within(path.parent, script) if script else None,
        prepare=file.prepare,
        device=file.device,
        card_variable=file.card_variable,
        probe=file.probe,
        fatal_markers=file.fatal_markers,
        nightly=Nightly(file.nightly.cron, file.nightly.timezone) if file.nightly else Nightly(),
    )


def _within(folder: Path, text: str) -> Path:
    return folder / os.path.expanduser(text)  # noqa: PTH111 - Path's raises for an unknown user


class _Expansion:
    """Entries are known by their index, which leads back to their lines."""

    def __init__(self, document: Document, file: SuiteFile) -> None:
        self.listed: list[Entry] = []
        """The entries that stand for the tests of another tool."""
        self._document = document
        self._skip_exit_codes = file.skip_exit_codes
        self._entries = list(with_defaults(file.cases, file.defaults))
        self._env = file.defaults.env if file.defaults else {}
        self._may_create_folders = bool(file.prepare)
        self._folders: dict[str | None, Path] = {None: document.path.parent}
        self._entry_of: dict[str, int] = {}
        """For the name of each entry and of each case."""
        self._members: dict[str, tuple[str, ...]] = {}
        """The cases of each matrix entry."""
        self._file_axis: dict[int, str] = {}
        """For each entry with a glob, the variable that names a case's own file."""

    def cases(self) -> tuple[Case, ...]:
        self._find_files()
        self._check_size()
        self._claim_names()
        self._check_edges()
        self._check_for_cycle()
        return tuple(case for index in range(len(self._entries)) for case in self._cases_of(index))

    def _error(self, index: int, place: tuple[str | int, ...], message: str) -> InputError:
        name = self._entries[index].name
        return self._document.error(("cases", index, *place), f'case "{name}" {message}')

    def _find_files(self) -> None:
        for index, entry in enumerate(self._entries):
            for key in [key for key, axis in entry.matrix.items() if isinstance(axis, Globs)]:
                try:
                    files = matching_files(entry.matrix[key], self._folder(index))
                except ValueError as error:
                    raise self._error(index, ("matrix", key), f"has a glob: {error}") from None
                entry = entry.model_copy(update={"matrix": entry.matrix | {key: files}})
                self._entries[index] = entry
                self._file_axis.setdefault(index, key)

    def _check_size(self) -> None:
        cases = values = chars = 0
        env_chars = sum(map(len, (*self._env, *self._env.values())))
        for index, entry in enumerate(self._entries):
            count = math.prod(map(len, entry.matrix.values()))
            texts = [*entry.build, *entry.run, *entry.verify, *entry.env, *entry.env.values()]
            texts += (key + max(axis, key=len) for key, axis in entry.matrix.items())
            texts += (entry.name, entry.cwd or "", entry.skip or "", entry.xfail or "")
            cases += count
            values += count * (len(texts) + len(self._env))
            chars += count * (sum(map(len, texts)) + env_chars)
            if cases > MAX_CASES:
                limit = f"{MAX_CASES:,} cases"
            elif values > MAX_VALUES:
                limit = f"{MAX_VALUES:,} values, with defaults and matrices written out"
            elif chars > MAX_CHARS:
                limit = f"{MAX_CHARS >> 20} MiB of text, with defaults and matrices written out"
            else:
                continue
            fix = "Shrink the matrix, or split the suite." if entry.matrix else "Split the suite."
            raise self._error(
                index, ("matrix",), f"takes the suite past the limit of {limit}. {fix}"
            )

    def _claim_names(self) -> None:
        for index, entry in enumerate(self._entries):
            self._claim(entry.name, index, "name")
            for position, message in exclusion_faults(entry):
                raise self._error(index, ("exclude", position), message)
            if entry.matrix:
                names = tuple(case_name(entry, values) for values in combinations(entry))
                if not names:
                    message = "excludes every combination. Remove an exclusion, or the case."
                    raise self._error(index, ("exclude",), message)
                self._members[entry.name] = names
                for name in names:
                    self._claim(name, index, "matrix")

    def _claim(self, name: str, index: int, key: str) -> None:
        if (first := self._entry_of.get(name)) == index:
            raise self._error(index, (key,), f'makes "{name}" twice. Remove the repeated value.')
        if first is not None:
            line = self._document.line(("cases", first))
            message = f'repeats the name "{name}" of the case on line {line}. Rename one of them.'
            raise self._error(index, (key,), message)
        self._entry_of[name] = index

    def _check_edges(self) -> None:
        edges = 0
        for index, entry in enumerate(self._entries):
            count = len(self._members.get(entry.name, ())) or 1
            for key in _EDGE_KEYS:
                for position, name in enumerate(getattr(entry, key)):
                    if name not in self._entry_of:
                        verb = "needs" if key == "needs" else "runs after"
                        fix = did_you_mean(name, self._entry_of) or "Add it, or remove the edge."
                        message = f'{verb} "{name}", which is not in the suite. {fix}'
                        raise self._error(index, (key, position), message)
                    edges += count * (len(self._members.get(name, ())) or 1)
                    if edges > MAX_EDGES:
                        message = (
                            f"takes the suite past the limit of {MAX_EDGES:,} edges. Two matrices "
                            "are joined pair by pair: put a single case between them."
                        )
                        raise self._error(index, (key, position), message)

    def _check_for_cycle(self) -> None:
        """An entry's cases all have the same edges, so a cycle of entries is one of cases."""
        waits_for = {
            index: [self._entry_of[name] for name in entry.needs + entry.after]
            for index, entry in enumerate(self._entries)
            if entry.needs or entry.after
        }
        try:
            graphlib.TopologicalSorter(waits_for).prepare()
        except graphlib.CycleError as error:
            cycle: list[int] = error.args[1][::-1]
            names = [f'"{self._entries[index].name}"' for index in cycle]
            if len(names) > _CYCLE_SHOWN:
                names[_CYCLE_SHOWN - 2 : -1] = ["..."]
            needs = len(self._entries[cycle[0]].needs)
            position = waits_for[cycle[0]].index(cycle[1])
            place = ("needs", position) if position < needs else ("after", position - needs)
            message = f"waits for itself: {' -> '.join(names)}. Remove one of these edges."
            raise self._error(cycle[0], place, message) from None

    def _targets(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return names and tuple({case: 0 for n in names for case in self._members.get(n, (n,))})

    def _folder(self, index: int) -> Path:
        text = self._entries[index].cwd
        if text not in self._folders:
            folder = _within(self._folders[None], text or "")
            if not self._may_create_folders and not os.path.isdir(folder):  # noqa: PTH112
                own = "cwd" in self._document.root["cases"][index]
                raise self._document.error(
                    ("cases", index, "cwd") if own else ("defaults", "cwd"),
                    f'case "{self._entries[index].name}" has the cwd "{text}", but {folder} is '
                    f"not a folder. {_fix_for_folder(folder)}",
                )
            self._folders[text] = folder
        return self._folders[text]

    def _cases_of(self, index: int) -> Iterator[Case]:
        entry = self._entries[index]
        fields = fields_of(entry)
        given = frozenset(fields)
        if source := self._source_of(index):
            fields |= {"build": (), "run": (Step("run", source),), "verify": ()}
        elif not (entry.build or entry.run or entry.verify):
            raise self._error(index, (), 'does nothing. Give it "build", "run" or "verify".')
        fields.setdefault("skip_exit_codes", self._skip_exit_codes)
        fields |= {"needs": self._targets(entry.needs), "after": self._targets(entry.after)}
        overrides = self._overrides(index)
        env = self._env | entry.env
        for combination in combinations(entry):
            fields["env"] = env | combination if env else combination
            if combination:
                fields["family"] = entry.name
                fields["definition"] = Definition(
                    self._file(index, combination), entry.name, combination
                )
            case = Case(case_name(entry, combination), self._folder(index), **fields)
            if source:
                settings = getattr(entry, source)
                self.listed.append(Entry(source, settings, case, given, overrides, f"{case.name}/"))
            yield case

    def _file(self, index: int, combination: dict[str, str]) -> str:
        if index not in self._file_axis:
            return ""
        path = self._folder(index) / combination[self._file_axis[index]]
        return os.path.relpath(path, self._document.path.parent)

    def _source_of(self, index: int) -> str | None:
        """The tool whose tests the entry stands for, if any."""
        entry = self._entries[index]
        source, *others = [key for key in SOURCE_KEYS if getattr(entry, key)] or [""]
        own = self._document.root["cases"][index]
        if source and (clash := [*others, *(key for key in STAGES if key in own)]):
            message = f'has both "{source}" and "{clash[0]}". Move one of them to another case.'
            raise self._error(index, (str(clash[0]),), message)
        if entry.overrides and not source:
            message = f"has overrides, which are for the tests of {' or '.join(SOURCE_KEYS)}."
            raise self._error(index, ("overrides",), f"{message} Put the keys in the case itself.")
        return source or None

    def _overrides(self, index: int) -> tuple[Override, ...]:
        overrides = self._entries[index].overrides
        for position, keys in enumerate(overrides):
            if not (keys.match or keys.tag):
                message = 'has an override that names no tests. Give it "match" or "tag".'
                raise self._error(index, ("overrides", position), message)
        return tuple(Override(keys.match, keys.tag, fields_of(keys)) for keys in overrides)


def _fix_for_folder(folder: Path) -> str:
    try:
        siblings = [path.name for path in folder.parent.iterdir() if path.is_dir()]
    except OSError:
        siblings = []
    return did_you_mean(folder.name, siblings) or "Paths are relative to the suite file."
