"""Read [tool.npuflow] as a suite file whose first case is a `pytest:` entry."""

import re
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from npuflow.sources.pytest.source import PytestEntry
from npuflow.sources.suite_file.document import Document, Place, read_bytes
from npuflow.sources.suite_file.expansion import suite_of
from npuflow.sources.suite_file.model import EntryKeys, SuiteFile
from npuflow.suites.case import STAGES
from npuflow.suites.errors import InputError
from npuflow.suites.frozen import frozen
from npuflow.suites.messages import did_you_mean
from npuflow.suites.suite import Suite

_ENTRY = "pytest"
_TABLE = "[tool.npuflow]"
_OF_THE_SUITE = SuiteFile.model_fields.keys()
_OF_THE_TOOL = PytestEntry.model_fields.keys()
_OF_THE_ENTRY = EntryKeys.model_fields.keys() - {*STAGES, *_OF_THE_SUITE}
_MISSPELT = re.compile(r"^[ \t]*\[\s*(tools?\.)?npuflow\s*\]", re.IGNORECASE | re.MULTILINE)
# The suite file's messages, where they would send the reader of a TOML file the wrong way.
_REWORDED = {
    f'case "{_ENTRY}"': _TABLE,
    "the suite,": f"{_TABLE},",
    'a mapping. Write it as lines of "key: value"': "a table, such as {key = value}",
}


@frozen()
class _TableDocument(Document):
    text: str = ""

    def line(self, place: Place) -> int:
        """tomllib keeps no positions, so this looks for each key after the one before."""
        start = re.search(r"^[ \t\[]*(tool\s*\.\s*)?npuflow\b", self.text, re.MULTILINE)
        at = start.end() if start else 0
        for key in place[2:] if place[:2] == ("cases", 0) else place:
            word = re.compile(rf"""^[^#\n]*?\b{re.escape(str(key))}["']?\s*[=.\]]""", re.MULTILINE)
            line_start = self.text.rfind("\n", 0, at) + 1
            if isinstance(key, str) and (found := word.search(self.text, line_start)):
                at = found.end()
        return self.text.count("\n", 0, at) + 1

    def error(self, place: Place, message: str) -> InputError:
        for ours, theirs in _REWORDED.items():
            message = message.replace(ours, theirs)
        return Document.error(self, place, message)


def read_table(path: Path) -> Suite | None:
    """None if the file has no such table."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
        tools = tomllib.loads(text, parse_float=lambda typed: typed.replace("_", "")).get("tool")
    except UnicodeError:
        raise InputError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: is not valid TOML: {error}.") from None
    if not isinstance(tools, dict) or "npuflow" not in tools:
        if found := _MISSPELT.search(text):
            raise InputError(f"{path}: npuflow does not read {found[0].strip()}. Write {_TABLE}.")
        return None
    document = _TableDocument(path, None, text)
    suite = suite_of(replace(document, root=_as_suite_file(_as_text(tools["npuflow"]), document)))
    # The tests keep their own ids, unless a matrix runs each in several ways.
    entries = (replace(e, prefix="") if e.name == _ENTRY else e for e in suite.entries)
    return replace(suite, path=path.parent, entries=tuple(entries))


def _as_suite_file(table: Any, document: Document) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise document.error((), f"npuflow must be a table. Write {_TABLE} once, on its own line.")
    settings: dict[str, Any] = {"python": "python"}
    entry: dict[str, Any] = {"name": _ENTRY, _ENTRY: settings}
    root: dict[str, Any] = {"name": _ENTRY, "cases": []}
    sections = ((_OF_THE_SUITE, root), (_OF_THE_TOOL, settings), (_OF_THE_ENTRY, entry))
    known = sorted(key for keys, _ in sections for key in keys)
    for key, value in table.items():
        if key not in known:
            fix = did_you_mean(key, known) or f"The keys are {', '.join(known)}."
            raise document.error((key,), f'{_TABLE} has the unknown key "{key}". {fix}')
        next(section for keys, section in sections if key in keys)[key] = value
    if not isinstance(root["cases"], list):
        raise document.error(("cases",), 'cases must be a list, such as [{name = "a", run = "b"}].')
    return root | {"cases": [entry, *root["cases"]]}


def _as_text(value: Any) -> Any:
    """The suite file's reader takes every scalar as text."""
    if isinstance(value, dict):
        return {key: _as_text(own) for key, own in value.items()}
    if isinstance(value, list):
        return [_as_text(own) for own in value]
    return str(value).lower() if isinstance(value, bool) else str(value)
