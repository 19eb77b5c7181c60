"""report.json: our own document, to which presmoke's fields are added last."""

import json
from collections.abc import Iterator
from typing import Any

from npuflow.records.record import Record
from npuflow.records.report_version import REPORT_VERSION
from npuflow.reports import presmoke_fields, results
from npuflow.reports.case_result import case_result
from npuflow.reports.explanation import Explanation
from npuflow.reports.health_document import health_document
from npuflow.reports.repeats import Rate
from npuflow.reports.text import rounded
from npuflow.suites.case import Stage

Document = dict[str, Any]


def report_json(record: Record, explanation: Explanation) -> Iterator[str]:
    """In pieces, with a line for each field of the top and for each result."""
    yield "{\n"
    top = json.dumps(_run(record, explanation) | presmoke_fields.run_fields(explanation))
    for key, value in json.loads(top, parse_float=lambda text: rounded(float(text))).items():
        yield f'  "{key}": {json.dumps(value)},\n'
    yield '  "results": ['
    for number, result in enumerate(_results(record, explanation)):
        yield f"{',' if number else ''}\n    {json.dumps(result)}"
    yield "\n  ]\n}\n"


def _results(record: Record, explanation: Explanation) -> Iterator[Document]:
    run, ready_s = explanation.run, explanation.health.indexed.ready_s
    waits_s = {
        id(stage): span.start_s - own_s
        for stage, span, own_s in zip(run.stages, run.timeline.spans, ready_s, strict=True)
        if stage.stage is Stage.RUN
    }
    cases = record.cases.values()
    for case in sorted(cases, key=lambda own: (own.case.name, presmoke_fields.mode_of(own.case))):
        result = case_result(record, case, waits_s)
        yield presmoke_fields.with_case_fields(result, case.case, record.start)


def _run(record: Record, explanation: Explanation) -> Document:
    start = record.start
    return {
        "schema_version": REPORT_VERSION,
        "suite": start.suite,
        "run_id": start.run_id,
        "host": start.host,
        "commit": start.commit,
        "commit_problem": start.commit_problem,
        "branch": start.branch,
        "dirty": start.dirty,
        "kind": start.kind,
        "changed_since": start.changed_since,
        "device": start.device,
        "schedule": start.schedule,
        "dry_run": start.dry_run,
        "shard": start.shard and {"number": start.shard.number, "count": start.shard.count},
        "exit_code": record.exit_code,
        "stop_reason": record.stop.reason if record.stop else None,
        "summary": record.summary,
        "outcomes": results.outcome_counts(record),
        "started_at": start.started_at.isoformat(timespec="seconds"),
        "finished_at": record.finished_at.isoformat(timespec="seconds"),
        "resumed_at": [item.resumed_at.isoformat(timespec="seconds") for item in record.resumes],
        "benched_cards": [
            {
                "card": card,
                "at_s": event.at_s,
                "reason": event.reason,
                "victims": results.victims(record, card),
            }
            for card, event in record.quarantined.items()
        ],
        "notices": [notice.message for notice in record.notices],
        "problems": [
            {
                "error": problem.error,
                "cases": [case.case.id for case in problem.cases],
                "blocked": [case.case.id for case in problem.blocked],
            }
            for problem in explanation.problems
        ],
        "repeats": [
            {
                "case": repeat.case,
                **_rate(repeat.total),
                "cards": [{"card": card, **_rate(rate)} for card, rate in repeat.by_card.items()],
            }
            for repeat in explanation.repeats
        ],
        "health": health_document(record, explanation),
    }


def _rate(rate: Rate) -> Document:
    return {"runs": rate.runs, "failures": rate.failures, "failure_rate": rate.share}
