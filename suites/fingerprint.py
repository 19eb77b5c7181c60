"""Tell whether two runs are of the same suite, as a resume and a merge must."""

import hashlib
import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import astuple, is_dataclass, replace
from typing import Any

from npuflow.suites.case import Case, Step
from npuflow.suites.suite import Suite

# Stored journals hold hashes of exactly these fields, so the list must never change.
_ALWAYS = (
    *("name", "cwd", "build", "run", "verify", "cleanup", "variant", "family", "env", "needs"),
    *("after", "group", "uses_card", "build_timeout", "run_timeout", "verify_timeout", "retries"),
    *("xfail", "skip", "memory_bytes", "batch"),
)
_WHEN_SET = ("locks", "tags", "junit", "metrics")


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
    return _suite_hash(suite, has_safe_defaults=True)


def is_fingerprint_of(suite: Suite, stored: str) -> bool:
    """A stored journal may be from a release in which the suite had other defaults."""
    return any(stored == _suite_hash(suite, has_safe_defaults=safe) for safe in (True, False))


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
