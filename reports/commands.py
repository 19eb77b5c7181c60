"""The commands that a report suggests, ready to paste into a shell."""

import os
import re
import shlex
from collections.abc import Iterable

from npuflow.records.events import Outcome
from npuflow.records.record import CaseRecord, Record
from npuflow.reports import results
from npuflow.suites.case import Stage

_DEFAULT_RESULTS = "npuflow-results"


def repeat_command(record: Record, case: CaseRecord) -> str:
    """Empty if the record does not know how the run was started."""
    return _with_flags(record, selection(case))


def selection(case: CaseRecord) -> str:
    """The flag that selects this case alone."""
    name = _name(case)
    return _joined([f"--exact-filter={name}"] if name.startswith("-") else ["--exact-filter", name])


def around_flags(record: Record) -> tuple[str, str]:
    """What comes before more flags in the command of this run, and what comes after them."""
    start = record.start
    variables = (f"{name}={_quoted(value)} " for name, value in start.repeat_env.items())
    before = "".join(variables) + _joined(start.repeat_command) if start.repeat_command else ""
    return before, _joined(start.repeat_end)


def next_steps(record: Record, case: CaseRecord) -> dict[str, str]:
    """The commands that help with this failure, by what they do."""
    steps = {"repeat": repeat_command(record, case)}
    stage, good = results.last_stage(case), case.case.last_good
    if stage and stage.failed and stage.stage is not Stage.BUILD:
        crashed = stage.stage is Stage.RUN and results.stage_rc(stage) > 128
        steps["debug"] = _for_case(record, "debug", case, *["--wrapper", "gdb --args"] * crashed)
    # If it passed at this very commit, no commit broke it.
    if good and (results.failing_since(record.start, case.case) or record.start.commit) != good:
        steps["bisect"] = _for_case(record, "bisect", case)
    return {purpose: command for purpose, command in steps.items() if command}


def rerun_command(record: Record) -> str:
    """Empty unless it would run more than one case, which `repeat_command` does as well."""
    start = record.start
    red = (Outcome.BLOCKED, Outcome.NOT_RUN)
    count = sum(case.status == "FAIL" or case.outcome in red for case in record.cases.values())
    if count < 2 or not record.failures or start.merged_from or start.kind == "repeat":
        return ""
    is_default = record.folder.parent.name == _DEFAULT_RESULTS
    where = [] if is_default else ["--results", str(record.folder)]
    return _with_flags(record, _joined(["--rerun-failed", *where]))


def _name(case: CaseRecord) -> str:
    return case.case.repeat_of or case.case.name


def _with_flags(record: Record, flags: str) -> str:
    before, after = around_flags(record)
    return before and f"{before} {flags} {after}".rstrip()


def _for_case(record: Record, verb: str, case: CaseRecord, *more: str) -> str:
    """Only `npuflow run` names a suite that these commands can take."""
    command = record.start.repeat_command
    if command[1:2] != ("run",):
        return ""
    program, _, suite, *flags = (word for word in command if word != "--no-prefect")
    name = _name(case)
    words = [*flags, *more, "--", name] if name.startswith("-") else [name, *flags, *more]
    return _joined([program, verb, suite, *words])


def _joined(words: Iterable[str]) -> str:
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    """On one line, and with nothing that would be changed on its way to a terminal or a page."""
    if word.isprintable() and "##[" not in word:
        return shlex.quote(word)
    text = os.fsencode(word).decode("latin-1")
    return "$'" + re.sub(r"[^ -~]|['\\#]", lambda mark: f"\\x{ord(mark[0]):02x}", text) + "'"
