import os
import random
from uuid import uuid4

import pytest
from staged_runs import StagedRun, planned

from npuflow.flows.fleet import result_archive as archives
from npuflow.flows.fleet import result_transfer
from npuflow.flows.fleet.result_archive import pack, unpack
from npuflow.records.journal import read_record
from npuflow.records.outcomes import Ending, Outcome
from npuflow.server.api import Api
from npuflow.suites.errors import InputError


def test_an_archive_has_the_journal_and_bounded_tails_of_what_did_not_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "ALL_TAILS_BYTES", 3000)
    run = StagedRun(tmp_path, [planned(name, "r") for name in "abc"])
    run.stage("a", "run", 0, 1, output=b"fine").ended("a", 1)
    for name in "bc":
        run.stage(name, "run", 1, 2, Ending.FAILED, output=b"x" * 10**5 + b"the cause")
        run.ended(name, 2, Outcome.FAILED)
    run.finish().save()
    (tmp_path / "logs" / "prepare~.log").write_text("prepared")
    packed = pack(read_record(tmp_path))

    arrived = unpack(packed, tmp_path / "there")

    assert arrived.cases == run.record().cases
    logs = {name: arrived.folder / case.stages[0].log for name, case in arrived.cases.items()}
    assert not logs["a"].exists()
    assert logs["b"].read_text().endswith("the cause") and logs["b"].stat().st_size < 1100
    assert (arrived.folder / "logs" / "prepare~.log").read_text() == "prepared"
    with pytest.raises(InputError, match="damaged"):
        unpack(packed[:-30], tmp_path / "torn")


@pytest.mark.slow
def test_a_large_archive_crosses_the_server_whole_or_not_at_all(server):
    packed, run = random.Random(0).randbytes(10**6), uuid4()
    own = {"artifacts": {"flow_run_id": {"any_": [str(run)]}}}
    with Api(os.environ) as api:
        result_transfer.send(api, run, packed, "/results")
        parts = server.call("POST", "/artifacts/filter", own)
        assert len(parts) == 3
        server.call("DELETE", f"/artifacts/{parts[0]['id']}")
        assert result_transfer.receive(api, run) is None

        for _ in range(2):  # as after an answer that got lost
            result_transfer.send(api, run, packed, "/results")
        assert result_transfer.receive(api, run) == (packed, "/results")
    assert server.call("POST", "/artifacts/count", own) == 0


@pytest.mark.slow
def test_a_completed_shard_whose_results_are_discarded_shows_failed(server, tmp_path):
    from prefect.client.orchestration import SyncPrefectClient

    from npuflow.flows.fleet.hosts import PrefectHosts

    flow = server.call("POST", "/flows/", {"name": "discarded"})
    run = server.call(
        "POST", "/flow_runs/", {"flow_id": flow["id"], "state": {"type": "COMPLETED"}}
    )
    with SyncPrefectClient(server.url) as client:
        PrefectHosts(client, None, uuid4(), (), None, {}, tmp_path).reject(
            run["id"], "another commit"
        )
    state = server.call("GET", f"/flow_runs/{run['id']}")["state"]
    assert state["type"] == "FAILED" and "another commit" in state["message"]
