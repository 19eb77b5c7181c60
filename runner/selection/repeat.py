"""`--repeat`: turn each selected case into one build and many runs, which are ordinary cases."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace

from npuflow.records.layout import file_name
from npuflow.runner.options import RunOptions
from npuflow.runner.selection.case_options import build_only
from npuflow.runner.setup import RunSetup
from npuflow.suites.case import Case, Step, case_id
from npuflow.suites.errors import InputError
from npuflow.suites.limits import MAX_CASES

_UNTIL_FAIL_TIMES = 1000
_UNTIL_FAIL_RUNS = 20_000  # a large selection gets fewer repeats, so that it starts at once


def for_repeats(options: RunOptions) -> RunOptions:
    if not (options.repeat or options.until_fail):
        return options
    for name in ("resume", "shard", "budget"):
        if getattr(options, name):
            raise InputError(f"--{name} does not work with repeats. Leave one of them out.")
    return options.model_copy(update={"max_failures": 1}) if options.until_fail else options


def with_repeats(setup: RunSetup, options: RunOptions) -> RunSetup:
    if not (options.repeat or options.until_fail) or not setup.cases:
        return setup
    chosen = [case for case in setup.cases if case.id in setup.asked and _repeats(case)]
    if not chosen and not any(case.placeholder for case in setup.cases):
        raise InputError("No selected case has a run to repeat. Select one that has.")
    times = options.repeat or max(2, min(_UNTIL_FAIL_TIMES, _UNTIL_FAIL_RUNS // (len(chosen) or 1)))
    if len(chosen) * times > MAX_CASES:
        raise InputError(
            f"--repeat {times} of {len(chosen):,} cases passes the limit of {MAX_CASES:,} runs. "
            "Select fewer cases, or repeat them less often."
        )

    def admit(cases: Sequence[Case]) -> Sequence[Case]:
        kept = setup.admit(cases)
        return repeated(kept, {case.id for case in kept if _repeats(case)}, times)

    return replace(setup, cases=repeated(setup.cases, {c.id for c in chosen}, times), admit=admit)


def _repeats(case: Case) -> bool:
    return bool(case.run or case.verify) and not case.skip and not case.placeholder


def repeated(cases: Sequence[Case], ids: Collection[str], times: int) -> list[Case]:
    """What needs a repeated case needs its first repeat. `after` pairs repeats by their number."""
    by_id = {case.id: case for case in cases}
    followers: dict[str, list[str]] = {}
    for case in cases:
        for name in case.after if case.id in ids else ():
            followers.setdefault(name, []).append(case.id)

    def repeat_id(name: str, number: int) -> str:
        return case_id(f"{by_id[name].name} #{number}", by_id[name].variant)

    def edges(names: Sequence[str], numbers: Sequence[int]) -> tuple[str, ...]:
        return tuple(
            target
            for name in names
            for target in ([repeat_id(name, n) for n in numbers] if name in ids else [name])
        )

    def repeat(case: Case, number: int) -> Case:
        needs = (case.id,) if case.build else edges(case.needs, [1])
        after = edges(case.after, [number])
        if case.writes_in_cwd and number > 1:
            # A fixture is set up again only after its tests and its clean-up have ended.
            after += edges([case.id, *followers.get(case.id, ())], [number - 1])
        elif number > 1 and _may_share_junit(case):
            after += edges([case.id], [number - 1])
        return replace(_one_repeat(case, number), needs=needs, after=after)

    every = range(1, times + 1)
    once = [
        replace(_build_of(case), needs=edges(case.needs, [1]))
        if case.id in ids
        else replace(case, needs=edges(case.needs, [1]), after=edges(case.after, every))
        for case in cases
        if case.build or case.id not in ids
    ]
    chosen = [case for case in cases if case.id in ids]
    return once + [repeat(case, number) for number in every for case in chosen]


def _may_share_junit(case: Case) -> bool:
    """A lock cannot guard such a file, which is read only after the verify stage."""
    own_folder = ("$NPUFLOW_WORK_DIR/", "${NPUFLOW_WORK_DIR}/")
    return not all(pattern.startswith(own_folder) for pattern in case.junit)


def _built_folder(case: Case) -> str:
    return f'"$NPUFLOW_WORK_ROOT"/{shlex.quote(file_name(case.id))}~built'


def _build_of(case: Case) -> Case:
    keep = Step("copy", f'cp -a --reflink=auto "$NPUFLOW_WORK_DIR/." {_built_folder(case)}')
    build = case.build if case.entry else (*case.build, keep)
    return replace(build_only(case), build=build, junit=case.junit, is_build_of_repeats=True)


def _one_repeat(case: Case, number: int) -> Case:
    """Each repeat starts from a copy of the built work folder, which it removes if it passes.

    The first keeps the case's own folder, where other cases may look for its results.
    """
    run, verify = case.run, case.verify
    if case.build and not case.entry:
        first = [Step("copy", f'cp -a --reflink=auto {_built_folder(case)}/. "$NPUFLOW_WORK_DIR"')]
        remove = Step("remove", 'rm -rf "$NPUFLOW_WORK_DIR" || true')
        last = [remove] if number > 1 and not case.junit else []
        run = run and (*first, *run, *(() if verify else last))
        verify = verify and (*(() if run else first), *verify, *last)
    return replace(
        case,
        name=f"{case.name} #{number}",
        repeat_of=case.name,
        work_name=case.id if number == 1 else None,
        family=case.family or case.name,
        sequence=case.sequence and f"{case.sequence} #{number}",
        build=(),
        run=run,
        verify=verify,
        cleanup=(),
        retries=0,
    )
