"""Read an asc-devkit checkout, whose cases are `run.sh` scripts, as a suite."""

import glob
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from npuflow.sources.presmoke import special_cases
from npuflow.sources.presmoke.manifest import Rules, read_manifest
from npuflow.sources.presmoke.options import CASES, TreeOptions
from npuflow.suites.case import DEFAULT_RUN_TIMEOUT_S, Case, Step, Variant, case_id
from npuflow.suites.errors import InputError
from npuflow.suites.limits import MAX_CASES
from npuflow.suites.messages import did_you_mean
from npuflow.suites.quantities import split_ids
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

_SHARED_STATE = "PRESMOKE_SHARED_STATE_DIR"
# Settings that a CI job makes, and that the shell in which somebody repeats a case will lack.
_REPEATED_VARIABLES = (
    *("ASCEND_HOME_DIR", "ASCEND_HOME_PATH", "ASCEND_OPP_PATH", "NPU_CARD_DEV_GLOB"),
    *("PRESMOKE_STATE_DIR", "PRESMOKE_SOC_VERSION", "PRESMOKE_LOCK_ROOT"),
    *("PRESMOKE_CUSTOM_OP_AUTO_INSTALL", "PRESMOKE_ASCEND_LOG_ROOT", "PRESMOKE_PLOG_FLUSH_TIMEOUT"),
    "PRESMOKE_ASCEND_SLOG_PRINT_TO_STDOUT",
)


def read_presmoke_tree(
    root: Path, options: TreeOptions, *, runs: bool = True, env_script: Path | None = None
) -> Suite:
    """`root` is absolute, and `options` have an arch and a number of make jobs.

    Cases are in the order of their paths, and then of the modes.
    """
    arch, modes = str(options.arch), split_ids(options.modes) or []
    manifest = read_manifest(root / MANIFEST)
    _check(arch, modes, manifest)
    settled = {"arch": arch, "modes": ",".join(modes), "make_jobs": options.make_jobs}
    modes = list(dict.fromkeys(modes))
    envs = {mode: _env(root, options, mode) for mode in modes}
    cases: list[Case] = []
    suggestions: list[Suggestion] = []
    for name in _case_names(root / CASES):
        rules = manifest.get(name) or Rules.model_construct(case=name)
        suggestions += rules.suggestions(arch, modes)
        for mode in rules.reported_modes(arch, modes):
            cases.append(_case(root, rules, options, mode, envs[mode], runs))
    runnable = {case.id for case in cases if not case.skip}
    return Suite(
        name="presmoke",
        path=root,
        folder=root,
        cases=tuple(_with_edges(case, runnable) for case in cases),
        literal_filters=True,
        shell=("bash", "-c"),  # since sh would drop exported functions, such as our `make`
        repeat_env=_repeat_env(),
        schedule_file=root / SCHEDULES / f"{arch}_{modes[0]}.txt",
        options=settled,
        settings={
            **settled,
            "make_jobs": int(options.make_jobs),
            "timeout": getattr(options, "timeout", None) or int(DEFAULT_RUN_TIMEOUT_S),
            "cpu_run_timeout": options.cpu_run_timeout,
            "werror": int(options.werror),
        },
        env_script=env_script,
        host_variables=HOST_VARIABLES,
        fatal_markers=FATAL_MARKERS,
        skip_marker=SKIP_MARKER,
        suggestions=tuple(suggestions),
    )


def _check(arch: str, modes: Sequence[str], manifest: Mapping[str, Rules]) -> None:
    archs = sorted({*ARCHS, *(a for rules in manifest.values() for a in rules.supported_archs)})
    if arch not in archs:
        raise InputError(f'Unknown arch "{arch}". Use one of {", ".join(archs)}.')
    for mode in modes or ("",):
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


def _env(root: Path, options: TreeOptions, mode: str) -> dict[str, str]:
    env = {
        "PRESMOKE_PROJECT_ROOT": str(root),
        "PRESMOKE_ARCH": str(options.arch),
        "PRESMOKE_MODE": mode,
        "PRESMOKE_MAKE_JOBS": options.make_jobs,
    }
    if not os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL"):
        env["CMAKE_BUILD_PARALLEL_LEVEL"] = options.make_jobs
    if options.werror:
        env["PRESMOKE_WERROR"] = "1"
    if state_dir := os.environ.get(_SHARED_STATE):
        env["PRESMOKE_STATE_DIR"] = str(Path(state_dir).absolute())
    return env


def _repeat_env() -> dict[str, str]:
    env = {name: value for name in _REPEATED_VARIABLES if (value := os.environ.get(name))}
    if state_dir := os.environ.get(_SHARED_STATE):
        env[_SHARED_STATE] = str(Path(state_dir).absolute())
    return env


def _case(
    root: Path, rules: Rules, options: TreeOptions, mode: str, env: Mapping[str, str], runs: bool
) -> Case:
    script = shlex.quote(str(root / CASES / rules.case / "run.sh"))
    clean, build, run, verify = (
        Step(kind, f"bash {script} {kind}") for kind in ("clean", "build", "run", "verify")
    )
    if mode == "npu" and rules.case in special_cases.BUILD_USES_CARD:
        build = replace(build, uses_card=True)
    example = Path("examples", rules.source_case or rules.case)
    limits_s = {"npu": DEFAULT_RUN_TIMEOUT_S, "cpu": float(options.cpu_run_timeout)}
    return Case(
        name=rules.case,
        variant=Variant(str(options.arch), mode),
        cwd=root / example,
        build=(clean, build),
        run=(run,) if runs else (),
        verify=(verify,) if runs else (),
        cleanup=(clean,) if runs and not options.keep_artifacts else (),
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
