"""Read the events of a version 1 journal as those of the current version."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from npuflow.records.events import CaseEnded, Event, RunStarted
from npuflow.records.outcomes import Outcome


def upgraded_start(start: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had `uses_card` for `cards`, and kept the options of a resume in other fields."""
    cases = [case | {"cards": int(case.get("uses_card", True))} for case in start["cases"]]
    settings = start.get("settings", {})
    options = {name: str(settings[name]) for name in ("arch", "modes", "make_jobs") if settings}
    return start | {"cases": cases, "options": options}


def with_causes(start: RunStarted, events: Iterable[Event]) -> Iterator[Event]:
    """Version 1 named what blocked a case only in its reason, as in "prerequisite failed: lib"."""
    cases = {case.id: case for case in start.cases}
    for event in events:
        if isinstance(event, CaseEnded) and event.outcome is Outcome.BLOCKED:
            name = event.reason.partition(": ")[2]
            needs = cases[event.case].needs
            cause = next(
                (need for need in needs if need in cases and cases[need].name == name), name
            )
            event = replace(event, blocked_by=event.blocked_by or cause)
        yield event
