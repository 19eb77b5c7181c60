"""Lengths of time that an environment variable can override."""

import math
from collections.abc import Mapping

from npuflow.suites.errors import InputError


def seconds_from(environ: Mapping[str, str], name: str, default_s: float) -> float:
    text = environ.get(name, "").strip()
    try:
        seconds = float(text or default_s)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= 86_400:
        raise InputError(
            f"{name} is {text!r}. Give a number of seconds up to a day, such as {default_s:g}."
        )
    return seconds
