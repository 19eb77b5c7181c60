"""Read YAML into text, lists and mappings that know their lines.

Values are built from the parser's events rather than by `yaml.load`. So no scalar is guessed to be
a number or a truth value, a repeated key is seen, and a limit stops the parser where it is passed.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from npuflow.suites.errors import InputError
from npuflow.suites.frozen import frozen
from npuflow.suites.limits import MAX_CASES, MAX_CHARS, MAX_DEPTH, MAX_FILE_BYTES, MAX_VALUES

Place = tuple[str | int, ...]
"""The keys and indexes that lead to a value."""

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_DEPTH_LIMIT = f"{MAX_DEPTH} levels of nesting"
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")}
_JSON_ESCAPE = re.compile(rb"\\\\|\\u(d[89ab][\da-f]{2})\\u(d[c-f][\da-f]{2})", re.IGNORECASE)
_SYNTAX_FIXES = (
    (rb"(?m)^ *\t", "Indent with spaces, not tabs."),
    ("\N{NO-BREAK SPACE}".encode(), "Replace the no-break space here or just above with a space."),
    (rb"(?m)^```", "Remove the Markdown fence."),
)
_USUAL_FIX = 'Check the indentation, and quote any value that holds ": ", brackets or quotes.'


class Null(str):
    """An unquoted `null`, `~` or nothing: text where text is required, and otherwise no value."""


class _Mapping(dict[str, Any]):
    __slots__ = ("lines",)
    lines: dict[str, int]


class _List(list[Any]):
    __slots__ = ("lines",)
    lines: list[int]


@frozen()
class Document:
    path: Path
    root: Any

    def line(self, place: Place) -> int:
        """Of the value at `place`, or of the nearest one around it."""
        value, line = self.root, 1
        for key in place:
            try:
                line, value = value.lines[key], value[key]
            except (AttributeError, LookupError, TypeError):
                break
        return line

    def error(self, place: Place, message: str) -> InputError:
        return _error(self.path, self.line(place), message)


def read_document(path: Path) -> Document:
    source = read_bytes(path)
    if source.lstrip().startswith(b"{"):
        source = _JSON_ESCAPE.sub(_without_surrogates, source)
    try:
        return Document(path, _ValueBuilder(path).build(iter(_LOADER(source).get_event, None)))
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, source, error) from None
    except yaml.reader.ReaderError as error:
        line = source.count(b"\n", 0, error.position) + 1
        raise _error(path, line, f"{error.reason}. Save the file as plain UTF-8 text.") from None


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(source) > MAX_FILE_BYTES:
        raise InputError(f"{path}: is over the limit of {MAX_FILE_BYTES >> 20} MiB. Split it up.")
    return source


def _without_surrogates(escape: re.Match[bytes]) -> bytes:
    """JSON writes an emoji as two escapes, the one piece of JSON that libyaml refuses."""
    if not escape[1]:
        return escape[0]
    return bytes.fromhex((escape[1] + escape[2]).decode()).decode("utf-16-be").encode()


def _error(path: Path, line: int, message: str) -> InputError:
    return InputError(f"{path}:{line}: {message}".rstrip())


def _past_limit(path: Path, line: int, limit: str) -> InputError:
    return _error(path, line, f"this passes the limit of {limit}. Make it smaller.")


def _syntax_error(path: Path, source: bytes, error: yaml.MarkedYAMLError) -> InputError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    if "nesting depth" in str(error.problem):  # libyaml reads ahead, and meets its own limit first
        return _past_limit(path, line, _DEPTH_LIMIT)
    cause = f"not valid YAML: {error.problem}"
    if error.context_mark and error.context_mark.line + 1 != line:
        cause += f" ({error.context} from line {error.context_mark.line + 1})"
    nearby = b"\n".join(source.split(b"\n", line)[max(0, line - 2) : line])
    fix = next((fix for sign, fix in _SYNTAX_FIXES if re.search(sign, nearby)), _USUAL_FIX)
    return _error(path, line, f"{cause}. {fix}")


@dataclass(slots=True)
class _Open:
    """A list or mapping whose end is yet to come. A mapping's keys and values alternate."""

    items: list[Any]
    lines: list[int]
    line: int
    anchor: str | None
    values_before: int
    chars_before: int


class _ValueBuilder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._open = [_Open([], [], 1, None, 0, 0)]
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        """Each anchor's value, and the values and characters that it stands for."""
        self._values = 0
        self._chars = 0

    def build(self, events: Iterable[Any]) -> Any:
        value: Any
        for event in events:
            kind, line = type(event), event.start_mark.line + 1
            # YAML would drop the "!" of `run: ! grep error log`, and so turn its verdict round.
            if (tag := getattr(event, "tag", None)) and tag not in _TAGS:
                cause = f'YAML reads "{tag}" as a tag, which has no meaning here'
                raise _error(self._path, line, f"{cause}. Quote the value.")
            if kind is yaml.ScalarEvent:
                value = self._scalar(event)
            elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
                self._start(event, line)
                continue
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                value, line = self._end(kind is yaml.MappingEndEvent)
            elif kind is yaml.AliasEvent:
                value = self._alias(event.anchor, line)
            else:
                continue
            parent = self._open[-1]
            parent.items.append(value)
            parent.lines.append(line)
            if len(parent.lines) > MAX_CASES:
                raise _past_limit(
                    self._path, parent.line, f"{MAX_CASES:,} items in one list or mapping"
                )
        return self._only_document()

    def _only_document(self) -> Any:
        stream = self._open[0]
        found = [pair for pair in zip(stream.items, stream.lines, strict=True) if pair[0] != ""]
        if len(found) > 1:
            message = 'a second YAML document starts here. Remove the "---" above it.'
            raise _error(self._path, found[1][1], message)
        return found[0][0] if found else None

    def _scalar(self, event: Any) -> str:
        text: str = event.value
        if text in _NULLS and not event.style and not event.tag:
            text = Null(text)
        self._values += 1
        self._chars += len(text)
        if event.anchor:
            self._anchors[event.anchor] = (text, 1, len(text))
        return text

    def _start(self, event: Any, line: int) -> None:
        if len(self._open) > MAX_DEPTH:
            raise _past_limit(self._path, line, _DEPTH_LIMIT)
        self._open.append(_Open([], [], line, event.anchor, self._values, self._chars))
        self._values += 1
        self._check_size(line)

    def _end(self, is_mapping: bool) -> tuple[_Mapping | _List, int]:
        ended = self._open.pop()
        value: _Mapping | _List
        if is_mapping:
            value = self._mapping(ended)
        else:
            value = _List(ended.items)
            value.lines = ended.lines
        if ended.anchor:
            size = (self._values - ended.values_before, self._chars - ended.chars_before)
            self._anchors[ended.anchor] = (value, *size)
        return value, ended.line

    def _alias(self, anchor: str, line: int) -> Any:
        if anchor not in self._anchors:
            fix = f"Define &{anchor} above and outside it, or quote the value."
            raise _error(self._path, line, f"*{anchor} refers to no anchor. {fix}")
        value, values, chars = self._anchors[anchor]
        self._values += values
        self._chars += chars
        self._check_size(line)
        return value

    def _mapping(self, ended: _Open) -> _Mapping:
        lines: dict[str, int] = {}
        for key, line in zip(ended.items[::2], ended.lines[::2], strict=True):
            if not isinstance(key, str):
                raise _error(self._path, line, "a key must be text. Quote the value around it.")
            if key in lines:
                message = f'"{key}" is repeated; it is first on line {lines[key]}. Remove one.'
                raise _error(self._path, line, message)
            lines[key] = line
        mapping = _Mapping(zip(lines, ended.items[1::2], strict=True))
        mapping.lines = lines
        if "<<" in mapping:
            self._merge(mapping)
        return mapping

    def _merge(self, mapping: _Mapping) -> None:
        """A mapping's own keys win over merged ones, and earlier sources over later."""
        sources, line = mapping.pop("<<"), mapping.lines.pop("<<")
        for source in sources if isinstance(sources, list) else [sources]:
            if not isinstance(source, _Mapping):
                raise _error(self._path, line, '"<<" takes mappings. Write "<<: *anchor".')
            for key, value in source.items():
                mapping.setdefault(key, value)
                mapping.lines.setdefault(key, source.lines[key])

    def _check_size(self, line: int) -> None:
        if self._values > MAX_VALUES:
            raise _past_limit(self._path, line, f"{MAX_VALUES:,} values, with aliases written out")
        if self._chars > MAX_CHARS:
            raise _past_limit(
                self._path, line, f"{MAX_CHARS >> 20} MiB of text, with aliases written out"
            )
