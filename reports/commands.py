"""The commands that a report suggests, ready to paste into a shell."""

import os
import re
import shlex
from collections.abc import Iterable

from npuflow.records.events import RunStarted
from npuflow.records.outcomes import Outcome
from npuflow.records.planned import Repeat
from npuflow.records.record import CaseRecord, Record
from npuflow.reports import results
from npuflow.suites.case import Stage

_DEFAULT_RESULTS = "npuflow-results"
_ONLY_FOR_A_RUN = ("--no-prefect", "--split-files", "--no-build")


def repeat_command(record: Record, case: CaseRecord) -> str:
    """Empty if the record does not know how the run was started."""
    return _with_flags(record.start, selection(case), case)


def selection(case: CaseRecord) -> str:
    """The flag that selects this case alone."""
    name = _name(case)
    return _joined([f"--exact-filter={name}"] if name.startswith("-") else ["--exact-filter", name])


def around_flags(start: RunStarted, case: CaseRecord | None = None) -> tuple[str, str]:
    """What comes before more flags in the command of this run, and what comes after them."""
    command, variables = _command(start, case)
    return variables + _joined(command) if command else "", _joined(start.repeat_end)


def next_steps(record: Record, case: CaseRecord) -> dict[str, str]:
    """The commands that help with this failure, by what they do."""
    steps = {"repeat": repeat_command(record, case)}
    stage, good = results.last_stage(case), case.case.last_good
    if stage and stage.failed and stage.stage is not Stage.BUILD:
        how = ["--wrapper", "gdb --args"] if results.stage_rc(stage) > 128 else []
        if stage.stage is Stage.VERIFY:  # Only a shell lets the user run the case, then its check.
            how = ["--shell"]
        steps["debug"] = _for_case(record, "debug", case, *how)
    # If it passed at this very commit, no commit broke it.
    if good and (case.case.failing_since or record.start.commit) != good:
        steps["bisect"] = _for_case(record, "bisect", case)
    return {purpose: command for purpose, command in steps.items() if command}


def rerun_command(record: Record) -> str:
    """Empty unless it would run more than one case, which `repeat_command` does as well."""
    if not record.failures:
        return ""
    start = record.start
    red = (Outcome.BLOCKED, Outcome.NOT_RUN)
    count = sum(case.status == "FAIL" or case.outcome in red for case in record.cases.values())
    if count < 2 or start.merged_from or start.kind == "repeat":
        return ""
    is_default = record.folder.parent.name == _DEFAULT_RESULTS
    where = [] if is_default else ["--results", str(record.folder)]
    return _with_flags(start, _joined(["--rerun-failed", *where]))


def _name(case: CaseRecord) -> str:
    return case.case.repeat_of or case.case.name


def _command(start: RunStarted, case: CaseRecord | None) -> tuple[tuple[str, ...], str]:
    """Its words, and the variables before them. A merged case may have those of its own shard."""
    own = (case and case.case.repeat) or Repeat(start.repeat_command, start.repeat_env)
    return own.command, "".join(f"{name}={_quoted(value)} " for name, value in own.env.items())


def _with_flags(start: RunStarted, flags: str, case: CaseRecord | None = None) -> str:
    before, after = around_flags(start, case)
    return before and f"{before} {flags} {after}".rstrip()


def _for_case(record: Record, verb: str, case: CaseRecord, *more: str) -> str:
    command, variables = _command(record.start, case)
    words = [word for word in command if word not in _ONLY_FOR_A_RUN]
    if words[1:3] == ["pytest", "--cwd"]:
        del words[2]
        if "--isolate" in words:
            del words[(at := words.index("--isolate")) : at + 2]
        if "--python" not in words:  # It selects pytest's tests in a folder that has a suite file.
            words += ["--python", "python"]
    elif words[1:2] not in (["run"], ["ctest"]):
        return ""
    program, _, suite, *flags = words
    name, end = _name(case), record.start.repeat_end
    if name.startswith("-"):
        return variables + _joined([program, verb, suite, *flags, *more, "--", name, *end[1:]])
    return variables + _joined([program, verb, suite, name, *flags, *more, *end])


def _joined(words: Iterable[str]) -> str:
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    """On one line, and with nothing that would be changed on its way to a terminal or a page."""
    if word.isprintable() and "##[" not in word:
        return shlex.quote(word)
    text = os.fsencode(word).decode("latin-1")
    return "$'" + re.sub(r"[^ -~]|['\\#]", lambda mark: f"\\x{ord(mark[0]):02x}", text) + "'"
