"""Build HTML in which plain strings are always escaped.

The page is not a Jinja template, since loading Jinja and compiling one took longer than writing
all the reports of an ordinary run.
"""

import re
from collections.abc import Iterable
from html import escape
from typing import TypeAlias

from npuflow.suites.text import printable

Content: TypeAlias = "str | bool | Iterable[Content] | None"

_VOID = {"input", "link", "meta"}


class Markup(str):
    """HTML, as opposed to text."""


def tag(selector: str, *children: Content, **attributes: object) -> Markup:
    """`tag("a#top.big", "Home", data_id=1)` is `<a id="top" class="big" data-id="1">Home</a>`.

    Children and attributes that are None or False are left out.
    """
    name, *marks = re.split(r"(?=[.#])", selector)
    for key, sign in (("id", "#"), ("class", ".")):
        attributes[key] = " ".join(mark[1:] for mark in marks if mark[0] == sign) or None
    opening = name + "".join(
        f' {key.replace("_", "-")}="{"" if value is True else escape(printable(str(value)))}"'
        for key, value in attributes.items()
        if value is not None and value is not False
    )
    return Markup(f"<{opening}>" if name in _VOID else f"<{opening}>{joined(children)}</{name}>")


def joined(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return Markup(escape(printable(content)))
    if content is None or isinstance(content, bool):
        return Markup()
    return Markup("".join(map(joined, content)))
