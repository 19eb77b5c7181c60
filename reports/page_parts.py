"""The small pieces that several sections of report.html are made of."""

import os
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from npuflow.records.record import Record
from npuflow.reports.markup import Content, Markup, tag


def section(id: str, title: str, count: int | None, *content: Content) -> Markup:
    heading = tag("h2", title, count is not None and [" ", tag("small", f"{count:,}")])
    return tag(f"section#{id}", heading, content)


def panel(id: str, title: str, subtitle: str, *content: Content) -> Markup:
    return tag(f"div#{id}.panel", tag("h3", title, " ", tag("small", subtitle)), content)


def table(columns: dict[str, str], rows: Iterable[Iterable[Content]]) -> Markup:
    """`columns` has each column's title, and the classes of its cells, such as ".figure"."""
    head = tag("tr.head", (tag(f"th{kind}", title) for title, kind in columns.items()))
    body = (
        tag(
            "tr", (tag(f"td{kind}", cell) for kind, cell in zip(columns.values(), row, strict=True))
        )
        for row in rows
    )
    return tag("div.scroll.tall", tag("table.plain", head, body))


def badge(kind: str, words: str) -> Markup:
    return tag(f"span.badge.{kind}", words)


def badged_rows(rows: Iterable[tuple[Content, Content]]) -> Markup:
    return tag("ul.rows", (tag("li", mark, tag("span", words)) for mark, words in rows))


def note(words: str) -> Markup:
    return tag("p.note", words)


def more(total: int, shown: int) -> Content:
    return total > shown and note(f"{total - shown:,} more are in report.json.")


def button(words: Content, **attributes: object) -> Markup:
    return tag("button", words, type="button", **attributes)


def case_link(id: str) -> Markup:
    return tag("a.case", id, href="#cases", data_case=id)


def case_links(ids: Sequence[str], limit: int) -> Content:
    links = [[", " if number else "", case_link(id)] for number, id in enumerate(ids[:limit])]
    return [links, len(ids) > limit and f" and {len(ids) - limit:,} more"]


def log_href(record: Record, log: str) -> str:
    """Relative, so that the folder can be moved or served; and never with a scheme."""
    relative = os.path.relpath(log, record.folder) if log.startswith("/") else log
    return f"./{quote(os.fsencode(relative))}"
