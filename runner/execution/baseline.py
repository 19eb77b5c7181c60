"""The baseline file, in which users pin metrics and known failures for each kind of card."""

import json
import unicodedata
from collections import Counter
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, ValidationError

from npuflow.files.atomic import write_atomically
from npuflow.records.record import Record
from npuflow.sources.suite_file.document import read_bytes
from npuflow.suites.errors import InputError
from npuflow.suites.messages import did_you_mean
from npuflow.suites.suite import Suite

BASELINE_VERSION = 2
REGRESSED = "worse than its baseline"
"""The stored `reason` of a stage that failed only for that."""

Metrics = Mapping[str, Mapping[str, float]]
"""By case, and then by name."""


def plain_text(text: str) -> str:
    """Text that was typed or pasted may differ from the same text in its spaces and accents."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _ways(value: Any) -> list[str]:
    ways = value if isinstance(value, list) else [value]
    if not ways or not all(isinstance(way, str) and way.strip() for way in ways):
        raise ValueError('give a text or a list of texts. For any failure, write "*"')
    return list(map(plain_text, ways))


def _day(value: Any) -> date:
    try:
        return date.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f'write "{value}" as year, month and day, as in "2025-03-31"') from None


class Pin(BaseModel):
    """One known failure. A person may write any of its keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    fails: Annotated[tuple[str, ...], BeforeValidator(_ways)] = ("*",)
    since: Annotated[date, BeforeValidator(_day)] | None = None
    flaky: StrictBool = False
    reason: str = ""
    link: str = ""


class Baseline(BaseModel):
    """Both tables are by kind of card, and then by case."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    version: Annotated[int, Field(ge=1)]
    card_kinds: dict[str, dict[str, dict[str, Annotated[float, Field(allow_inf_nan=False)]]]] = {}
    failures: dict[str, dict[str, Pin]] = {}


def baseline_path(suite: Suite) -> Path:
    """It is with the sources, and never in a build folder."""
    if suite.path.is_dir():
        return (suite.source_folder or suite.path) / "npuflow-baseline.json"
    return suite.path.with_name(f"{suite.path.stem}-baseline.json")


def read_baseline(path: Path) -> Baseline:
    """It is empty if there is no file."""
    if not path.exists():
        return Baseline.model_construct(version=BASELINE_VERSION)
    try:
        document = json.loads(read_bytes(path), object_pairs_hook=_without_repeats)
        version = document.get("version") if isinstance(document, dict) else None
        if isinstance(version, int) and version > BASELINE_VERSION:
            raise InputError(f"{path}: this npuflow reads only versions 1 and 2. Upgrade npuflow.")
        return Baseline.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{path}: {_explained(error)}") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}:{error.lineno}: is not JSON: {error.msg}. JSON has no comments, no single "
            "quotes and no comma after the last item."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}. Repair it, and save it as UTF-8.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A merge of two branches can leave a key twice, and one of the two would be lost."""
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'"{key}" is there twice')
    return found


def _explained(error: ValidationError) -> str:
    fault = error.errors()[0]
    place = " > ".join(map(str, fault["loc"][:4])) or "the file"
    if fault["type"] != "extra_forbidden":
        cause = fault["msg"].removeprefix("Value error, ").replace(" or instance of Pin", "")
        return f"{place}: {cause}."
    keys = (Pin if len(fault["loc"]) > 1 else Baseline).model_fields
    fix = did_you_mean(str(fault["loc"][-1]), keys) or f"The keys are {', '.join(keys)}."
    return f"{place}: this key is unknown. {fix}"


def write_baseline(path: Path, baseline: Baseline) -> None:
    """Sorted, and with one line for each case, so that a diff shows just what has changed."""

    def table(kinds: Mapping[str, Mapping[str, Any]]) -> str:
        rows = {
            kind: _object({name: _inline(value) for name, value in sorted(cases.items())}, "    ")
            for kind, cases in sorted(kinds.items())
            if cases
        }
        return _object(rows, "  ")

    failures = {
        kind: {name: _keys_of(pin) for name, pin in pins.items()}
        for kind, pins in baseline.failures.items()
        if pins
    }
    # With metrics only, the hosts that have an older npuflow can still read it.
    parts = {"version": str(BASELINE_VERSION if failures else 1)}
    parts["card_kinds"] = table(baseline.card_kinds)
    if failures:
        parts["failures"] = table(failures)
    try:
        write_atomically(path.resolve(), _object(parts, "") + "\n")
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}.") from None


def _keys_of(pin: Pin) -> dict[str, Any]:
    keys = pin.model_dump(mode="json", exclude_defaults=True)
    return keys | {"fails": pin.fails[0]} if "fails" in keys and len(pin.fails) == 1 else keys


def _inline(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _object(items: Mapping[str, str], indent: str) -> str:
    lines = ",\n".join(f"{indent}  {_inline(key)}: {text}" for key, text in items.items())
    return f"{{\n{lines}\n{indent}}}" if lines else "{}"


def check_pinnable(record: Record) -> None:
    start = record.start
    for what, is_so in (
        ("has repeats", start.kind == "repeat"),
        ("has several kinds of card", ", " in start.card_kind),
        ("was a dry run", start.dry_run),
    ):
        if is_so:
            raise InputError(f"{record.folder}: that run {what}. Name a plain run, or one shard.")


def pin_metrics(record: Record, baseline: Baseline) -> Metrics:
    """Put the run's numbers in, and return them. What the run lacks stays as it is.

    A case counts if it passed, or if it failed only against the old baseline.
    """
    numbers = {
        name: case.metrics
        for name, case in record.cases.items()
        if case.metrics and (case.status == "PASS" or case.last_attempt[-1].reason == REGRESSED)
    }
    if not numbers:
        raise InputError(
            f"{record.folder}: no case that passed has metrics. A stage gives them by writing a "
            "JSON object of numbers to $NPUFLOW_METRICS. To pin failures, add --failures."
        )
    pinned = baseline.card_kinds.setdefault(record.start.card_kind, {})
    builds_only = record.start.options.get("stages") == "build"
    for name, metrics in numbers.items():
        own = (pinned.get(name, {}) if builds_only else {}) | metrics
        pinned[name] = dict(sorted(own.items()))
    return numbers
