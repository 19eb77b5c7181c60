"""report.json: our own document, to which presmoke's fields are added last."""

import json
from collections.abc import Iterator
from json.encoder import encode_basestring_ascii as _text
from operator import attrgetter
from typing import Any

from npuflow.records.edits import edits_digest
from npuflow.records.record import CaseRecord, Record
from npuflow.records.report_version import REPORT_VERSION
from npuflow.reports import presmoke_fields, results
from npuflow.reports.case_result import case_result, wait_s
from npuflow.reports.explanation import Explanation
from npuflow.reports.health_document import health_document
from npuflow.reports.problems import Problem
from npuflow.reports.repeats import Rate
from npuflow.reports.scope import scope_fields
from npuflow.reports.text import compact_json, rounded

Document = dict[str, Any]


def report_json(record: Record, explanation: Explanation) -> Iterator[str]:
    """In pieces, with a line for each field of the top and for each result."""
    yield "{\n"
    for key, value in (_run(record, explanation) | presmoke_fields.run_fields(explanation)).items():
        yield f'  "{key}": {_with_rounding(value)},\n'
    yield '  "results": ['
    cases = sorted(record.cases.values(), key=attrgetter("case.name"))
    if any(case.variant for case in record.start.cases):
        cases.sort(key=lambda own: (own.case.name, presmoke_fields.mode_of(own.case)))
    separator = "\n    "
    for case in cases:
        yield separator + (_quiet_row if results.is_quiet(case) else _row)(record, case)
        separator = ",\n    "
    # The health comes last, so that its total includes the time for the results.
    yield f'\n  ],\n  "health": {_with_rounding(health_document(record, explanation))}\n}}\n'


def _row(record: Record, case: CaseRecord) -> str:
    result = case_result(record, case)
    return compact_json(presmoke_fields.with_case_fields(result, case.case, record.start))


def _quiet_row(record: Record, case: CaseRecord) -> str:
    """What `_row` would give, in a fifth of the time."""
    planned, (stage,) = case.case, case.stages
    (step,) = stage.steps
    name, card = _text(planned.name), "null" if stage.card is None else _text(stage.card)
    optional = f',"chosen_because":{_text(why)}' if (why := planned.chosen_because) else ""
    if stage.device_memory_bytes:
        optional += f',"device_memory_bytes":{stage.device_memory_bytes}'
    return (
        f'{{"example":{name},"arch":{_text(record.start.card_kind)},'
        f'"mode":"{"npu" if planned.cards else "cpu"}","source":"suite","id":{name},'
        f'"status":"PASS","outcome":"passed","reason":"","detail":"","rc":0,'
        f'"tags":[{",".join(map(_text, planned.tags))}],"cards":{planned.cards},'
        f'"failing_step":null,"duration_s":{stage.end_s - stage.start_s:.6f},"card":{card},'
        f'"log_file":"","stage_log_files":[],"steps":[{{"command":{_text(step.command)},'
        f'"kind":{_text(step.kind)},"stage":"run","rc":{step.rc},"start_s":{step.start_s:.6f},'
        f'"duration_s":{step.duration_s:.6f},"wait_s":{wait_s(record, case, stage):.6f},'
        f'"card":{card},"timeout":false,"peak_bytes":{step.peak_bytes},'
        f'"npu_slot":{"false" if stage.card is None else "true"}}}],'
        f'"earlier_attempts":[]{optional}}}'
    )


def _with_rounding(value: object) -> str:
    return json.dumps(json.loads(json.dumps(value), parse_float=lambda text: rounded(float(text))))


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
        "edits": edits_digest(record),
        "kind": start.kind,
        "changed_since": start.changed_since,
        **scope_fields(record),
        "device": start.device,
        "schedule": start.schedule,
        "dry_run": start.dry_run,
        "shard": start.shard and {"number": start.shard.number, "count": start.shard.count},
        "exit_code": record.exit_code,
        "stop_reason": record.stop.reason if record.stop else None,
        "summary": record.summary,
        "outcomes": explanation.counts,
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
        "problems": list(map(_problem, explanation.problems)),
        "repeats": [
            {
                "case": repeat.case,
                **_rate(repeat.total),
                "cards": [{"card": card, **_rate(rate)} for card, rate in repeat.by_card.items()],
            }
            for repeat in explanation.repeats
        ],
    }


def _problem(problem: Problem) -> Document:
    traits = problem.traits
    return {
        "error": problem.error,
        "type": problem.errors[0].type,
        "place": problem.errors[0].place or None,
        "functions": [function._asdict() for function in traits.functions],
        "only_with": traits.only_with or None,
        "only_on_card": traits.card,
        "cases": [case.case.id for case in problem.cases],
        "blocked": [case.case.id for case in problem.blocked],
    }


def _rate(rate: Rate) -> Document:
    return {"runs": rate.runs, "failures": rate.failures, "failure_rate": rate.share}
