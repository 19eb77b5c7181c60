"""Turn the keys of a case, of the defaults or of an override into the fields of a `Case`."""

from collections.abc import Sequence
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
    return [entry.model_copy(update=_inherited(entry, given)) for entry in entries]


def _inherited(entry: EntryKeys, defaults: dict[str, Any]) -> dict[str, Any]:
    own = entry.model_fields_set
    inherited = {key: value for key, value in defaults.items() if key not in own}
    for key in _ADDED_UP & own & defaults.keys():
        inherited[key] = tuple(dict.fromkeys((*defaults[key], *getattr(entry, key))))
    return inherited
