"""The parts of report.html that say where the time went."""

from collections.abc import Iterator, Sequence

from npuflow.reports.explanation import (
    CAUSE_WORDS,
    LOSS_WORDS,
    POOL_WORDS,
    Explanation,
    bound_text,
    parts_text,
)
from npuflow.reports.lanes import Look
from npuflow.reports.markup import Content, Markup, tag
from npuflow.reports.page_parts import case_link, case_links, panel, section, table
from npuflow.reports.plan_comparison import largest_misses, progress
from npuflow.reports.text import clock, size, ticks
from npuflow.scheduling.analysis.critical_path import Wait
from npuflow.scheduling.analysis.health import Health, Use
from npuflow.scheduling.analysis.run_conditions import Loss
from npuflow.scheduling.analysis.timeline_index import Pool
from npuflow.suites.case import STAGES
from npuflow.suites.text import counted, duration

_ROWS = 200
_LOSS_LOOKS = {
    Loss.TIMEOUT: Look.FAILED,
    Loss.RETRY: Look.REPEATED,
    Loss.INTERRUPTED: Look.INTERRUPTED,
}
_WAIT_WORDS = {
    Wait.NOTHING: "",
    Wait.OWN_STAGE: "its own stage",
    Wait.PREREQUISITE: "a prerequisite",
    Wait.CARD: "the card",
    Wait.WORKER: "a worker",
    Wait.MEMORY: "memory",
    Wait.LOCK: "a lock",
}


def key_figures(explanation: Explanation) -> Content:
    health, predicted_s = explanation.health, explanation.start.predicted_s
    if not explanation.total_s:
        return None
    planned = f"planned: {duration(predicted_s)}" if predicted_s else "no earlier timings"
    parts = parts_text(explanation)
    tiles = [("Took", duration(explanation.total_s), f"{parts} ({planned})" if parts else planned)]
    if health.makespan_s:
        tiles.append(
            ("Minimum", duration(health.bound.seconds), f"set by {bound_text(explanation)}")
        )
    for pool, use in health.pools.items() if health.makespan_s else ():
        if pool is Pool.VERIFY or (pool is Pool.CPU and Pool.CARDS in health.pools):
            continue
        cause = max(use.idle_s, key=use.idle_s.__getitem__)
        idle = f"{use.idle_s[cause] / health.makespan_s:.0%} idle, {CAUSE_WORDS[cause]}"
        remark = idle if use.idle_s[cause] else f"{duration(use.busy_s * use.width)} of work"
        tiles.append((f"{POOL_WORDS[pool]} busy", f"{use.utilization:.0%}", remark))
    content = (tag("div", tag("h3", a), tag("strong", b), tag("p", c)) for a, b, c in tiles)
    return tag("section.tiles", content, aria_label="Key figures")


def health_section(explanation: Explanation, planned: Health | None) -> Content:
    if not explanation.health.makespan_s:
        return None
    panels = [
        _critical_path(explanation),
        _plan(explanation, planned) if planned else None,
        _memory(explanation),
        _graph(explanation),
    ]
    title = "Where the time went"
    return section("health", title, None, _use(explanation), tag("div.columns", panels))


def _use(explanation: Explanation) -> Markup:
    health = explanation.health

    def row(label: str, use: Use, look: str) -> list[Content]:
        stack = (
            tag(
                mark,
                style=f"width: {seconds / health.makespan_s:.3%}; --colour: var(--{colour})",
                title=f"{words}: {duration(seconds)}",
            )
            for mark, colour, words, seconds in _parts(use, look)
            if seconds > 0
        )
        share = tag("b", f"{use.utilization:.0%}")
        return [label, tag("div.stack", stack), duration(use.busy_s), share]

    rows, legend = [], None
    if cards := health.pools.get(Pool.CARDS):
        pairs = zip(explanation.run.cards, health.cards, strict=True)
        rows = [row(f"card {card}", use, Look.RUN) for card, use in pairs]
        entries = (
            tag(
                "span",
                tag(mark, style=f"--colour: var(--{colour})"),
                words,
                " ",
                tag("b", duration(s)),
            )
            for mark, colour, words, s in _parts(cards, Look.RUN)
            if s >= 0.001
        )
        legend = tag("p.legend", tag("span", "The average card:"), entries)
    for pool, use in health.pools.items():
        if pool is not Pool.CARDS:
            look = Look.RUN if pool is Pool.CPU else pool
            rows.append(row(f"{POOL_WORDS[pool]} \N{MULTIPLICATION SIGN}{use.width}", use, look))
    columns = {"": ".soft", " ": ".wide", "Busy": ".figure", "Use": ".figure"}
    return tag("div#use.panel", table(columns, rows), legend)


def _parts(use: Use, look: str) -> Iterator[tuple[str, str, str, float]]:
    """The element, colour, words and seconds of each part of the makespan."""
    yield "i", look, "useful work", use.useful_s
    for loss, seconds in use.lost_s.items():
        yield "i", _LOSS_LOOKS[loss], f"lost to {LOSS_WORDS[loss]}", seconds
    for cause, words in CAUSE_WORDS.items():
        yield "i.idle", f"idle-{cause}", words, use.idle_s[cause]


def _critical_path(explanation: Explanation) -> Markup:
    run, path = explanation.run, explanation.health.critical_path
    rows = (
        [
            case_link(run.workload.ids[span.case]),
            [tag("i.dot", style=f"--colour: var(--{STAGES[span.stage]})"), STAGES[span.stage]],
            _WAIT_WORDS[link.waited_for],
            duration(span.start_s),
            duration(span.end_s - span.start_s),
        ]
        for link in path[-_ROWS:]
        for span in [run.timeline.spans[link.span]]
    )
    columns = {
        "Case": ".name",
        "Stage": "",
        "Waited for": ".soft.minor",
        "Start": ".figure.soft.minor",
        "Took": ".figure",
    }
    length = counted(len(path), "stage") + f", the last {_ROWS} shown" * (len(path) > _ROWS)
    return panel("path", "Critical path", length, table(columns, rows))


def _plan(explanation: Explanation, planned: Health) -> Markup:
    cases = explanation.run.cases
    span_s = max(explanation.health.makespan_s, planned.makespan_s)

    def x(at_s: float) -> str:
        return f"{40 + 460 * min(at_s / span_s, 1):.1f}"

    def curve(kind: str, ends_s: Sequence[float], words: str, y: int) -> Content:
        steps = (f"H{x(at_s)}V{130 - 120 * n / len(cases):.1f}" for at_s, n in progress(ends_s))
        line = tag(f"path.{kind}", d=f"M52 {y}h16M40 130{''.join(steps)}")
        return line, tag("text", words, x=74, y=y + 4)

    chart = tag(
        "svg.chart",
        tag("path.grid", d="M40 10H500M40 130H500"),
        tag("text", f"{len(cases):,}", x=34, y=14, text_anchor="end"),
        tag("text", "0", x=34, y=133, text_anchor="end"),
        (tag("text", clock(s), x=x(s), y=146, text_anchor="middle") for s in ticks(span_s, 6)),
        curve("planned", planned.indexed.ended_s, "plan", 42),
        curve("actual", [case.ended.at_s for case in cases if case.ended], "actual", 26),
        viewBox="0 0 520 150",
        role="img",
        aria_label="Cases ended over time, as planned and in fact",
    )
    columns = {
        "Furthest from the plan": ".name",
        "Stage": "",
        "Planned": ".figure.soft",
        "Took": ".figure",
    }
    rows = (
        [case_link(miss.case), miss.stage, duration(miss.planned_s), duration(miss.took_s)]
        for miss in largest_misses(explanation, 6)
    )
    return panel("plan", "Plan against actual", "cases ended", chart, table(columns, rows))


def _memory(explanation: Explanation) -> Content:
    run, health = explanation.run, explanation.health
    ids, capacity, tables = run.workload.ids, explanation.start.host_memory_bytes, []
    uses = {POOL_WORDS[pool]: use for pool, use in health.memory.items()}
    rows: list[list[Content]] = [
        [
            label,
            [
                size(use.peak_bytes),
                tag("small", f" {use.peak_bytes / capacity:.0%}" if capacity else ""),
            ],
            size(use.average_bytes),
            tag("span", size(use.largest_bytes), title=ids[use.largest_case or 0]),
        ]
        for label, use in (uses | {"together": health.total_memory}).items()
        if use.peak_bytes
    ]
    if rows:
        figures = dict.fromkeys(["Peak", "Average", "Largest stage"], ".figure")
        tables.append(table({"": ".soft"} | figures, rows))
    if spills := run.timeline.spills:
        rows = [
            [case_link(ids[case]), size(asked), size(in_use), duration(end_s - start_s)]
            for case, start_s, end_s, asked, in_use in spills[:_ROWS]
        ]
        figures = dict.fromkeys(["Asked", "In use", "Waited"], ".figure")
        tables.append(table({f"Waited for memory ({len(spills):,})": ".name"} | figures, rows))
    budget = run.pools.memory_bytes
    limits = f"of {size(capacity)}" + (
        f", with a budget of {size(budget)} for builds" if budget else ""
    )
    return bool(tables) and panel("memory", "Memory", limits, tables)


def _graph(explanation: Explanation) -> Markup:
    shape, ids = explanation.health.shape, explanation.run.workload.ids
    counts = (
        counted(shape.cases, "case"),
        counted(shape.edges, "edge"),
        counted(shape.tasks, "task"),
    )
    facts: dict[str, Content] = {"Size": ", ".join(counts), "Depth": counted(shape.depth, "case")}
    for label, fan in {"Largest fan-in": shape.fan_in, "Largest fan-out": shape.fan_out}.items():
        if fan.size:
            facts[label] = [f"{fan.size:,}, at ", case_links([ids[case] for case in fan.cases], 3)]
    rows = (tag("tr", tag("th", label), tag("td.name", fact)) for label, fact in facts.items())
    return panel("graph", "Graph", "", tag("table.plain", rows))
