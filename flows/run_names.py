"""A flow run is named after its suite, its kind and its commit, unless someone has named it."""

from collections.abc import Mapping
from typing import Any

from npuflow.server.api import Api

FLOW_NAME = "npuflow"
NAME_LABEL = "npuflow.name"
"""The name that we gave the run last. Any other name that is not random was typed."""


def name_run(api: Api, flow_run: Mapping[str, Any], *words: str | None) -> None:
    name, now = " ".join(dict.fromkeys(filter(None, words))), flow_run["name"]
    if name != now and ((flow_run["labels"] or {}).get(NAME_LABEL) == now or is_random_name(now)):
        api.patch(f"/flow_runs/{flow_run['id']}/labels", json={NAME_LABEL: name})
        api.patch(f"/flow_runs/{flow_run['id']}", json={"name": name})


def name_unstarted_runs(api: Api) -> None:
    """No flow has run for these. A deployment's first tag is the name of its suite."""
    ours = {"flows": {"name": {"any_": [FLOW_NAME]}}}
    unstarted = {"start_time": {"is_null_": True}}
    waiting = ours | {"flow_runs": unstarted, "sort": "EXPECTED_START_TIME_DESC"}
    runs = [
        run
        for run in api.post("/flow_runs/filter", json=waiting).json()
        if is_random_name(run["name"])
    ]
    for deployment in api.post("/deployments/filter", json=ours).json() if runs else ():
        for run in runs:
            if run["deployment_id"] == deployment["id"]:
                name_run(api, run, *deployment["tags"][:1], deployment["name"])


def is_random_name(name: str) -> bool:
    """Whether Prefect made up this name. It does not say, so we know its words."""
    from coolname.data import config

    first, _, second = name.partition("-")
    lists: dict[str, Any] = config
    return all(
        any(word in lists[each].get("words", ()) for each in lists[kind]["lists"])
        for word, kind in ((first, "adj_any"), (second, "subj"))
    )
