"""junit.xml, which is red whenever the run's exit code is."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from xml.etree.ElementTree import Element, tostring

from npuflow.files.junit_elements import add, failure_text, presmoke_names
from npuflow.records.logs import TAIL_BYTES, log_excerpt
from npuflow.records.outcomes import InnerTest
from npuflow.records.record import CaseRecord, Record, StageRecord
from npuflow.reports import results
from npuflow.reports.text import metrics_text
from npuflow.suites.text import printable

LOGS_BYTES = 4 * 2**20
"""For the excerpts of all logs together, since CI servers refuse or crawl on large files."""
_EXCERPT_LINES = 200
_TAGS = {"PASS": "", "FAIL": "failure", "SKIP": "skipped"}


def junit_xml(record: Record) -> Iterator[str]:
    """In pieces, since a tree of a million cases would fill the memory."""
    suites: dict[str, list[CaseRecord]] = defaultdict(list)
    for case in record.cases.values():
        variant = case.case.variant
        name = variant and presmoke_names(case.case.name, variant.arch, variant.mode)[0]
        suites[name or record.start.suite].append(case)
    yield '<?xml version="1.0" encoding="utf-8"?>\n<testsuites>\n'
    for name, cases in suites.items():
        yield from _of_cases(record, name, cases)

    # The cases alone can be green though the run is not, as when it is killed after the last.
    whole = Element("testcase", classname="npuflow", name="run", time="0.000")
    reason = results.red_without_failure(record)
    if reason and not record.failures and all(case.ended for case in record.cases.values()):
        add(whole, "error", reason, message=reason, type="RunIncomplete")
    elif reason := results.nothing_to_run(record):  # Jenkins fails on a file with no test.
        add(whole, "skipped", reason, message=reason)
    if len(whole):
        yield from _of_elements(record, "npuflow", [whole])
    yield "</testsuites>\n"


def _of_cases(record: Record, name: str, cases: Sequence[CaseRecord]) -> Iterator[str]:
    """Their suite, and then one for the inner tests of each case that has any."""
    quiet = list(map(results.is_quiet, cases))
    others = [case for case, is_quiet in zip(cases, quiet, strict=True) if not is_quiet]
    excerpts = sum(stage.failed or not case.ended for case in others for stage in case.stages)
    log_bytes = min(TAIL_BYTES, LOGS_BYTES // max(1, excerpts) * len(cases) // len(record.cases))
    seconds = [
        results.wall_s(case.stages if is_quiet else case.last_attempt)
        for case, is_quiet in zip(cases, quiet, strict=True)
    ]
    start = f'<testcase classname="{escape(printable(record.start.suite))}"'
    texts = (
        f'{start} name="{escape(case.case.name)}" time="{own_s:.3f}"/>\n'
        if is_quiet
        else _text(_testcase(record, case, own_s, log_bytes))
        for case, is_quiet, own_s in zip(cases, quiet, seconds, strict=True)
    )
    tags = Counter(_TAGS[case.status] if case.ended else "error" for case in others)
    yield from _suite(record, name, texts, tags, seconds)
    for case in others:
        if tests := [_inner_test(case, test) for test in case.tests]:
            yield from _of_elements(record, f"{name}.{case.case.id}", tests)


def _of_elements(record: Record, name: str, tests: Sequence[Element]) -> Iterator[str]:
    tags = Counter(child.tag for test in tests for child in test)
    seconds = [float(test.attrib["time"]) for test in tests]
    return _suite(record, name, map(_text, tests), tags, seconds)


def _suite(
    record: Record, name: str, texts: Iterable[str], tags: Counter[str], seconds: Sequence[float]
) -> Iterator[str]:
    attributes = {
        "name": name,
        "timestamp": record.start.started_at.isoformat(timespec="seconds"),
        "hostname": record.start.host,
        "tests": len(seconds),
        "failures": tags["failure"],
        "errors": tags["error"],
        "skipped": tags["skipped"],
        "time": f"{sum(seconds):.3f}",
    }
    pairs = (f'{key}="{escape(printable(str(value)))}"' for key, value in attributes.items())
    yield f"<testsuite {' '.join(pairs)}>\n"
    yield from texts
    yield "</testsuite>\n"


def _text(testcase: Element) -> str:
    return f"{tostring(testcase, encoding='unicode')}\n"


def _testcase(record: Record, case: CaseRecord, seconds: float, log_bytes: int) -> Element:
    names = {"classname": record.start.suite, "name": case.case.id}
    if variant := case.case.variant:
        names = presmoke_names(case.case.name, variant.arch, variant.mode)[1]
    element = add(Element("testsuite"), "testcase", **names, time=f"{seconds:.3f}")
    _describe(element, record, case, log_bytes)
    return element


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


def _inner_test(case: CaseRecord, test: InnerTest) -> Element:
    names = {"classname": case.case.id, "name": test.name}
    element = add(Element("testsuite"), "testcase", **names, time=f"{test.duration_s:.3f}")
    if test.status != "PASS":
        # A failure inside a case that was expected to fail must not turn the file red.
        tag = "failure" if test.status == case.status == "FAIL" else "skipped"
        add(element, tag, test.message, message=test.message.partition("\n")[0])
    return element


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
