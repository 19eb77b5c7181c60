"""Judge a stage by what it wrote beside its exit code: JUnit files, metrics and its error."""

import glob
import json
import math
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Template
from typing import TypeVar

from npuflow.records.layout import OUTPUT_VARIABLES, of_step
from npuflow.records.outcomes import FAILED_ENDINGS, Doubt, Ending, InnerTest, Outcome
from npuflow.runner.execution.baseline import REGRESSED, Metrics
from npuflow.runner.execution.known_failures import KnownFailures, ways_of_failing
from npuflow.sources import junit
from npuflow.sources.executor import StageRequest, StageResult
from npuflow.suites.case import Case, MetricRule
from npuflow.suites.messages import quoted_list

_JUNIT, _METRICS = OUTPUT_VARIABLES
_MAX_METRICS = 1000
_MAX_METRICS_BYTES = 2**20
_MAX_FILES = 10_000

_T = TypeVar("_T")
_Stamp = tuple[int, int, int, int]


@dataclass(slots=True)
class _Written:
    old_files: dict[str, _Stamp] = field(default_factory=dict)
    """What the `junit` patterns matched before the attempt began."""
    built_files: dict[str, _Stamp] = field(default_factory=dict)
    """Under `--repeat`, the matches that the shared build wrote."""
    tests: list[InnerTest] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)


class CaseOutputs:
    def __init__(self, baseline: Metrics, known: KnownFailures | None = None) -> None:
        self._baseline = baseline
        self.known = known or KnownFailures({}, "")
        self._attempts: dict[str, _Written] = {}
        self._builds: dict[str, _Written] = {}
        """Under `--repeat`, what each case's build reported. Every repeat starts from that."""

    def stage_starts(self, request: StageRequest) -> None:
        case = request.case
        if (case.junit or case.repeat_of) and request.stage is case.stages[0]:
            build = self._builds.get(case.original_id) or _Written()
            self._attempts[case.id] = _Written(
                _matches(request, but=build.built_files),
                tests=list(build.tests),
                metrics=dict(build.metrics),
            )

    def judged(self, request: StageRequest, result: StageResult) -> StageResult:
        """`result` with the stage's tests and metrics, and with the verdict that they imply."""
        result, case = self._by_outputs(request, result), request.case
        if result.ending in FAILED_ENDINGS and self.known.entries_of(case.id):
            ways = ways_of_failing(request.stage, result, request.log, case.definition)
            if excuse := self.known.excuse(case.id, ways):
                return replace(result, outcome=Outcome.XFAILED, reason=excuse)
        return result

    def _by_outputs(self, request: StageRequest, result: StageResult) -> StageResult:
        case = request.case
        attempt = self._attempts.pop(case.id, None) or _Written()
        if result.ending is Ending.INTERRUPTED:
            return result
        passed = result.ending is Ending.PASSED
        is_last = not passed or (request.stage is case.stages[-1] and not case.is_build_of_repeats)
        tests, metrics, faults = list(result.tests), dict(result.metrics), list[str]()
        for step in range(len(result.steps)):
            tests += _read_tests(of_step(request.env[_JUNIT], step), faults)
            metrics |= _read_metrics(of_step(request.env[_METRICS], step), faults)
        if is_last and case.junit:
            tests += _declared_tests(request, attempt, faults)
        attempt.tests += tests
        attempt.metrics |= metrics
        if tests or metrics:
            finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
            result = replace(result, tests=tuple(tests), metrics=finite)

        if result.ending in FAILED_ENDINGS:
            return result
        if failed := [test.name for test in tests if test.status == "FAIL"]:
            detail = f"{len(failed):,} of its {len(tests):,} tests failed: {quoted_list(failed)}"
            return _failure(result, "inner test failed", detail)
        if not passed:
            return result
        if faults:
            return _failure(result, "bad output file", faults[0])
        if case.is_build_of_repeats:
            attempt.built_files = _matches(request, but=attempt.old_files)
            self._builds[case.id] = attempt
            return result
        if not is_last:
            self._attempts[case.id] = attempt
            return result
        if attempt.tests and all(test.status == "SKIP" for test in attempt.tests):
            reason = f"every test inside it was skipped ({len(attempt.tests):,})"
            return replace(result, ending=Ending.SKIPPED, reason=reason, detail=reason)
        return self._by_rules(case, attempt.metrics, result) if case.metrics else result

    def _by_rules(self, case: Case, metrics: dict[str, float], result: StageResult) -> StageResult:
        for name in case.metrics:
            if not math.isfinite(metrics.get(name, math.nan)):
                what = "is not a finite number" if name in metrics else f"is not in ${_METRICS}"
                return _failure(result, "bad metric", f'its metric "{name}" {what}')
        pinned = self._baseline.get(case.original_id, {})
        worse = [
            _regression(name, rule, metrics[name], pinned[name])
            for name, rule in case.metrics.items()
            if name in pinned
        ]
        if not any(worse):
            return result
        failure = _failure(result, REGRESSED, "; ".join(filter(None, worse)))
        return replace(failure, doubt=Doubt.NOISY_METRIC)


def _failure(result: StageResult, reason: str, detail: str) -> StageResult:
    return replace(result, ending=Ending.FAILED, reason=reason, detail=detail, outcome=None)


def _regression(name: str, rule: MetricRule, value: float, pinned: float) -> str:
    loss = value - pinned if rule.better == "lower" else pinned - value
    allowed = abs(pinned) * rule.tolerance
    if loss <= allowed or math.isclose(loss, allowed):
        return ""
    by = f"{loss / abs(pinned):.1%} worse" if pinned else "worse"
    return (
        f"{name} is {value:g}, {by} than its baseline of {pinned:g}, "
        f"and the tolerance is {rule.tolerance * 100:g}%"
    )


def _patterns(request: StageRequest) -> list[str]:
    variables = {name: glob.escape(value) for name, value in request.env.items()}
    return [Template(pattern).safe_substitute(variables) for pattern in request.case.junit]


def _files(pattern: str, request: StageRequest) -> Iterator[tuple[str, _Stamp]]:
    for folder in (request.case.cwd, request.work_dir):
        for name in glob.iglob(pattern, root_dir=folder, recursive=True):  # noqa: PTH207
            with suppress(OSError):
                found = (folder / name).stat()
                if not stat.S_ISDIR(found.st_mode):
                    stamp = (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
                    yield str(folder / name), stamp


def _matches(request: StageRequest, but: dict[str, _Stamp]) -> dict[str, _Stamp]:
    """What the `junit` patterns match, without the files that are still as `but` has them."""
    patterns = _patterns(request) if request.case.junit else []
    files = (file for pattern in patterns for file in _files(pattern, request))
    return {path: stamp for path, stamp in files if but.get(path) != stamp}


def _declared_tests(request: StageRequest, attempt: _Written, faults: list[str]) -> list[InnerTest]:
    """A file counts if it has changed, which needs no clock: a file server's may be wrong."""
    written: dict[str, None] = {}
    for pattern in _patterns(request):
        found = dict(_files(pattern, request))
        new = sorted(path for path, stamp in found.items() if attempt.old_files.get(path) != stamp)
        if not new:
            old = f", and {next(iter(found))} is from an earlier run" if found else ""
            faults.append(f'it wrote no JUnit file that matches "{pattern}"{old}')
        written |= dict.fromkeys(new)
    if len(written) > _MAX_FILES:
        faults.append(f"it wrote over {_MAX_FILES:,} JUnit files")
        return []
    tests: list[InnerTest] = []
    for path in written:
        tests += _read_tests(path, faults)
        if len(tests) > junit.MAX_TESTS:
            faults.append(f"its JUnit files have over {junit.MAX_TESTS:,} tests")
            return []
    return tests


def _read_tests(path: str, faults: list[str]) -> list[InnerTest]:
    return _read(path, "JUnit", junit.MAX_BYTES, junit.read_junit, faults) or []


def _read_metrics(path: str, faults: list[str]) -> dict[str, float]:
    return _read(path, "metrics", _MAX_METRICS_BYTES, _numbers, faults) or {}


def _numbers(data: bytes) -> dict[str, float]:
    """Any other value becomes NaN, which only a rule objects to."""
    try:
        found = json.loads(data, parse_int=float)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON: {error}") from None
    if not isinstance(found, dict) or len(found) > _MAX_METRICS:
        raise ValueError(f'is not an object of up to {_MAX_METRICS:,} numbers, as {{"time": 2}} is')
    return {
        name.encode(errors="replace").decode(): value if isinstance(value, float) else math.nan
        for name, value in found.items()
    }


def _read(
    path: str, kind: str, max_bytes: int, parse: Callable[[bytes], _T], faults: list[str]
) -> _T | None:
    """None if it is missing or bad. A bad file is only noted, lest it hide another's failure."""
    try:
        found = os.stat(path)  # noqa: PTH116 - twice for every stage, and a Path costs more
        if not stat.S_ISREG(found.st_mode):
            raise ValueError("is not a plain file")
        if found.st_size > max_bytes:
            raise ValueError(f"is larger than {max_bytes >> 20} MiB")
        return parse(Path(path).read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        cause = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
        faults.append(f"its {kind} file {path} {cause}")
        return None
