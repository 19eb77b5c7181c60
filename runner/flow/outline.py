"""What a flow must know of a run's start and its end. The runner has it, and the flow is spared
reading all of a large suite."""

from npuflow.records.events import Stop
from npuflow.records.journal import JOURNAL_NAME
from npuflow.records.outcomes import Outcome
from npuflow.records.record import Record
from npuflow.reports.scope import scope_lines
from npuflow.runner.flow.messages import CANCELLED_EXIT_CODE, End, Follow
from npuflow.suites.text import listed, one_line

CANCELLED = Stop("cancelled in Prefect", CANCELLED_EXIT_CODE)

_MOST_FAILED = 100


def follow_message(record: Record) -> Follow:
    start = record.start
    zero_s, since_s = start.started_at.timestamp(), 0.0
    if record.resumes:
        since_s = record.resumes[-1].at_s
        zero_s = record.resumes[-1].resumed_at.timestamp() - since_s
    ended = [case for case in record.cases.values() if case.ended]
    journal = record.folder / JOURNAL_NAME
    return Follow(
        results=record.folder,
        offset=journal.stat().st_size if journal.exists() else 0,
        run_id=start.run_id,
        suite=one_line(start.suite, 100),
        host=start.host,
        commit=start.commit,
        zero_s=zero_s,
        cases=len(record.cases),
        ended=len(ended),
        failed=sum(case.status == "FAIL" for case in ended),
        notices=[notice.message for notice in record.notices if notice.at_s >= since_s],
    )


def end_message(exit_code: int, message: str, record: Record | None) -> End:
    if not record:
        return End(exit_code, message)
    cases, counts = record.cases.values(), record.summary
    failed = [case.case.id for case in record.failures]
    blocked = [c.case.id for c in cases if c.ended and c.ended.outcome is Outcome.BLOCKED]
    sentences = [f"{counts['PASS']} passed, {counts['FAIL']} failed, {counts['SKIP']} skipped"]
    sentences[:0] = [line.rstrip(".") for line in scope_lines(record)]
    if record.stop:
        sentences.insert(0, f"Ended early: {one_line(record.stop.reason)}")
    for title, names in (("Failed", failed), ("Blocked", blocked)):
        if names:
            sentences.append(f"{title}: {listed(names, 10)}")
    return End(
        exit_code,
        message or ". ".join(sentences),
        summary={str(status): count for status, count in counts.items()},
        failed=failed[:_MOST_FAILED],
        was_cancelled=record.stop == CANCELLED,
        prepare_failed=bool(record.stop) and exit_code == 1 and not any(c.stages for c in cases),
        is_clean=exit_code == 0 and not any(case.own_failures for case in cases),
    )
