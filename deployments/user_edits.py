"""Bring a deployment up to date, and keep what users have changed in Prefect's UI.

A label holds what we registered last time. Only a value of ours that differs from it is written.
"""

import json
from collections.abc import Mapping
from typing import Any

REGISTERED_LABEL = "npuflow.registered"
_LABEL_VERSION = 1
_OUR_SLUG = "npuflow"
_OF_A_SCHEDULE = ("schedule", "active", "parameters", "slug", "max_scheduled_runs")

Fields = Mapping[str, Any]


def with_edits_kept(ours: Fields, existing: Fields | None) -> dict[str, Any]:
    """The fields to register. `ours` has `parameters`, `schedule`, `description` and `tags`."""
    existing = existing or {"parameters": {}, "schedules": []}
    labels = existing.get("labels") or {}
    before = json.loads(labels.get(REGISTERED_LABEL, "{}"))
    plain = {name: ours[name] for name in ("description", "tags")}
    theirs = {name: existing.get(name) for name in plain}
    return _merged(plain, {name: before.get(name) for name in plain}, theirs) | {
        "parameters": _merged(
            ours["parameters"], before.get("parameters", {}), existing["parameters"]
        ),
        "schedules": _schedules(ours["schedule"], before, existing["schedules"]),
        "labels": labels | {REGISTERED_LABEL: json.dumps({"version": _LABEL_VERSION, **ours})},
    }


def _merged(ours: Fields, before: Fields, theirs: Fields) -> dict[str, Any]:
    changed = {name for name in (*ours, *before) if ours.get(name) != before.get(name)}
    kept = {name: value for name, value in theirs.items() if name not in changed}
    return kept | {name: value for name, value in ours.items() if name in changed}


def _schedules(ours: Fields | None, before: Fields, existing: list[Fields]) -> list[Fields]:
    schedules: list[Fields] = [{key: each.get(key) for key in _OF_A_SCHEDULE} for each in existing]
    if ours is None or ours == before.get("schedule"):
        return schedules
    own = next((each for each in schedules if each["slug"] == _OUR_SLUG), None)
    if not own and len(schedules) == 1 and not schedules[0]["slug"]:
        own = schedules[0]  # the UI may drop the slug of a schedule that it saves
    if not own:
        if any(each["schedule"].items() >= ours.items() for each in schedules):
            return schedules
        return [*schedules, {"schedule": ours, "active": True, "slug": _OUR_SLUG}]
    if "cron" in own["schedule"]:
        ours = _merged(ours, before.get("schedule") or {}, own["schedule"])
    updated = {**own, "schedule": ours, "slug": _OUR_SLUG}
    return [updated if schedule is own else schedule for schedule in schedules]
