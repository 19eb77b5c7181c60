"""presmoke's pages: FINAL_REPORT.md for the whole run, report.md and suggestions.md per folder."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path

from npuflow.presmoke.output.tables import cells
from npuflow.reports.document import Document
from npuflow.reports.markdown import escaped
from npuflow.suites.text import one_line

_LIMIT = 5000


def summary(rows: Iterable[Document]) -> dict[str, int]:
    counts = Counter(row["status"] for row in rows)
    return {status: counts[status] for status in ("PASS", "FAIL", "SKIP")}


def final_report(
    root: Path,
    facts: Mapping[str, object],
    cases: Sequence[Sequence[Document]],
    run_error: str | None,
    artifacts: Mapping[str, object],
) -> str:
    """Each case is its attempts. `run_error` is why the run is red, other than a failed case."""
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    failed = sum(attempts[-1]["status"] == "FAIL" for attempts in cases)
    failures = [
        [
            *cells(first, "example", "status", "reason", "rc"),
            f"{first['duration_s']:.1f}",
            *cells(first, "failing_step"),
            "; ".join(map(_retry, retries)),
        ]
        for first, *retries in cases
        if first["status"] == "FAIL"
    ]
    skips = [cells(first, "example", "reason") for first, *_ in cases if first["status"] == "SKIP"]
    status = f"`{'FAIL' if failed or run_error else 'PASS'}`: `{failed}` unrecovered failed cases."
    return _page(
        "# Presmoke Report",
        _facts({"root": root, "generated_at": now}),
        "## Primary Full Run",
        _facts(facts),
        "## Failures",
        _table("example status reason rc duration_s failing_step retry", failures),
        "## Skips",
        _table("example reason", skips),
        "## Effective Status",
        status,
        escaped(run_error or "", _LIMIT),
        "## Artifacts",
        _facts(artifacts),
    )


def report_page(document: Document) -> str:
    keys = "example arch mode status reason rc duration_s failing_step"
    facts = {key: document[key] for key in ("host_arch", "started_at", "finished_at")}
    facts["pass/fail/skip"] = "/".join(map(str, document["summary"].values()))
    rows = [cells(row, *keys.split()) for row in document["results"]]
    return _page("# Presmoke Report", _facts(facts), _table(keys, rows))


def suggestions_page(document: Document) -> str:
    keys = "example category severity message hint"
    rows = [cells(row, *keys.split()) for row in document["suggestions"]]
    return _page("# Presmoke Suggestions", _table(keys, rows))


def _page(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def _facts(facts: Mapping[str, object]) -> str:
    return "\n".join(f"- {name}: {_code(str(value))}" for name, value in facts.items())


def _code(text: str) -> str:
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if len(ticks) > 1 else ""
    return f"{ticks}{space}{one_line(text, _LIMIT)}{space}{ticks}"


def _table(header: str, rows: Sequence[Sequence[str]]) -> str:
    names = header.split()
    lines = [f"| {' | '.join(map(_cell, row))} |" for row in (names, *rows)]
    return "\n".join([lines[0], "|---" * len(names) + "|", *lines[1:]]) if rows else "None."


def _cell(text: str) -> str:
    """Callers search these pages for a case's name, and `_` inside a word is no markup."""
    safe = " ".join(escaped(word, _LIMIT) for word in text.split(" "))
    return re.sub(r"(?<=[^\W_])(\\_)+(?=[^\W_])", lambda run: run[0].replace("\\", ""), safe)


def _retry(row: Document) -> str:
    return "{} card={} {} {} rc={}".format(
        *cells(row, "folder", "folder_card", "status", "reason", "rc")
    )
