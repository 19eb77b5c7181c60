"""Read an asc-devkit checkout, whose cases are `run.sh` scripts, as a suite."""

import glob
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from npuflow.sources.presmoke import special_cases
from npuflow.sources.presmoke.manifest import Rules, read_manifest
from npuflow.sources.presmoke.options import CASES
from npuflow.suites.case import Case, Step, Variant, case_id
from npuflow.suites.errors import InputError
from npuflow.suites.limits import MAX_CASES
from npuflow.suites.messages import did_you_mean
from npuflow.suites.suite import Suggestion, Suite

MANIFEST = Path("scripts/presmoke/reports/case_runner_manifest.json")
SCHEDULES = Path("scripts/presmoke/schedules")
WRAPPERS = Path("scripts/presmoke/wrappers")

ARCHS = ("dav-2201", "dav-3510")
"""Always known. A tree's manifest may name more."""
MODES = ("npu", "cpu", "sim")

FATAL_MARKERS = (
    "EE1003",
    "EE1018",
    "No valid context is bound",
    "ret 107002",
    "Get kernel function failure",
    "test failed",
    r"CompareResult \S+ failed",
)
SKIP_MARKER = r"^[ \t]*SKIP:.*"

HOST_VARIABLES = frozenset(
    (
        "PRESMOKE_PROJECT_ROOT",
        "PRESMOKE_STATE_DIR",
        "PRESMOKE_MAKE_JOBS",
        "CMAKE_BUILD_PARALLEL_LEVEL",
    )
)
"""The part of a case's `env` that tells of the host or the run, and not of the case."""

# Settings that a CI job makes, and that the shell in which somebody repeats a case will lack.
_REPEATED_VARIABLES = (
    *("ASCEND_HOME_DIR", "ASCEND_HOME_PATH", "ASCEND_OPP_PATH", "NPU_CARD_DEV_GLOB"),
    *("PRESMOKE_STATE_DIR", "PRESMOKE_SOC_VERSION", "PRESMOKE_LOCK_ROOT"),
    *("PRESMOKE_CUSTOM_OP_AUTO_INSTALL", "PRESMOKE_ASCEND_LOG_ROOT", "PRESMOKE_PLOG_FLUSH_TIMEOUT"),
    "PRESMOKE_ASCEND_SLOG_PRINT_TO_STDOUT",
)


@dataclass(frozen=True, slots=True)
class PresmokeSettings:
    arch: str
    modes: tuple[str, ...] = ("npu",)
    make_jobs: int = 1
    werror: bool = False
    timeout_s: float = 120
    cpu_run_timeout_s: float = 300
    stages: Literal["all", "build"] = "all"
    keep_artifacts: bool = False
    state_dir: Path | None = None
    env_script: Path | None = None


def read_presmoke_tree(root: Path, settings: PresmokeSettings) -> Suite:
    """`root` is absolute. Cases are in the order of their paths, and then of the modes."""
    manifest = read_manifest(root / MANIFEST)
    _check(settings, manifest)
    modes = tuple(dict.fromkeys(settings.modes))
    envs = {mode: _env(root, settings, mode) for mode in modes}
    cases: list[Case] = []
    suggestions: list[Suggestion] = []
    for name in _case_names(root / CASES):
        rules = manifest.get(name) or Rules.model_construct(case=name)
        suggestions += rules.suggestions(settings.arch, modes)
        for mode in rules.reported_modes(settings.arch, modes):
            cases.append(_case(root, rules, settings, mode, envs[mode]))
    runnable = {case.id for case in cases if not case.skip}
    return Suite(
        name="presmoke",
        path=root,
        folder=root,
        cases=tuple(_with_edges(case, runnable) for case in cases),
        literal_filters=True,
        shell=("bash", "-c"),  # since sh would drop exported functions, such as our `make`
        repeat_env=_repeat_env(settings),
        schedule_file=root / SCHEDULES / f"{settings.arch}_{modes[0]}.txt",
        options={
            "arch": settings.arch,
            "modes": ",".join(settings.modes),
            "make_jobs": str(settings.make_jobs),
        },
        settings={
            "arch": settings.arch,
            "modes": ",".join(settings.modes),
            "make_jobs": settings.make_jobs,
            "timeout": settings.timeout_s,
            "cpu_run_timeout": settings.cpu_run_timeout_s,
            "werror": int(settings.werror),
        },
        env_script=settings.env_script.absolute() if settings.env_script else None,
        host_variables=HOST_VARIABLES,
        fatal_markers=FATAL_MARKERS,
        skip_marker=SKIP_MARKER,
        suggestions=tuple(suggestions),
    )


def _check(settings: PresmokeSettings, manifest: Mapping[str, Rules]) -> None:
    archs = sorted({*ARCHS, *(a for rules in manifest.values() for a in rules.supported_archs)})
    if settings.arch not in archs:
        raise InputError(f'Unknown arch "{settings.arch}". Use one of {", ".join(archs)}.')
    for mode in settings.modes or ("",):
        if mode not in MODES:
            fix = did_you_mean(mode, MODES) or f"Use {', '.join(MODES)}, or several of them."
            raise InputError(f'Unknown mode "{mode}". {fix}')


def _case_names(folder: Path) -> list[str]:
    def refuse(error: OSError) -> None:
        # Passing over a folder would lose its cases and leave the run green.
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}.")

    found: list[Path] = []
    for parent, _, files in os.walk(folder, onerror=refuse):
        if "run.sh" in files and Path(parent) != folder:
            found.append(Path(parent).relative_to(folder))
        if len(found) > MAX_CASES:
            raise InputError(f"{folder}: passes the limit of {MAX_CASES:,} cases. Split it up.")
    if not found:
        raise InputError(f"{folder}: has no cases. Each is a folder below it that holds a run.sh.")
    names = [path.as_posix() for path in sorted(found)]
    for name in names:
        if name.encode(errors="replace").decode() != name:
            raise InputError(f"{folder}: the name {os.fsencode(name)!r} is not UTF-8. Rename it.")
    return names


def _env(root: Path, settings: PresmokeSettings, mode: str) -> dict[str, str]:
    env = {
        "PRESMOKE_PROJECT_ROOT": str(root),
        "PRESMOKE_ARCH": settings.arch,
        "PRESMOKE_MODE": mode,
        "PRESMOKE_MAKE_JOBS": str(settings.make_jobs),
    }
    if not os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL"):
        env["CMAKE_BUILD_PARALLEL_LEVEL"] = str(settings.make_jobs)
    if settings.werror:
        env["PRESMOKE_WERROR"] = "1"
    if settings.state_dir:
        env["PRESMOKE_STATE_DIR"] = str(settings.state_dir.absolute())
    return env


def _repeat_env(settings: PresmokeSettings) -> dict[str, str]:
    env = {name: value for name in _REPEATED_VARIABLES if (value := os.environ.get(name))}
    if settings.state_dir:
        env["PRESMOKE_SHARED_STATE_DIR"] = str(settings.state_dir.absolute())
    return env


def _case(
    root: Path, rules: Rules, settings: PresmokeSettings, mode: str, env: Mapping[str, str]
) -> Case:
    script = shlex.quote(str(root / CASES / rules.case / "run.sh"))
    clean, build, run, verify = (
        Step(kind, f"bash {script} {kind}") for kind in ("clean", "build", "run", "verify")
    )
    if mode == "npu" and rules.case in special_cases.BUILD_USES_CARD:
        build = replace(build, uses_card=True)
    example = Path("examples", rules.source_case or rules.case)
    runs = settings.stages == "all"
    limits_s = {"npu": float(settings.timeout_s), "cpu": float(settings.cpu_run_timeout_s)}
    return Case(
        name=rules.case,
        variant=Variant(settings.arch, mode),
        cwd=root / example,
        build=(clean, build),
        run=(run,) if runs else (),
        verify=(verify,) if runs else (),
        cleanup=(clean,) if runs and not settings.keep_artifacts else (),
        env=env,
        group=special_cases.GROUPS.get(rules.case) if runs and mode == "npu" else None,
        cards=int(mode == "npu"),
        keeps_timeout=mode != "npu",  # --cpu-run-timeout is for those
        run_timeout=limits_s.get(mode),
        skip=rules.reason_to_skip(mode),
        paths=(glob.escape(str(CASES / rules.case)), glob.escape(str(example))),
        writes_in_cwd=True,
    )


def _with_edges(case: Case, runnable: set[str]) -> Case:
    """An edge counts only where both its ends run, on the same arch and in the same mode."""

    def ends(table: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
        ids = (case_id(name, case.variant) for name in table.get(case.name, ()))
        return tuple(filter(runnable.__contains__, ids))

    if case.skip:
        return case
    needs, after = ends(special_cases.NEEDS), ends(special_cases.AFTER)
    if not case.run:
        # Building alone installs nothing. The edges still set the order, but hold no build back.
        needs, after = (), needs + after
    return replace(case, needs=needs, after=after)
