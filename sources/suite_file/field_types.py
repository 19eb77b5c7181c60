"""The kinds of value in a suite file: how each is read, and how editors are told to check it.

Every scalar arrives as text. An editor parses YAML the usual way and sees `007` as a number, so
the JSON Schema of text allows numbers and truth values too.
"""

import re
import zoneinfo
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, PlainSerializer, PlainValidator, confloat, conint

from npuflow.sources.suite_file.document import Null
from npuflow.suites.case import ALL_CARDS, MetricRule, Timeout
from npuflow.suites.cron import checked_cron
from npuflow.suites.limits import MAX_NAME_CHARS
from npuflow.suites.messages import did_you_mean
from npuflow.suites.quantities import parse_bytes, parse_seconds

_T = TypeVar("_T")

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DEVICES = ("auto", "ascend", "cuda", "rocm", "host")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
_RULE = "{better: lower, tolerance: 5%}"
_MAX_CARDS = 1024
_MIN_SHARE = 0.01


class ItemError(ValueError):
    """A fault in one item of a list or mapping, whose own line is the one to show."""

    def __init__(self, key: str | int, message: str) -> None:
        super().__init__(message)
        self.key = key


class Globs(tuple[str, ...]):
    """An axis of a matrix whose values are the files that match these patterns."""


def _text(value: Any) -> str:
    if not isinstance(value, str):
        found = "a list" if isinstance(value, list) else "a mapping"
        raise ValueError(f'expected text, found {found}. Quote text that holds ": " or brackets.')
    if "\0" in value:
        raise ValueError("holds a NUL character, which no command can be given. Remove it.")
    return str(value)


def _filled(value: Any) -> str:
    text = _text(value)
    if not text or text.isspace():
        raise ValueError("is empty. Give it a value, or remove it.")
    return text


def printable_value(value: Any) -> str:
    text = _text(value)
    if found := _UNPRINTABLE.search(text):
        raise ValueError(f"holds the unprintable character {found[0]!r}. Remove it.")
    if len(text) > MAX_NAME_CHARS:
        raise ValueError(f"passes the limit of {MAX_NAME_CHARS:,} characters. Shorten it.")
    return text


def _name(value: Any) -> str:
    return printable_value(_filled(value))


def _optional(read: Callable[[Any], _T]) -> Callable[[Any], _T | None]:
    return lambda value: None if isinstance(value, Null) else read(value)


def _one_or_many(read: Callable[[Any], _T]) -> Callable[[Any], tuple[_T, ...]]:
    def read_all(value: Any) -> tuple[_T, ...]:
        if not isinstance(value, list):
            return () if isinstance(value, Null) else (read(value),)
        items: list[_T] = []
        try:
            for item in value:
                items.append(read(item))
        except ValueError as error:
            raise ItemError(len(items), str(error)) from None
        return tuple(items)

    return read_all


def _mapping(
    read_key: Callable[[Any], str], read: Callable[[Any], _T], example: str
) -> Callable[[Any], dict[str, _T]]:
    def read_all(value: Any) -> dict[str, _T]:
        if isinstance(value, Null):
            return {}
        if not isinstance(value, dict):
            raise ValueError(f"expected a mapping, such as {example}.")
        items = {}
        for key, item in value.items():
            try:
                items[read_key(key)] = read(item)
            except ValueError as error:
                raise ItemError(key, f'"{key}": {error}') from None
        return items

    return read_all


def _variable(name: str) -> str:
    if not _VARIABLE.fullmatch(name):
        raise ValueError("cannot name a shell variable. Use letters, digits and _.")
    return str(name)


def _axis(value: Any) -> tuple[str, ...]:
    values = _one_or_many(printable_value)(value)
    if not values:
        raise ValueError("has no values, so there would be no cases. List at least one.")
    return values


def _axis_or_glob(value: Any) -> tuple[str, ...]:
    if not isinstance(value, dict):
        return _axis(value)
    if value.keys() != {"glob"}:
        raise ValueError('expected a list of values, or files as in {glob: "examples/*.py"}.')
    return Globs(map(_filled, _axis(value["glob"])))


def parse_flag(value: Any) -> bool:
    if (word := _text(value).lower()) not in _TRUTH:
        raise ValueError(f'"{value}" is neither true nor false. Write one of those.')
    return _TRUTH[word]


def _reason(value: Any) -> str | None:
    text = _filled(value).strip()
    truth = _TRUTH.get(text.lower())
    if truth:
        raise ValueError(f'write the reason in place of "{text}"; the reports show it.')
    return None if truth is False or isinstance(value, Null) else text


def _timeout(value: Any) -> Timeout:
    word = _filled(value).strip().lower()
    if word == "auto":
        return "auto"
    if word == "none" or isinstance(value, Null):
        return None
    try:
        return parse_seconds(value)
    except ValueError as error:
        raise ValueError(f"{error} It can also be auto, or none for no limit.") from None


def _whole(what: str, least: int, most: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        number = re.fullmatch(r"([0-9]{1,3})(\.0+)?", _text(value))
        if not number or not least <= int(number[1]) <= most:
            raise ValueError(f'"{value}" is not {what}. Write a number from {least} to {most}.')
        return int(number[1])

    return read


def _device(value: Any) -> str | None:
    if (word := _text(value).lower()) not in _DEVICES:
        fix = did_you_mean(word, _DEVICES) or f"Write one of {', '.join(_DEVICES)}."
        raise ValueError(f'"{value}" is no kind of card. {fix}')
    return None if word == "auto" else word


def _marker(value: Any) -> str:
    try:
        pattern = re.compile(_filled(value), re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        fix = "Put a backslash before a sign that stands for itself."
        raise ValueError(f'"{value}" is not a regular expression: {error}. {fix}') from None
    if pattern.search(""):
        raise ValueError(f'"{value}" matches empty output too. Make it more exact.')
    return pattern.pattern


def _timezone(value: Any) -> str:
    try:
        return zoneinfo.ZoneInfo(_text(value)).key
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        fix = did_you_mean(_text(value), zoneinfo.available_timezones())
        fix = fix or "Write one such as Europe/Zurich or UTC."
        raise ValueError(f'"{value}" is not a time zone. {fix}') from None


def _version(value: Any) -> int:
    if not (number := re.fullmatch(r"([12])(\.0+)?", _text(value))):
        raise ValueError(f'this npuflow reads versions 1 and 2, not "{value}". Upgrade npuflow.')
    return int(number[1])


def parse_cards(value: Any) -> float:
    """0, a share such as 0.25, 1/4 or 25%, a whole number, or `all`."""
    text = _filled(value).strip().lower()
    if text == "all":
        return ALL_CARDS
    count = _fraction(text)
    if count is None or count > _MAX_CARDS or (count > 1 and count % 1) or 0 < count < _MIN_SHARE:
        raise ValueError(
            f'"{value}" is not a number of cards. Write a whole number up to {_MAX_CARDS}, a share '
            f"from {_MIN_SHARE} such as 0.25, 0 for no card, or all."
        )
    return count if count % 1 else int(count)


def _fraction(text: str) -> float | None:
    number = r"([0-9]{0,9}\.?[0-9]{1,20})"
    if not (parts := re.fullmatch(rf"{number} *(?:(%)|/ *([1-9][0-9]{{0,8}}))?", text)):
        return None
    return float(parts[1]) / (100 if parts[2] else int(parts[3] or 1))


def _tag(value: Any) -> str:
    if re.search(r"[\s(),]", text := _name(value)) or text.lower() in ("and", "or", "not"):
        raise ValueError(
            f'"{value}" is not one word that --tag can name. List tags as in [comm, slow].'
        )
    return text


def _metric_rule(rule: Any) -> MetricRule:
    if not isinstance(rule, dict) or rule.keys() != {"better", "tolerance"}:
        raise ValueError(f"needs exactly two keys, as in {_RULE}.")
    better, written = _text(rule["better"]).lower(), _text(rule["tolerance"]).strip()
    if better not in ("lower", "higher"):
        raise ValueError(f'better is "{better}". Write lower or higher.')
    tolerance = _fraction(written)
    # A bare 5 could mean 5% or five times the baseline.
    if tolerance is None or (tolerance >= 1 and not written.endswith("%")):
        raise ValueError(f'write the tolerance "{written}" as 5% or 0.05.')
    return MetricRule("lower" if better == "lower" else "higher", tolerance)


def _exclusion(value: Any) -> dict[str, tuple[str, ...]]:
    if not (values := _mapping(_variable, _axis, "{dtype: bf16, n: 64}")(value)):
        raise ValueError("is empty, so it would remove every case. Name a variable of the matrix.")
    return values


class _Rule(BaseModel, extra="forbid", defer_build=True):
    better: Literal["lower", "higher"]
    tolerance: str | float


# What editors are told to accept. Pydantic writes the JSON Schema of each.
_Scalar = str | float | bool
_Scalars = _Scalar | list[_Scalar | None] | None
_Duration = Annotated[str, Field(pattern=r"^([Aa]uto|AUTO|[Nn]one|NONE|[0-9.][0-9A-Za-z. ]*)$")]
_Bytes = Annotated[str, Field(pattern=r"^[0-9.]+ *([KMGTkmgt][Ii]?)?[Bb]?$")]
_Axis = _Scalar | Annotated[list[_Scalar | None], Field(min_length=1)]
_NAMED = Field(json_schema_extra={"propertyNames": {"pattern": f"^{_VARIABLE.pattern}$"}})

Name = Annotated[str, PlainValidator(_name, _Scalar)]
OptionalName = Annotated[str | None, PlainValidator(_optional(_name), _Scalar | None)]
Text = Annotated[str | None, PlainValidator(_optional(_filled), _Scalar | None)]
# Without a serializer of its own, pydantic warns when a fingerprint writes an entry's settings.
Names = Annotated[
    tuple[str, ...], PlainValidator(_one_or_many(_filled), _Scalars), PlainSerializer(list)
]
Markers = Annotated[tuple[str, ...], PlainValidator(_one_or_many(_marker), _Scalars)]
Env = Annotated[
    dict[str, str],
    PlainValidator(_mapping(_variable, _text, "{NAME: value}"), dict[str, _Scalar | None] | None),
    _NAMED,
]
Matrix = Annotated[
    dict[str, tuple[str, ...]],
    PlainValidator(
        _mapping(_variable, _axis_or_glob, "{dtype: [fp16, fp32]}"),
        dict[str, _Axis | Annotated[dict[Literal["glob"], _Axis], Field(min_length=1)]] | None,
    ),
    _NAMED,
]
Flag = Annotated[bool, PlainValidator(parse_flag, Literal[True, False, *_TRUTH])]
Reason = Annotated[str | None, PlainValidator(_reason, str | float | Literal[False] | None)]
Limit = Annotated[
    Timeout,
    PlainValidator(_timeout, confloat(gt=0) | _Duration | None),
    Field(examples=[120, "90s", "5m", "auto", "none"]),
]
Retries = Annotated[
    int | None,
    PlainValidator(_optional(_whole("a count", 0, 100)), conint(ge=0, le=100) | None),
]
Size = Annotated[
    int | None,
    PlainValidator(_optional(lambda v: parse_bytes(_text(v))), conint(ge=2**20) | _Bytes | None),
    Field(examples=["512MiB", "2GiB"]),
]
Device = Annotated[str | None, PlainValidator(_optional(_device), Literal[*_DEVICES, None])]
Cron = Annotated[str, PlainValidator(lambda value: checked_cron(_text(value)), str)]
Timezone = Annotated[str | None, PlainValidator(_optional(_timezone), str | None)]
Version = Annotated[int, PlainValidator(_version, Literal[1, 2, "1", "2"])]
Cards = Annotated[
    float, PlainValidator(parse_cards, confloat(ge=0) | str), Field(examples=[2, 0.25, 0, "all"])
]
Labels = Annotated[tuple[str, ...], PlainValidator(_one_or_many(_name), _Scalars)]
Tags = Annotated[tuple[str, ...], PlainValidator(_one_or_many(_tag), _Scalars)]
ExitCodes = Annotated[
    tuple[int, ...] | None, PlainValidator(_one_or_many(_whole("an exit code", 1, 255)), _Scalars)
]
Metrics = Annotated[
    dict[str, MetricRule],
    PlainValidator(
        _mapping(_name, _metric_rule, f"{{latency_us: {_RULE}}}"), dict[str, _Rule] | None
    ),
]
Exclusions = Annotated[
    tuple[dict[str, tuple[str, ...]], ...],
    PlainValidator(_one_or_many(_exclusion), list[dict[str, Any]] | dict[str, Any] | None),
]
