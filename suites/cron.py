"""Check a cron line without Prefect, so that a fault in a suite file is shown at its line."""

import calendar
import re

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_WEEKDAYS = "sun mon tue wed thu fri sat".split()  # noqa: SIM905
_FIELDS = (
    ("minute", range(60), ()),
    ("hour", range(24), ()),
    ("day", range(1, 32), ("l",)),
    ("month", range(1, 13), _MONTHS),
    ("weekday", range(8), _WEEKDAYS),
)
_NICKNAMES = ("@yearly", "@annually", "@monthly", "@weekly", "@daily", "@midnight", "@hourly")
_ITEM = re.compile(r"(?:[*?]|(\w{1,9})(?:-(\w{1,9}))?)(?:/0*[1-9]\d{0,8}|#[1-5])?", re.ASCII)
_A_LEAP_YEAR = 2000


def checked_cron(text: str) -> str:
    """`text`, stripped. Raises ValueError, which says what is wrong with it."""
    text = text.strip()
    fields = text.lower().split()
    if text in _NICKNAMES:
        return text
    if len(fields) != len(_FIELDS):
        raise ValueError(f'"{text}" is not a cron line. Write five fields, as in "0 2 * * *".')
    for field, (unit, numbers, words) in zip(fields, _FIELDS, strict=True):
        for item in field.split(","):
            parts = _ITEM.fullmatch(item.removeprefix("l") if unit == "weekday" else item)
            ends = [end for end in parts.groups() if end] if parts else [item]
            if not parts or not all(int(e) in numbers if e.isdigit() else e in words for e in ends):
                raise ValueError(
                    f'"{text}" has the {unit} "{item}". Write one from {numbers[0]} to '
                    f"{numbers[-1]}. The fields are minute, hour, day, month and weekday."
                )
    _, _, day, month, weekday = fields
    month = str(_MONTHS.index(month) + 1) if month in _MONTHS else month
    is_one_date = day.isdigit() and month.isdigit() and weekday in "*?"
    if is_one_date and int(day) > calendar.monthrange(_A_LEAP_YEAR, int(month))[1]:
        raise ValueError(f'"{text}" names a date that never comes. Change its day or its month.')
    return text
