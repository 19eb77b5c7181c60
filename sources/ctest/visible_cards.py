"""The variables that say which cards a process sees."""

from collections.abc import Mapping, Sequence

from npuflow.devices.card import Card

Variables = Mapping[str, str | None]
"""None unsets a variable."""


def callers_cards(cards: Sequence[Card], environ: Mapping[str, str]) -> Variables:
    """What undoes the variables by which a run hides cards. The order of their numbers stays."""
    names = (name for card in cards[:1] for name in card.env if name != "CUDA_DEVICE_ORDER")
    return {name: environ.get(name) for name in names}


def shown_by(environ: Variables, cards: Sequence[Card]) -> list[str] | None:
    """The entries of the vendor's list of visible cards, if it is set."""
    names = [name for card in cards[:1] for name in card.env]
    values = map(environ.get, [name for name in names if "VISIBLE" in name] or names[:1])
    value = next((value for value in values if value is not None), None)
    if value is None:
        return None
    return [entry for entry in map(str.strip, value.split(",")) if entry not in ("", "-1")]


def with_variables(variables: Variables, argv: Sequence[str]) -> list[str]:
    if not variables:
        return list(argv)
    unset = [word for name, value in variables.items() if value is None for word in ("-u", name)]
    values = [f"{name}={value}" for name, value in variables.items() if value is not None]
    # `env` would take a path with "=" in it for one more variable.
    guard = ["/bin/sh", "-c", 'exec "$0" "$@"'] if "=" in argv[0] else []
    return ["/usr/bin/env", *unset, *values, *guard, *argv]
