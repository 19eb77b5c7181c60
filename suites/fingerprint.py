"""Tell whether two runs are of the same suite, as a resume and a merge must."""

import hashlib
import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import astuple, is_dataclass, replace
from typing import Any

from npuflow.suites.case import Case, Step
from npuflow.suites.entry import Entry
from npuflow.suites.suite import Suite

# Stored journals hold hashes of exactly these fields, so the list must never change.
_ALWAYS = (
    *("name", "cwd", "build", "run", "verify", "cleanup", "variant", "family", "env", "needs"),
    *("after", "group", "uses_card", "build_timeout", "run_timeout", "verify_timeout", "retries"),
    *("xfail", "skip", "memory_bytes", "batch"),
)
_WHEN_SET = ("locks", "tags", "junit", "metrics")
# With these, pytest, its plugins and CTest are told where to write a report or scratch files.
_OUTPUT_FLAGS = {
    *("--junitxml", "--junit-xml", "--junit-prefix", "--html", "--alluredir", "--report-log"),
    *("--json-report-file", "--log-file", "--basetemp", "--cov-report", "--benchmark-json"),
    *("--benchmark-save", "--benchmark-storage", "--output-junit", "--output-log", "-O"),
}


def _plain(value: Any) -> Any:
    if isinstance(value, Step):  # the commonest, and `astuple` is slow
        return value.kind, value.command
    if is_dataclass(value) and not isinstance(value, type):
        return astuple(value)
    return dict(value) if isinstance(value, Mapping) else value.model_dump(mode="json")


_encode = json.JSONEncoder(sort_keys=True, default=_plain).encode


def suite_fingerprint(suite: Suite) -> str:
    """Also covers what judges the cases. `probe` and `env_script` are the machine's business.

    An entry counts by its definition, so take this before its tests are listed.
    """
    return _suite_hash(_without_outputs(suite), has_safe_defaults=True)


def is_fingerprint_of(suite: Suite, stored: str) -> bool:
    """A stored journal may be from a release with other defaults, or that hashed all arguments."""
    return stored == suite_fingerprint(suite) or any(
        stored == _suite_hash(suite, has_safe_defaults=safe) for safe in (True, False)
    )


def _without_outputs(suite: Suite) -> Suite:
    """Each shard tells its tool to write somewhere else, and may be in a checkout of its own."""

    def portable(entry: Entry) -> Entry:
        words, args = iter(entry.settings.args), []
        for word in words:
            if word in _OUTPUT_FLAGS:
                next(words, None)
            elif word.partition("=")[0] not in _OUTPUT_FLAGS:
                args.append(word.replace(f"{suite.folder}/", ""))
        settings = entry.settings.model_dump(mode="json") | {"args": args}
        if python := settings.get("python"):
            settings["python"] = python.removeprefix(f"{suite.folder}/")
        return replace(entry, settings=settings)

    return replace(suite, entries=tuple(map(portable, suite.entries)))


def _suite_hash(suite: Suite, *, has_safe_defaults: bool) -> str:
    parts: list[Any] = [_cases_hash(suite, has_safe_defaults)]
    parts += (suite.prepare, suite.fatal_markers, suite.skip_marker)
    if has_safe_defaults or suite.entries:
        parts += (has_safe_defaults, [(e.source, e.settings, e.overrides) for e in suite.entries])
    return hashlib.sha256(_encode(parts).encode()).hexdigest()


def _cases_hash(suite: Suite, has_safe_defaults: bool) -> str:
    """The same in any order, in any checkout and on any host."""
    cases, folder = suite.cases, suite.folder
    cwds = {
        cwd: str(cwd.relative_to(folder) if cwd.is_relative_to(folder) else cwd)
        for cwd in {case.cwd for case in cases}
    }
    digest = hashlib.sha256()
    for case in sorted(cases, key=lambda case: case.id):
        portable = _portable(case, suite) if suite.host_variables else case
        definition = {name: getattr(portable, name) for name in _ALWAYS}
        definition |= {name: value for name in _WHEN_SET if (value := getattr(case, name))}
        if codes := case.skip_codes if has_safe_defaults else case.skip_exit_codes:
            definition["skip_exit_codes"] = codes
        if case.cards not in (0, 1):
            definition["cards"] = case.cards
        digest.update(_encode(definition | {"cwd": cwds[case.cwd]}).encode())
    return digest.hexdigest()


def _portable(case: Case, suite: Suite) -> Case:
    """The case without the checkout's path, which its commands and variables hold."""
    root = suite.folder

    def relative(steps: Sequence[Step]) -> tuple[Step, ...]:
        return tuple(
            Step(s.kind, shlex.join(w.removeprefix(f"{root}/") for w in shlex.split(s.command)))
            for s in steps
        )

    return replace(
        case,
        build=relative(case.build),
        run=relative(case.run),
        verify=relative(case.verify),
        cleanup=(),
        env={name: value for name, value in case.env.items() if name not in suite.host_variables},
    )
