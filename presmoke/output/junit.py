"""presmoke's junit.xml: every case's final result, with its steps and the ends of its logs."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from npuflow.files.junit_elements import add, failure_text, presmoke_names, serialized
from npuflow.presmoke.output.logs import step_fields
from npuflow.records.logs import log_tail
from npuflow.records.outcomes import Outcome
from npuflow.reports.document import Document
from npuflow.suites.text import one_line

_TAIL_BYTES = 100_000
_SHARE_BYTES = 8 * 2**20
"""For the logs of all cases that failed, and again for the rest: CI servers refuse large files."""


def presmoke_junit(cases: Sequence[Sequence[Document]], run_error: str | None) -> str:
    """Each case is its attempts. `run_error` is why the run is red, other than a failed case."""
    root = Element("testsuites")
    suites: dict[str, Element] = {}
    logs = {True: 0, False: 0}
    for *_, row in cases:
        logs[row["status"] == "FAIL"] += len(row["stage_log_files"])
    for *earlier, row in cases:
        name, names = presmoke_names(row["example"], row["arch"], row["mode"])
        if name not in suites:
            suites[name] = add(root, "testsuite", name=name)
        tail_bytes = min(_TAIL_BYTES, _SHARE_BYTES // max(1, logs[row["status"] == "FAIL"]))
        case = add(suites[name], "testcase", **names, time=f"{row['duration_s']:.3f}")
        _add_result(case, row, earlier)
        add(case, "system-out", _output(row, tail_bytes))
    if run_error:
        suite = add(root, "testsuite", name="presmoke")
        whole = add(suite, "testcase", classname="presmoke", name="run", time="0.000")
        add(whole, "error", run_error, message=one_line(run_error), type="RunIncomplete")
    return serialized(root)


def _add_result(case: Element, row: Document, earlier: list[Document]) -> None:
    if row["outcome"] == Outcome.NOT_RUN:
        add(case, "error", row["reason"], message=row["reason"], type="NotRun")
    elif row["status"] == "SKIP":
        add(case, "skipped", row["reason"], message=row["reason"])
    elif row["status"] == "FAIL":
        _add_failure(case, "failure", row)
    # Surefire's convention, which Jenkins and others read as flaky or as run again.
    for attempt in earlier:
        _add_failure(case, "flakyFailure" if row["status"] == "PASS" else "rerunFailure", attempt)


def _add_failure(case: Element, tag: str, row: Document) -> None:
    text = failure_text(row["reason"], row["rc"], row["failing_step"])
    add(case, tag, text, message=f"{row['reason']} rc={row['rc']}", type="PresmokeFailure")


def _output(row: Document, tail_bytes: int) -> str:
    lines = [f"{key}={row[key]}" for key in ("example", "arch", "mode", "status", "reason", "rc")]
    lines += [f"duration_s={row['duration_s']:.3f}", "", "steps:"]
    lines += [
        f"  {step['kind']}: {step_fields(step)} rc={step['rc']} command={step['command']}"
        for step in row["steps"]
    ]
    lines += ["", "logs:", f"  case_log: {row['log_file'] or '(missing)'}"]
    for log in row["stage_log_files"]:
        lines += [f"  stage_log: {log}", log_tail(Path(log), tail_bytes, tail_bytes)]
    return "\n".join(lines)
