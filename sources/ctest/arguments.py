"""What CTest's own arguments mean to a run. One that would be silently lost is refused."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from npuflow.suites.errors import InputError
from npuflow.suites.frozen import frozen

_BY_NUMBER = ("-I", "--tests-information")
_SELECTING = (
    *("-R", "--tests-regex", "-E", "--exclude-regex", "-L", "--label-regex"),
    *("-LE", "--label-exclude", "-FA", "--fixture-exclude-any", "-FS", "--fixture-exclude-setup"),
    *("-FC", "--fixture-exclude-cleanup", "--tests-from-file", "--exclude-from-file"),
    *_BY_NUMBER,
)
_WITH_FILE = ("--tests-from-file", "--exclude-from-file", "--resource-spec-file", *_BY_NUMBER)
_WITH_VALUE = (*_SELECTING, "-C", "--build-config", "--timeout", "--resource-spec-file")
# These shape only CTest's own output, or the order that the plan replaces.
_IDLE = (
    *("-V", "--verbose", "-VV", "--extra-verbose", "-Q", "--quiet", "--progress", "--debug"),
    *("--output-on-failure", "--no-label-summary", "--no-subproject-summary", "--no-tests"),
    *("--no-compress-output", "--force-new-ctest-process", "--schedule-random"),
)
_IDLE_WITH_VALUE = (
    *("--test-output-size-passed", "--test-output-size-failed", "--test-output-truncation"),
    *("--max-width", "--test-load"),
)
_SHORT = {"--build-config": "-C", "--parallel": "-j"}
_INSTEAD = {
    "--rerun-failed": "Put --rerun-failed before the `--`.",
    "--repeat": "Use npuflow's --repeat or --retries.",
    "--repeat-until-fail": "Use npuflow's --repeat with --until-fail.",
    "--stop-on-failure": "Use npuflow's --max-failures 1.",
    "--output-junit": "Every run writes junit.xml into its results folder.",
    "--test-dir": "Name that folder as the build folder.",
    "--preset": "Give the preset's build folder, configuration and filters themselves.",
    "-N": "Use `npuflow list`.",
    "--show-only": "Use `npuflow list`.",
    "-F": "Use npuflow's --resume.",
}


@frozen()
class Arguments:
    words: tuple[str, ...]
    """The same arguments, with absolute paths and without those that only shape CTest's output."""
    selection: tuple[str, ...]
    by_number: bool
    config: str
    timeout_s: float | None
    spec_file: Path | None
    is_parallel: bool


def parse_arguments(args: Sequence[str], folders: Sequence[Path]) -> Arguments:
    """A file that they name is looked for in each of `folders`."""
    words: list[str] = []
    selection: list[str] = []
    values: dict[str, str] = {}
    for flag, value in _pairs(args):
        if flag in ("-j", "--parallel") and value == "1":
            continue
        if flag in _WITH_FILE:
            value = _file(flag, value, folders)
        words += [flag, value] if flag in _WITH_VALUE else [flag]
        selection += [flag, value] if flag in (*_SELECTING, "-U", "--union") else ()
        values[_SHORT.get(flag, flag)] = value
    spec_file = values.get("--resource-spec-file")
    return Arguments(
        words=tuple(words),
        selection=tuple(selection),
        by_number=any(flag in values for flag in _BY_NUMBER),
        config=values.get("-C", ""),
        timeout_s=_seconds(values["--timeout"]) if "--timeout" in values else None,
        spec_file=Path(spec_file) if spec_file else None,
        is_parallel="-j" in values,
    )


def _pairs(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    rest = list(reversed(args))
    while rest:
        word = rest.pop()
        flag, joined, value = word.partition("=")
        if word[:2] in ("-j", "-C") and word[2:] and not joined:
            yield word[:2], word[2:]
        elif flag in ("-j", "--parallel"):
            yield flag, rest.pop() if not joined and rest and rest[-1].isdecimal() else value
        elif flag in ("-U", "--union"):
            yield flag, "1"  # CTest takes the next word as this flag's value
        elif flag in (*_WITH_VALUE, *_IDLE_WITH_VALUE):
            if not (joined or rest):
                raise InputError(f"CTest's {flag} needs a value after it.")
            value = value if joined else rest.pop()
            if flag in _WITH_VALUE:
                yield flag, value
        elif flag not in _IDLE:
            fix = _INSTEAD.get(flag, "Leave it out. npuflow's own options go before the `--`.")
            raise InputError(f'The CTest argument "{word}" is not supported. {fix}')


def _file(flag: str, name: str, folders: Sequence[Path]) -> str:
    if path := next((folder / name for folder in folders if (folder / name).is_file()), None):
        return str(path)
    if flag in _BY_NUMBER:
        return name
    raise InputError(f"{flag} {name}: there is no such file in {' or '.join(map(str, folders))}.")


def _seconds(text: str) -> float:
    try:
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise InputError(f"CTest's --timeout {text}: give a number of seconds.")
