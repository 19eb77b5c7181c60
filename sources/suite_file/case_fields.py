"""Turn the keys of a case, of the defaults or of an override into the fields of a `Case`."""

from collections.abc import Iterable, Sequence
from typing import Any

from npuflow.sources.suite_file.model import CaseKeys, Defaults, EntryKeys
from npuflow.suites.case import STAGES, Step

_RENAMED = {"timeout": "run_timeout", "memory": "memory_bytes"}
_COPIED = {*CaseKeys.model_fields, "xfail", "skip", "isolate"}
_ADDED_UP = {"tags", "locks", "paths"}


def fields_of(keys: CaseKeys) -> dict[str, Any]:
    """The fields that the user gave, apart from the name, the folder and the edges."""
    given = keys.model_fields_set
    fields = {_RENAMED.get(key, key): getattr(keys, key) for key in given & _COPIED}
    for stage in given.intersection(STAGES):
        fields[str(stage)] = tuple(Step(str(stage), command) for command in getattr(keys, stage))
    return fields


def with_defaults(entries: Sequence[EntryKeys], defaults: Defaults | None) -> Sequence[EntryKeys]:
    """`env` is left apart: merging it is work that the size check must first allow."""
    given = {key: getattr(defaults, key) for key in defaults.model_fields_set} if defaults else {}
    given.pop("env", None)
    if not given:
        return entries
    return [entry.model_copy(update=dict(_inherited(entry, given))) for entry in entries]


def _inherited(entry: EntryKeys, defaults: dict[str, Any]) -> Iterable[tuple[str, Any]]:
    own = entry.model_fields_set
    for key, value in defaults.items():
        if key in own and key in _ADDED_UP:
            yield key, tuple(dict.fromkeys((*value, *getattr(entry, key))))
        elif key not in own:
            yield key, value
