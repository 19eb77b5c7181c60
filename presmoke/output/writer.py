"""Write the files that presmoke's callers read.

presmoke has a folder for each of its processes: one for each card, and one for each retry. Here a
case's first attempt goes to the folder of the card that it ran on, and each later one to its own.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from npuflow.files.atomic import write_atomically
from npuflow.presmoke.output import tables
from npuflow.presmoke.output.attempts import Attempts, PresmokeAttempt
from npuflow.presmoke.output.folders import FileNames, OutputFolders, write_status
from npuflow.presmoke.output.junit import presmoke_junit
from npuflow.presmoke.output.logs import place_logs
from npuflow.presmoke.output.markdown import final_report, report_page, suggestions_page, summary
from npuflow.reports.document import Document
from npuflow.reports.presmoke_fields import slot_stats
from npuflow.reports.results import red_without_failure
from npuflow.suites.case import DEFAULT_RUN_TIMEOUT_S
from npuflow.suites.frozen import frozen
from npuflow.suites.text import one_line


@frozen()
class RunDetails:
    cards: tuple[str, ...]
    """The physical ids of the cards that get a folder."""
    logical: Mapping[str, str]
    asked: Mapping[str, object]
    """The options, before "auto" was resolved."""
    elapsed_s: float
    smi: tuple[str, str]
    """What `npu-smi info` said before the run, and after it."""


@dataclass(slots=True)
class _Folder:
    path: Path
    card: str
    """Logical."""
    is_retry: bool = False
    attempts: list[PresmokeAttempt] = field(default_factory=list)
    rows: list[Document] = field(default_factory=list)


def write_outputs(outputs: OutputFolders, attempts: Attempts, details: RunDetails) -> None:
    """The status comes last, so that a run reads as green only once all its files are there."""
    folders, cases = _distribute(outputs, attempts, details)
    primary = [folder for folder in folders if not folder.is_retry]
    run = primary[0].path.name if len(primary) == 1 else "full_multi"
    whole = attempts.document | {
        "exit_code": attempts.exit_code,
        "stop_reason": attempts.stop.reason if attempts.stop else None,
    }
    for folder in folders:
        document = _with_results(whole, folder.rows)
        if folder.is_retry or len(primary) > 1:
            document["npu_stats"] = _npu_stats(folder, whole)
            del document["health"]  # which is the whole run's
        if folder is not primary[0]:
            document["suggestions"] = []
        _write_folder(outputs, folder, document, details)
    if outputs.results:
        _write_results(outputs, outputs.results, _with_results(whole, [case[-1] for case in cases]))

    facts = _facts(whole, details, run, ",".join(folder.card for folder in primary))
    facts |= _totals(whole, [case[0] for case in cases])
    run_error = attempts.stop.reason if attempts.stop else red_without_failure(attempts.records[0])
    _write_top(outputs, run, cases, facts, run_error, _artifacts(outputs, primary[0]))
    for record in attempts.records:  # or a CI that collects every junit.xml counts cases twice
        (record.folder / "junit.xml").unlink(missing_ok=True)
    write_status(outputs, attempts.exit_code)


def write_refusal(outputs: OutputFolders, reason: str, exit_code: int) -> None:
    """For a call that ended with no run to tell of."""
    write_status(outputs, exit_code)
    _write_top(outputs, "", [], {"planned_results": 0}, reason, {})


def _distribute(
    outputs: OutputFolders, attempts: Attempts, details: RunDetails
) -> tuple[list[_Folder], list[list[Document]]]:
    """Put the logs in place. Return the folders, and for each case a row for each attempt."""
    logical, flat_names, folder_names = details.logical, FileNames(), FileNames()
    by_card = {
        card: _Folder(outputs.out_root / f"full_card{logical[card]}", logical[card])
        for card in details.cards
    }
    folders = list(by_card.values())
    examples = dict.fromkeys(row["example"] for row in attempts.final)
    flats = {example: flat_names.flat(example) for example in examples}
    cases: list[list[Document]] = []
    for tried in attempts.by_case.values():
        cases.append([])
        for attempt in tried:
            flat, card = flats[attempt.row["example"]], attempt.row["card"]
            folder = by_card.get(card, folders[0])
            if attempt is not tried[0]:
                card = logical.get(card or next(iter(attempt.record.start.cards), ""), folder.card)
                name = folder_names.unique(f"retry_{flat}_card{card}")
                folders.append(folder := _Folder(outputs.out_root / name, card, is_retry=True))
            row = place_logs(attempt, flat, folder.path / "results" / "logs")
            if outputs.log_dir and attempt is tried[-1]:
                row = place_logs(attempt, flat, outputs.log_dir)
            row = row | {"folder": folder.path.name, "folder_card": folder.card}
            row["final_status"] = tried[-1].row["status"]
            folder.attempts.append(attempt)
            folder.rows.append(row)
            cases[-1].append(row)
    return folders, cases


def _with_results(whole: Document, rows: Sequence[Document]) -> Document:
    kept = {key: value for key, value in whole.items() if key != "outcomes"}
    return kept | {"results": rows, "summary": summary(rows)}


def _npu_stats(folder: _Folder, whole: Document) -> Document:
    """A card's folder counts the card for the whole run; a retry's, for as long as that took."""
    busy = [0.0] * whole["parallel_config"]["npu_slots"]
    for attempt in folder.attempts:
        for stage in attempt.stages:
            if stage.card is not None:
                busy[stage.slot] += stage.duration_s
    span_s = folder.rows[0]["duration_s"] if folder.is_retry else whole["health"]["makespan_s"]
    return slot_stats(whole["npu_stats"]["queue_model"], busy, span_s)


def _write_folder(
    outputs: OutputFolders, folder: _Folder, document: Document, details: RunDetails
) -> None:
    _write_results(outputs, folder.path / "results", document)
    asked, has_failed = details.asked, document["summary"]["FAIL"] > 0
    meta = {"name": folder.path.name, "card": folder.card, "arch": document["host_arch"]}
    meta |= {
        key: asked[key] for key in ("modes", "jobs", "npu_slots", "cpu_run_slots", "make_jobs")
    }
    meta |= {key: document[key] for key in ("schedule", "started_at", "finished_at")}
    meta |= {
        "timeout": asked["timeout"] or f"{DEFAULT_RUN_TIMEOUT_S:g}",
        "cpu_run_timeout": f"{asked['cpu_run_timeout']:g}",
        "elapsed_sec": round(details.elapsed_s),
        "rc": document["exit_code"] if document["stop_reason"] else int(has_failed),
    }
    before, after = details.smi
    texts = {
        "meta.txt": [
            *(f"{key}={one_line(str(value))}" for key, value in meta.items()),
            f"\nnpu-smi before:\n{before}\nnpu-smi after:\n{after}",
        ],
        "stdout.log": [
            one_line(f"{row['status']} {row['example']} [{row['mode']}] {row['reason']}", 1000)
            for row in folder.rows
        ],
        "stderr.log": [*document["notices"], *filter(None, [document["stop_reason"]])],
    }
    for name, lines in texts.items():
        write_atomically(folder.path / name, (f"{line}\n" for line in lines))


def _write_results(outputs: OutputFolders, folder: Path, document: Document) -> None:
    (folder / "logs" / "stages").mkdir(parents=True, exist_ok=True)
    if outputs.report_format in ("json", "all"):
        write_atomically(folder / "report.json", json.JSONEncoder(indent=2).iterencode(document))
    if outputs.report_format in ("markdown", "all"):
        write_atomically(folder / "report.md", report_page(document))
        write_atomically(folder / "suggestions.md", suggestions_page(document))


def _write_top(
    outputs: OutputFolders,
    run: str,
    cases: Sequence[Sequence[Document]],
    facts: Mapping[str, object],
    run_error: str | None,
    artifacts: Mapping[str, Path],
) -> None:
    root = outputs.out_root
    files = {
        "all case timings": root / "ALL_CASE_TIMINGS.tsv",
        "failures tsv": root / "FAILURES.tsv",
        "junit xml": root / "junit.xml",
    }
    write_atomically(files["junit xml"], presmoke_junit(cases, run_error))
    write_atomically(files["failures tsv"], tables.failures(cases))
    write_atomically(files["all case timings"], tables.all_case_timings(run, cases))
    page = final_report(root, facts, cases, run_error, {**files, **artifacts})
    write_atomically(root / "FINAL_REPORT.md", page)


def _facts(whole: Document, details: RunDetails, run: str, card: str) -> Document:
    asked, config = details.asked, whole["parallel_config"]
    return {
        "run": run,
        "card": card,
        "arch": whole["host_arch"],
        "schedule": whole["schedule"],
        "jobs/npu_slots": "{jobs}/{npu_slots}".format_map(asked),
        "cpu_run_slots/make_jobs": "{cpu_run_slots}/{make_jobs}".format_map(asked),
        "resolved jobs/npu_slots": "{jobs}/{npu_slots}".format_map(config),
        "resolved cpu_run_slots/make_jobs": "{cpu_run_slots}/{make_jobs}".format_map(config),
        "resolved cpu_run_timeout": f"{config['cpu_run_timeout']:g}",
        "timeout": asked["timeout"] or f"{DEFAULT_RUN_TIMEOUT_S:g}",
        "cpu_run_timeout": f"{asked['cpu_run_timeout']:g}",
        "elapsed_sec": round(details.elapsed_s),
    }


def _totals(whole: Document, firsts: Sequence[Document]) -> Document:
    stats = whole["npu_stats"]
    return {
        "planned_results": len(firsts),
        "pass/fail/skip": "/".join(map(str, summary(firsts).values())),
        **{
            f"npu_{key}": f"{stats[key]:.3f}" if stats else ""
            for key in ("busy_s", "idle_s", "utilization")
        },
    }


def _artifacts(outputs: OutputFolders, primary: _Folder) -> dict[str, Path]:
    results = primary.path / "results"
    logs = outputs.log_dir or results / "logs"
    paths = {
        "primary JSON": results / "report.json",
        "primary Markdown": results / "report.md",
        "per-case logs": logs,
        "per-stage logs": logs / "stages",
        "timeline": outputs.run_folder() / "report.html",
    }
    return {name: path for name, path in paths.items() if path.exists()}
