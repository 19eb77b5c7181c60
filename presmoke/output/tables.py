"""presmoke's two TSV files. Both tell of first attempts."""

from collections.abc import Iterable, Sequence

from npuflow.reports.document import Document
from npuflow.reports.tables import tsv

_TIMINGS = (
    "run example arch mode status rc duration_s npu_wait_s reason failing_step steps commands "
    "log_file stage_log_files"
)
_FAILURES = (
    "example first_status first_reason first_rc first_duration_s first_failing_step retry_results"
)


def all_case_timings(run: str, cases: Iterable[Sequence[Document]]) -> str:
    return tsv([_TIMINGS.split(), *([run, *_timing(first)] for first, *_ in cases)], "\r\n")


def failures(cases: Iterable[Sequence[Document]]) -> str:
    rows = [
        [
            *cells(first, "example", "status", "reason", "rc", "duration_s", "failing_step"),
            " | ".join(map(_retry, retries)),
        ]
        for first, *retries in cases
        if first["status"] == "FAIL"
    ]
    return tsv([_FAILURES.split(), *rows], "\r\n")


def cells(row: Document, *keys: str) -> list[str]:
    return [
        "" if row[key] is None else f"{row[key]:.3f}" if key.endswith("_s") else str(row[key])
        for key in keys
    ]


def _timing(row: Document) -> list[str]:
    steps = row["steps"]
    return [
        *cells(row, "example", "arch", "mode", "status", "rc", "duration_s"),
        f"{sum(step['wait_s'] for step in steps if step['npu_slot']):.3f}",
        *cells(row, "reason", "failing_step"),
        "; ".join(map(_step, steps)),
        " && ".join(step["command"] for step in steps),
        row["log_file"],
        ";".join(row["stage_log_files"]),
    ]


def _step(step: Document) -> str:
    return (
        f"{step['kind']}:{step['duration_s']:.3f}s"
        + ("/npu" if step["npu_slot"] else "")
        + (f"/wait={step['wait_s']:.3f}s" if round(step["wait_s"], 3) else "")
        + (f"/rc={step['rc']}" if step["rc"] else "")
    )


def _retry(row: Document) -> str:
    return (
        "{folder}:card={folder_card}:status={status}:reason={reason}:rc={rc}:"
        "duration={duration_s:.1f}"
    ).format_map(row | {"rc": cells(row, "rc")[0]})
