"""junit.xml, which is red whenever the run's exit code is."""

from xml.etree.ElementTree import Element

from npuflow.records.events import Outcome
from npuflow.records.record import CaseRecord, Record, StageRecord
from npuflow.reports import results
from npuflow.reports.junit_elements import add, serialized
from npuflow.reports.logs import TAIL_BYTES, log_tail
from npuflow.reports.text import printable

LOGS_BYTES = 4 * 2**20
"""For the tails of all logs together, since CI servers refuse or crawl on large files."""
_TAIL_LINES = 200


def junit_xml(record: Record) -> str:
    failed = sum(stage.failed for case in record.cases.values() for stage in case.stages)
    unfinished = sum(bool(case.stages and not case.ended) for case in record.cases.values())
    tail_bytes = min(TAIL_BYTES, LOGS_BYTES // max(1, failed + unfinished))
    root = Element("testsuites")
    suites: dict[str, Element] = {}

    def suite(name: str) -> Element:
        if name not in suites:
            suites[name] = add(root, "testsuite", name=name)
        return suites[name]

    for case in record.cases.values():
        _add_case(suite(_suite_name(record, case)), record, case, tail_bytes)
    # The cases alone can be green though the run is not, as when it is killed after the last.
    reason = results.red_without_failure(record)
    if reason and root.find(".//failure") is None and root.find(".//error") is None:
        whole = add(suite("npuflow"), "testcase", classname="npuflow", name="run", time="0.000")
        add(whole, "error", reason, message=reason, type="RunIncomplete")
    for element in suites.values():
        element.set("timestamp", record.start.started_at.isoformat(timespec="seconds"))
        element.set("hostname", printable(record.start.host))
    return serialized(root)


def _suite_name(record: Record, case: CaseRecord) -> str:
    variant = results.variant_of(record, case)
    presmoke = f"presmoke.{variant.arch}.{variant.mode}"
    return presmoke if case.case.variant else record.start.suite


def _names(record: Record, case: CaseRecord) -> dict[str, str]:
    if not case.case.variant:
        return {"classname": record.start.suite, "name": case.case.id}
    parent, _, leaf = case.case.name.rpartition("/")
    mode = results.variant_of(record, case).mode
    return {"classname": parent.replace("/", ".") or "presmoke", "name": f"{leaf} [{mode}]"}


def _add_case(suite: Element, record: Record, case: CaseRecord, tail_bytes: int) -> None:
    def tail(stage: StageRecord) -> str:
        return log_tail(results.log_path(record, stage), _TAIL_LINES, tail_bytes)

    time = f"{results.wall_s(case.last_attempt):.3f}"
    element = add(suite, "testcase", time=time, **_names(record, case))
    _add_result(element, record, case)
    last = results.telling_stage(case)
    # Surefire's convention, which Jenkins and others read as flaky or as run again.
    earlier_tag = {"PASS": "flakyFailure", "FAIL": "rerunFailure"}.get(case.status)
    for stage in case.own_failures:
        if earlier_tag and stage is not last:
            message = results.stage_text(stage)
            earlier = add(element, earlier_tag, message=message, type=stage.ending)
            add(earlier, "stackTrace", message)
            add(earlier, "system-out", tail(stage))
    out = _fields(record, case)
    if last and (last.failed or not case.ended):
        out += f"\n\nend of {results.log_path(record, last)}:\n{tail(last)}"
    add(element, "system-out", out)


def _add_result(element: Element, record: Record, case: CaseRecord) -> None:
    if case.outcome is Outcome.NOT_RUN:
        message = f"not run: {record.stop.reason}" if record.stop else "not run"
        add(element, "error", message, message=message, type="NotRun")
    elif case.status == "SKIP":
        add(element, "skipped", case.reason, message=case.reason)
    elif case.status == "FAIL":
        rc, step = results.case_rc(case), results.failing_step(results.telling_stage(case))
        text = f"reason={case.reason}\nrc={rc}\nfailing_step={step.command if step else ''}\n"
        if case.case.variant:
            add(element, "failure", text, message=f"{case.reason} rc={rc}", type="PresmokeFailure")
        else:
            add(element, "failure", text, message=results.why(case), type=case.outcome)


def _fields(record: Record, case: CaseRecord) -> str:
    variant = results.variant_of(record, case)
    stages = case.last_attempt
    return "\n".join(
        [
            f"example={case.case.name}\narch={variant.arch}\nmode={variant.mode}",
            f"status={case.status}\noutcome={case.outcome}\nreason={case.reason}",
            f"rc={results.case_rc(case)}\nduration_s={results.wall_s(stages):.3f}",
            "\nsteps:",
            *(
                f"  {step.kind}: duration_s={step.duration_s:.3f} "
                f"npu_slot={int(stage.card is not None)} "
                + ("" if stage.card is None else f"card={stage.card} ")
                + f"rc={step.rc} command={step.command}"
                for stage in stages
                for step in stage.steps
            ),
            "\nlogs:",
            *(f"  stage_log: {results.log_path(record, stage)}" for stage in case.stages),
        ]
    )
