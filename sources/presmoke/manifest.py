"""presmoke's manifest: on which archs and in which modes each case runs."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from npuflow.sources.suite_file.document import read_bytes
from npuflow.suites.errors import InputError
from npuflow.suites.suite import Suggestion


class Rules(BaseModel):
    """One entry. `skip_archs` is not read: real entries name archs there on which they must run."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    case: str
    source_case: str = ""
    skip: bool = False
    skip_reason: str = ""
    skip_modes: tuple[str, ...] = ()
    supported_archs: tuple[str, ...] = ()
    supported_modes: tuple[str, ...] = ()
    confidence: str = "high"
    reasons: tuple[str, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        return {key: value for key, value in entry.items() if value is not None}

    def supports_arch(self, arch: str) -> bool:
        return not self.supported_archs or arch in self.supported_archs

    def supports_mode(self, mode: str) -> bool:
        return not self.supported_modes or mode in self.supported_modes

    def reason_to_skip(self, mode: str) -> str | None:
        if self.skip:
            return self.skip_reason or "explicit skip"
        return f"Mode {mode} in skip_modes" if mode in self.skip_modes else None

    def reported_modes(self, arch: str, modes: Sequence[str]) -> list[str]:
        """The modes in which the case gets a result, be it only a skip."""
        if not self.supports_arch(arch):
            return []
        return [mode for mode in modes if self.reason_to_skip(mode) or self.supports_mode(mode)]

    def suggestions(self, arch: str, modes: Sequence[str]) -> Iterator[Suggestion]:
        def remark(message: str, hint: str, severity: str = "info") -> Suggestion:
            return Suggestion(self.case, "case-runner", severity, message, hint)

        if not self.supports_arch(arch):
            archs = ", ".join(self.supported_archs)
            yield remark(f"Excluded on unsupported arch {arch}", f"Supported archs: {archs}")
            return
        if self.skip:
            yield remark("Explicitly skipped", self.skip_reason or "explicit skip")
            return
        if any(mode in self.skip_modes for mode in modes):
            yield remark("Excluded on skip_modes list", f"Skip modes: {', '.join(self.skip_modes)}")
        wanted = [mode for mode in modes if mode not in self.skip_modes]
        for mode in wanted:
            if not self.supports_mode(mode):
                hint = f"Supported modes: {', '.join(self.supported_modes)}"
                yield remark(f"Excluded on unsupported mode {mode}", hint)
        if self.confidence != "high" and any(map(self.supports_mode, wanted)):
            severity = "warn" if self.confidence == "low" else "info"
            message = f"Runner generated with {self.confidence} confidence"
            yield remark(message, ", ".join(self.reasons), severity)


def read_manifest(path: Path) -> dict[str, Rules]:
    """By case name. The file is optional."""
    if not path.exists():
        return {}
    try:
        entries = json.loads(read_bytes(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}.") from None
    if not isinstance(entries, list):
        raise InputError(f"{path}: must be a JSON list, with an object for each case.")
    manifest: dict[str, Rules] = {}
    for number, entry in enumerate(entries, start=1):
        try:
            rules = Rules.model_validate(entry)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ", ".join(map(str, (f"entry {number}", *fault["loc"][:1])))
            raise InputError(f"{path}: {place}: {fault['msg']}.") from None
        if manifest.setdefault(rules.case, rules) != rules:
            raise InputError(f'{path}: entry {number} repeats "{rules.case}". Remove one of them.')
    return manifest
