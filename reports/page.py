"""report.html: one file that needs no network."""

import os
from collections.abc import Iterator
from pathlib import Path

from npuflow.records.layout import LOGS
from npuflow.records.record import Record
from npuflow.reports import results
from npuflow.reports.explanation import Explanation, advice_text, drift_text, spare_text
from npuflow.reports.markup import Content, Markup, tag
from npuflow.reports.page_data import page_json
from npuflow.reports.page_failures import alerts, failures_section, repeats_section
from npuflow.reports.page_health import health_section, key_figures
from npuflow.reports.page_parts import (
    badge,
    badged_rows,
    button,
    case_link,
    case_links,
    log_href,
    more,
    note,
    panel,
    section,
    table,
)
from npuflow.reports.plan_comparison import planned_health
from npuflow.reports.text import commit_text, figure, percent
from npuflow.reports.timeline_svg import COLOURS, IDLE_COLOURS
from npuflow.reports.writer import REPORT_FILES
from npuflow.suites.text import counted, duration

_ROWS = 100
_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'"  # for the logs, when the folder is served
)
_ICON = (
    "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16'%3E"
    "%3Ccircle cx='8' cy='8' r='7' fill='%23{}'/%3E%3C/svg%3E"
)
_LOGO = Markup(
    '<svg viewBox="0 0 20 16" width="20" height="16" aria-hidden="true">'
    '<rect width="9" height="4" rx="1.5" fill="var(--build)"/>'
    '<rect x="5" y="6" width="11" height="4" rx="1.5" fill="var(--run)"/>'
    '<rect x="12" y="12" width="8" height="4" rx="1.5" fill="var(--verify)"/></svg>'
)


def report_html(record: Record, explanation: Explanation) -> Iterator[str]:
    """In pieces."""
    planned = planned_health(explanation)
    timelines = {"actual": explanation.health, "plan": planned}
    drawn = {name: health for name, health in timelines.items() if health and health.makespan_s}
    sections = {
        "failures": failures_section(record, explanation.problems),
        "rates": repeats_section(explanation.repeats),
        "": tag("section.columns", _advice(explanation), _changes(explanation), _metrics(record)),
        "timeline": bool(drawn) and _timeline(list(drawn)),
        "health": health_section(explanation, planned),
        "cases": _cases(record),
        "logs": _other_logs(record),
        "notices": _notices(record),
    }
    links = (tag("a", id.capitalize(), href=f"#{id}") for id, own in sections.items() if id and own)
    top = [_header(record, explanation), alerts(record), key_figures(explanation)]
    yield f'<!doctype html>\n<html lang="en">{_head(record)}<body>'
    yield tag("nav", tag("span.brand", _LOGO, "npuflow"), links)
    yield tag("main", top, sections.values(), _footer(record))
    yield '<script type="application/json" id="data">'
    yield from (piece.replace("<", "\\u003c") for piece in page_json(record, explanation, drawn))
    yield "</script>"
    yield tag("script", map(_source, ("page.js", "cases.js", "timeline.js")), type="module")
    yield "</body></html>\n"


def _source(name: str) -> Markup:
    return Markup((Path(__file__).parent / "templates" / name).read_text(encoding="utf-8"))


def _head(record: Record) -> Markup:
    variables = "".join(f"--{look}: {colour}; " for look, colour in COLOURS.items())
    variables += "".join(f"--idle-{cause}: {colour}; " for cause, colour in IDLE_COLOURS.items())
    return tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", f"{results.verdict(record)} · {record.start.suite} · npuflow"),
        tag("link", rel="icon", href=_ICON.format("e5484d" if record.exit_code else "1f9e7a")),
        tag("style", f":root {{ {variables}}}\n", _source("report.css")),
    )


def _header(record: Record, explanation: Explanation) -> Markup:
    start, run, verdict = record.start, explanation.run, results.verdict(record)
    tone = "bad" if verdict == "Failed" else "warn" if record.exit_code else "good"
    facts = [
        f"{start.started_at:%a %d %b %Y, %H:%M %Z}",
        start.host,
        counted(len(run.cards), f"{start.card_kind} card") if run.cards else "",
        counted(run.pools.jobs, "job"),
        f"schedule {start.schedule}",
        f"shard {start.shard.number} of {start.shard.count}" if start.shard else "",
        commit_text(start),
        f"changes since {start.changed_since}" if start.changed_since else "",
        f"resumed {counted(len(record.resumes), 'time')}" if record.resumes else "",
    ]
    counts = results.outcome_counts(record).items()
    shares = (tag(f"i.{outcome}", style=f"flex-grow: {count}") for outcome, count in counts)
    tally = (
        tag(
            "a",
            [tag(f"i.dot.{outcome}"), tag("b", f"{count:,}"), " ", results.OUTCOME_WORDS[outcome]],
            href="#cases",
            data_outcome=outcome,
        )
        for outcome, count in counts
    )
    return tag(
        "header",
        tag("h1", start.suite, " ", tag(f"span.verdict.{tone}", verdict)),
        tag("p.facts", (tag("span", fact) for fact in facts if fact)),
        tag("div.outcomes", shares, aria_hidden="true"),
        tag("p.tally", tally),
    )


def _advice(explanation: Explanation) -> Content:
    rows = [
        (
            badge("passed", f"saves {percent(min(advice.saves_s / explanation.total_s, 1))}"),
            advice_text(explanation, advice),
        )
        for advice in explanation.advice
    ]
    if explanation.spare_cards:
        spare = counted(explanation.spare_cards, "spare card")
        rows.append((badge("skipped", spare), spare_text(explanation)))
    method = note("Each change was tried on its own, with this run's timings.")
    return bool(rows) and panel("advice", "What to change", "", badged_rows(rows), method)


def _changes(explanation: Explanation) -> Content:
    changes, shown = explanation.changes, 4
    rows: list[tuple[Content, Content]] = []
    if changes.newly_failing:
        rows.append((badge("failed", "new"), case_links(changes.newly_failing, 5)))
    if changes.fixed:
        rows.append((badge("passed", "fixed"), case_links(changes.fixed, 5)))
    for case, stage, usual_s, took_s in changes.slower[:shown]:
        words = f": {stage} took {duration(took_s)}, usually {duration(usual_s)}"
        factor = f"{took_s / usual_s:.1f}\N{MULTIPLICATION SIGN}"
        rows.append((badge("warn", factor), [case_link(case), words]))
    rows += ((badge("warn", "warning"), drift_text(drift)) for drift in changes.drifts[:shown])
    rest = more(len(changes.slower[shown:]) + len(changes.drifts[shown:]), 0)
    return bool(rows) and panel("changes", "Against history", "", badged_rows(rows), rest)


def _metrics(record: Record) -> Content:
    metrics = [
        (case.case, *own) for case in results.measured(record) for own in case.metrics.items()
    ]
    rows = (
        [case_link(case.id), name, figure(value), usual is not None and figure(usual)]
        for case, name, value in metrics[:_ROWS]
        for usual in [case.usual_metrics.get(name)]
    )
    columns = {"Case": ".name", "Metric": "", "Value": ".figure", "Usually": ".figure.soft"}
    content = table(columns, rows), more(len(metrics), _ROWS)
    return bool(metrics) and panel("metrics", "Metrics", "", content)


def _needs_scripts(what: str, file: str) -> Markup:
    link = tag("a", file, href=f"./{file}")
    return tag("noscript", tag("p.more", f"This {what} needs scripts. ", link, " does not."))


def _timeline(views: list[str]) -> Markup:
    zoom = [
        button("\N{MINUS SIGN}", data_zoom=2, aria_label="Zoom out"),
        button("+", data_zoom=0.5, aria_label="Zoom in"),
        tag("button#fit", "Fit", type="button"),
    ]
    toolbar = tag(
        "div.toolbar",
        tag("span.switch", (button(view.capitalize(), data_view=view) for view in views)),
        tag("button#critical", "Critical path", type="button", aria_pressed="false"),
        tag("span#window.note.grow"),
        tag("span.switch", zoom),
    )
    label = "When each stage ran, with a lane for each card and worker"
    canvas = tag(
        "canvas", tabindex=0, role="application", aria_label=label, aria_describedby="keys"
    )
    keys = tag(
        "p#keys.note",
        "Keys: ← and → move, + and - zoom, and 0 fits. N and P go to the next and the previous "
        "stage, ↑ and ↓ change lanes, and Enter opens its case.",
    )
    content = [toolbar, canvas, tag("p#legend.legend"), keys]
    box = tag("div.panel", content, _needs_scripts("timeline", "timeline.svg"))
    tooltip = tag("div#tooltip", role="status", hidden=True)
    return section("timeline", "Timeline", None, box, tooltip)


def _cases(record: Record) -> Markup:
    label = "Search names, outcomes, reasons and tags"
    search = tag("input#search", type="search", placeholder=f"{label}  ( / )", aria_label=label)
    filters = (
        button([results.OUTCOME_WORDS[own], " ", tag("small", f"{count:,}")], data_outcome=own)
        for own, count in results.outcome_counts(record).items()
    )
    show_more = tag("button#more", "Show more", type="button", hidden=True)
    box = tag(
        "div.panel.flush",
        tag("div.toolbar", search, tag("span.switch", button("All", data_outcome=""), filters)),
        tag("div.scroll", tag("table", tag("thead", tag("tr")), tag("tbody"))),
        tag("p.more", tag("span#shown", role="status"), " ", show_more),
        _needs_scripts("table", "timings.tsv"),
    )
    return section("cases", "Cases", len(record.cases), box)


def _other_logs(record: Record) -> Content:
    """Those of `prepare`, of the probes, and of whatever else is no stage of a case."""
    of_stages = {stage.log for case in record.cases.values() for stage in case.stages}
    logs = sorted(
        log
        for folder, _, names in os.walk(record.folder / LOGS)
        for inside in [Path(folder).relative_to(record.folder)]
        for name in names
        if name.endswith(".log") and (log := f"{inside}/{name}") not in of_stages
    )
    links = (tag("a.log", log.partition("/")[2], href=log_href(record, log)) for log in logs)
    return bool(logs) and section("logs", "Other logs", len(logs), tag("p.panel.links", links))


def _notices(record: Record) -> Content:
    notices = record.notices
    rows = ((badge("skipped", duration(own.at_s)), own.message) for own in notices[:_ROWS])
    box = tag("div.panel", badged_rows(rows), more(len(notices), _ROWS))
    return bool(notices) and section("notices", "Notices", len(notices), box)


def _footer(record: Record) -> Markup:
    links = (tag("a", name, href=f"./{name}") for name in REPORT_FILES if name != "report.html")
    return tag("footer", tag("span", "Run ", tag("code", record.start.run_id)), links)
