"""What becomes of a flow run whose process on this host has gone."""

import os

import pytest

from npuflow.server.api import Api
from npuflow.server.dead_runs import PROCESS_LABEL, end_dead_runs, process_label

pytestmark = pytest.mark.slow

FLOW = "dead-runs"


def dead_run(server, state):
    """Its process had our id, but began at another time."""
    flow = server.call("POST", "/flows/", {"name": FLOW})["id"]
    labels = {PROCESS_LABEL: process_label()[PROCESS_LABEL] + "0"}
    body = {"flow_id": flow, "labels": labels, "state": {"type": "RUNNING"}}
    run = server.call("POST", "/flow_runs/", body)["id"]
    set_state(server, run, state)
    return run


def set_state(server, run, state):
    server.call("POST", f"/flow_runs/{run}/set_state", {"state": {"type": state}, "force": True})


def state_of(server, run):
    return server.call("GET", f"/flow_runs/{run}")["state_type"]


def test_a_dead_run_ends_crashed_unless_someone_was_cancelling_it(server):
    runs = [dead_run(server, state) for state in ("RUNNING", "PAUSED", "CANCELLING")]
    with Api(os.environ) as api:
        end_dead_runs(api, FLOW)
    assert [state_of(server, run) for run in runs] == ["CRASHED", "CRASHED", "CANCELLED"]


def test_a_run_that_ends_just_after_it_was_listed_keeps_its_verdict(server):
    passes, fails, deleted, dead = (dead_run(server, "RUNNING") for _ in range(4))
    listed = []

    def end_them(response):
        if response.is_success and response.url.path.endswith("/flow_runs/filter") and not listed:
            listed.append(response)
            set_state(server, passes, "COMPLETED")
            set_state(server, fails, "FAILED")
            server.call("DELETE", f"/flow_runs/{deleted}")

    with Api(os.environ) as api:
        api.event_hooks["response"].append(end_them)
        end_dead_runs(api, FLOW)
    states = [state_of(server, run) for run in (passes, fails, dead)]
    assert states == ["COMPLETED", "FAILED", "CRASHED"]
