"""The baseline: the metrics that users pin in a file beside their suite, for each kind of card."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from npuflow.files.atomic import write_atomically
from npuflow.records.record import Record
from npuflow.suites.errors import InputError

BASELINE_VERSION = 1
REGRESSED = "worse than its baseline"
"""The stored `reason` of a stage that failed only for that."""

Metrics = Mapping[str, Mapping[str, float]]
"""By case, and then by name."""


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    version: int
    card_kinds: dict[str, dict[str, dict[str, Annotated[float, Field(allow_inf_nan=False)]]]]


def baseline_path(suite_path: Path) -> Path:
    if suite_path.is_dir():
        return suite_path / "npuflow-baseline.json"
    return suite_path.with_name(f"{suite_path.stem}-baseline.json")


def read_baseline(path: Path) -> dict[str, dict[str, dict[str, float]]]:
    """By kind of card. It is empty if there is no file."""
    fix = "Repair it, or remove it and run `npuflow baseline` again."
    try:
        document = json.loads(path.read_bytes())
        version = document.get("version") if isinstance(document, dict) else None
        if isinstance(version, int) and version > BASELINE_VERSION:
            raise InputError(f"{path}: this npuflow reads only version 1. Upgrade npuflow.")
        return _File.model_validate(document).card_kinds
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        place = " > ".join(map(str, fault["loc"])) or "the file"
        raise InputError(f"{path}: {place}: {fault['msg']}. {fix}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not JSON: {error}. {fix}") from None


def pin(record: Record, path: Path) -> Metrics:
    """Write the run's numbers to the file, and return them. What the run lacks stays as it is.

    A case counts if it passed, or if it failed only against the old baseline.
    """
    start = record.start
    if start.kind == "repeat" or ", " in start.card_kind:
        what = "repeats" if start.kind == "repeat" else "several kinds of card"
        raise InputError(f"{record.folder}: that run has {what}. Name a plain run, or one shard.")
    numbers = {
        name: case.metrics
        for name, case in record.cases.items()
        if case.metrics and (case.status == "PASS" or case.last_attempt[-1].reason == REGRESSED)
    }
    if not numbers:
        raise InputError(
            f"{record.folder}: no case that passed has metrics. "
            "A stage gives them by writing a JSON object of numbers to $NPUFLOW_METRICS."
        )
    kinds = read_baseline(path)
    pinned = kinds.setdefault(start.card_kind, {})
    builds_only = start.options.get("stages") == "build"
    for name, metrics in numbers.items():
        pinned[name] = (pinned.get(name, {}) if builds_only else {}) | metrics
    document = {"version": BASELINE_VERSION, "card_kinds": kinds}
    try:
        write_atomically(path, json.dumps(document, indent=2, sort_keys=True) + "\n")
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}.") from None
    return numbers
