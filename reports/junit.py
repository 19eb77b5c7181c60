"""junit.xml, which is red whenever the run's exit code is."""

from xml.etree.ElementTree import Element

from npuflow.files.junit_elements import add, failure_text, presmoke_names, serialized
from npuflow.records.logs import TAIL_BYTES, log_excerpt
from npuflow.records.record import CaseRecord, Record, StageRecord
from npuflow.reports import results
from npuflow.reports.text import metrics_text

LOGS_BYTES = 4 * 2**20
"""For the excerpts of all logs together, since CI servers refuse or crawl on large files."""
_EXCERPT_LINES = 200


def junit_xml(record: Record) -> str:
    failed = sum(stage.failed for case in record.cases.values() for stage in case.stages)
    unfinished = sum(bool(case.stages and not case.ended) for case in record.cases.values())
    log_bytes = min(TAIL_BYTES, LOGS_BYTES // max(1, failed + unfinished))
    root = Element("testsuites")
    suites: dict[str, Element] = {}

    def suite(name: str) -> Element:
        if name not in suites:
            when = record.start.started_at.isoformat(timespec="seconds")
            host = record.start.host
            suites[name] = add(root, "testsuite", name=name, timestamp=when, hostname=host)
        return suites[name]

    for id, case in record.cases.items():
        suite_name, names = record.start.suite, {"classname": record.start.suite, "name": id}
        if variant := case.case.variant:
            suite_name, names = presmoke_names(case.case.name, variant.arch, variant.mode)
        time = f"{results.wall_s(case.last_attempt):.3f}"
        _describe(add(suite(suite_name), "testcase", time=time, **names), record, case, log_bytes)
        if case.tests:
            _add_inner_tests(suite(f"{suite_name}.{id}"), case)

    def whole_run() -> Element:
        return add(suite("npuflow"), "testcase", classname="npuflow", name="run", time="0.000")

    # The cases alone can be green though the run is not, as when it is killed after the last.
    reason = results.red_without_failure(record)
    if reason and root.find(".//failure") is None and root.find(".//error") is None:
        add(whole_run(), "error", reason, message=reason, type="RunIncomplete")
    elif reason := results.nothing_to_run(record):  # Jenkins fails on a file with no test.
        add(whole_run(), "skipped", reason, message=reason)
    return serialized(root)


def _describe(element: Element, record: Record, case: CaseRecord, log_bytes: int) -> None:
    def excerpt(stage: StageRecord) -> str:
        return log_excerpt(results.log_path(record, stage), stage, _EXCERPT_LINES, log_bytes)

    _add_result(element, record, case)
    last = results.last_stage(case)
    # Surefire's convention, which Jenkins and others read as flaky or as run again.
    earlier_tag = {"PASS": "flakyFailure", "FAIL": "rerunFailure"}.get(case.status)
    for stage in case.own_failures:
        if earlier_tag and stage is not last:
            message = results.stage_text(stage)
            earlier = add(element, earlier_tag, message=message, type=stage.ending)
            add(earlier, "stackTrace", message)
            add(earlier, "system-out", excerpt(stage))
    out = _facts(record, case)
    if last and last.logged and (case.status == "FAIL" or last.failed or not case.ended):
        out += f"\n\nfrom {results.log_path(record, last)}:\n{excerpt(last)}"
    add(element, "system-out", out)


def _add_result(element: Element, record: Record, case: CaseRecord) -> None:
    if case.ended is None:
        message = f"not run: {record.stop.reason}" if record.stop else "not run"
        add(element, "error", message, message=message, type="NotRun")
    elif case.status == "SKIP":
        add(element, "skipped", case.reason, message=case.reason)
    elif case.status == "FAIL":
        step, rc = results.failing_step(results.last_stage(case)), results.case_rc(case)
        text = failure_text(case.reason, rc, step.command if step else "")
        if case.case.variant:
            add(element, "failure", text, message=f"{case.reason} rc={rc}", type="PresmokeFailure")
        else:
            add(element, "failure", text, message=results.why(case), type=case.outcome)


def _add_inner_tests(suite: Element, case: CaseRecord) -> None:
    for test in case.tests:
        time = f"{test.duration_s:.3f}"
        element = add(suite, "testcase", time=time, classname=case.case.id, name=test.name)
        if test.status != "PASS":
            # A failure inside a case that was expected to fail must not turn the file red.
            tag = "failure" if test.status == case.status == "FAIL" else "skipped"
            add(element, tag, test.message, message=test.message.partition("\n")[0])


def _facts(record: Record, case: CaseRecord) -> str:
    lines = [f"outcome={case.outcome}", f"reason={case.reason}"]
    if case.metrics:
        lines.append(f"metrics={metrics_text(case.metrics)}")
    lines.append("\nsteps:")
    for stage in case.last_attempt:
        card = "" if stage.card is None else f"card={stage.card} "
        lines += (
            f"  {s.kind}: duration_s={s.duration_s:.3f} {card}rc={s.rc} command={s.command}"
            for s in stage.steps
        )
    logs = (f"  stage_log: {log}" for log in results.log_paths(record, case.stages))
    return "\n".join([*lines, "\nlogs:", *logs])
