"""The rules by which a fleet moves a shard, on a clock that the test turns."""

from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import pytest
from staged_runs import StagedRun, planned

from npuflow.flows.fleet.hosts import HostError, ShardStatus
from npuflow.flows.fleet.monitor import FleetMonitor, FleetShard, WaitLimits
from npuflow.records.events import Stop
from npuflow.records.outcomes import Outcome
from npuflow.records.planned import Budget, Shard
from npuflow.suites.coverage import Coverage

PICKUP_S, SILENCE_S = 100, 10


def results(number, outcome=Outcome.PASSED, stop=None, **fields):
    name = "ab"[number - 1]
    own = {"shard": Shard(number, 2, ("a", "b"))} | fields
    run = StagedRun(Path(), [planned(name)], **own)
    return (run.ended(name, 1, outcome) if outcome else run).finish(stop).record()


class Fleet:
    """Shard 1 starts on host A and shard 2 on B. It stands in for Prefect too."""

    def __init__(self, spares=(), refusing=()):
        self.runs, self.statuses, self.archives, self.cancelled = {}, {}, {}, []
        self.refusing, self.rejected, self.pauses = refusing, [], []
        self.one, self.two = shards = [
            FleetShard(1, frozenset("a"), True, "A"),
            FleetShard(2, frozenset("b"), True, "B"),
        ]
        whole = StagedRun(Path(), [planned("a"), planned("b")]).start
        has_card = {"A": True, "B": True, **dict(spares)}
        self.monitor = FleetMonitor(
            whole, shards, has_card, self, WaitLimits(PICKUP_S, SILENCE_S), print
        )
        self.monitor.advance(0)

    def start(self, shard, host):
        if host in self.refusing:
            raise HostError("its deployment is gone")
        assert (shard, host) not in self.runs
        self.runs[shard, host] = run = uuid4()
        self.statuses[run] = ShardStatus()
        return run

    def look(self, run):
        return self.statuses[run]

    def collect(self, run):
        return self.archives.pop(run, None)

    def cancel_run(self, run, reason, *, wait):
        self.cancelled += [(*key, wait) for key, other in self.runs.items() if other == run]

    def set_paused(self, run, paused):
        self.pauses += [(key[0], paused) for key, other in self.runs.items() if other == run]

    def reject(self, run, reason):
        self.rejected += [key for key, other in self.runs.items() if other == run]

    def beats(self, shard, host, at_s):
        run = self.runs[shard, host]
        self.statuses[run] = replace(self.statuses[run], beat=self.statuses[run].beat + 1)
        self.monitor.advance(at_s)

    def ends(self, shard, host, record, at_s=1):
        run = self.runs[shard, host]
        self.statuses[run], self.archives[run] = ShardStatus(1, "it ended"), record
        self.monitor.advance(at_s)


def test_a_silent_shard_moves_once_a_host_is_free_and_its_late_results_do_not_count():
    fleet = Fleet()
    fleet.beats(2, "B", 1)
    for at_s in range(1, 40, 5):
        fleet.beats(1, "A", at_s)
    assert fleet.cancelled == [(2, "B", False)]
    assert (2, "A") not in fleet.runs

    fleet.ends(1, "A", results(1), 40)
    fleet.ends(2, "B", results(2, Outcome.FAILED), 41)
    assert not fleet.monitor.over
    fleet.ends(2, "A", second := results(2), 42)
    assert fleet.monitor.over and fleet.two.record is second


def test_a_shard_that_no_worker_picks_up_moves_after_the_longer_wait():
    fleet = Fleet()
    fleet.ends(1, "A", results(1))
    fleet.monitor.advance(PICKUP_S)
    assert not fleet.cancelled
    fleet.monitor.advance(PICKUP_S + 1)
    assert fleet.two.losses == ["on B, no worker started it within 100 s"]
    fleet.monitor.advance(2 * PICKUP_S)
    assert (fleet.cancelled, fleet.two.host) == ([(2, "B", False)], "A")


def test_results_that_were_sent_count_though_the_host_died_just_after():
    fleet = Fleet()
    fleet.beats(2, "B", 1)
    fleet.archives[fleet.runs[2, "B"]] = sent = results(2)
    fleet.monitor.advance(SILENCE_S + 2)
    assert fleet.two.settled and fleet.two.record is sent


@pytest.mark.parametrize(
    ("record", "moves"),
    [
        (results(2, Outcome.FAILED), False),
        (results(2, Outcome.FAILED, Stop("its runner was killed", 137)), False),
        (results(2, None, Stop("prepare failed", 1)), False),
        (None, True),
        (results(2, None, Stop("no healthy card", 3)), True),
        (results(2, commit="another"), True),
        (results(2, fingerprint="another"), True),
        (results(2, dry_run=True), True),
        (results(1), True),
    ],
)
def test_a_shard_moves_for_its_hosts_faults_and_never_for_the_suites(record, moves):
    fleet = Fleet(spares={"no card": False, "C": True})
    fleet.ends(2, "B", record)
    assert ((2, "C") in fleet.runs, fleet.two.settled) == (moves, not moves)


def test_a_shard_that_brings_hosts_down_is_given_up():
    fleet = Fleet(spares={"C": True, "D": True, "E": True}, refusing="C")
    fleet.ends(2, "B", None)
    fleet.monitor.advance(2)
    fleet.ends(2, "D", None, 3)
    assert (fleet.two.settled, fleet.two.record, len(fleet.two.losses)) == (True, None, 3)
    assert (2, "E") not in fleet.runs


def test_the_watch_ends_when_no_host_is_left():
    fleet = Fleet()
    fleet.monitor.advance(PICKUP_S + 1)
    assert fleet.monitor.over and not fleet.one.record and not fleet.two.record


def test_a_cancelled_fleet_keeps_what_is_handed_in_and_moves_nothing():
    fleet = Fleet(spares={"C": True})
    fleet.beats(1, "A", 1)
    fleet.monitor.cancel(2, grace_s=5)
    assert fleet.cancelled == [(1, "A", True), (2, "B", False)]
    fleet.ends(1, "A", partial := results(1, None, Stop("cancelled", 143)), 3)
    assert not fleet.monitor.over
    fleet.monitor.advance(7)
    assert fleet.monitor.over and fleet.one.record is partial and len(fleet.runs) == 2


def test_a_cancelled_fleet_waits_for_a_shard_that_has_started_since_it_last_looked():
    fleet = Fleet()
    fleet.statuses[fleet.runs[1, "A"]] = ShardStatus(beat=1)
    fleet.monitor.cancel(1, grace_s=5)
    assert fleet.cancelled == [(1, "A", True), (2, "B", False)]


def test_a_shard_whose_results_are_discarded_is_marked_as_failed():
    fleet = Fleet()
    fleet.ends(1, "A", results(1))
    fleet.ends(2, "B", results(2, commit="another"))
    assert fleet.rejected == [(2, "B")]


def test_a_shard_moves_only_to_a_host_with_enough_cards():
    fleet = Fleet(spares={"small": 2, "large": 4})
    fleet.two.cards = 4
    fleet.ends(2, "B", None)
    assert fleet.two.host == "large"


def test_a_pause_reaches_the_shards_that_are_still_going():
    fleet = Fleet()
    fleet.ends(1, "A", results(1))
    for paused in (False, True, False, False):
        fleet.monitor.set_paused(paused)
    assert fleet.pauses == [(2, True), (2, False)]


@pytest.mark.parametrize("left_out", [0, 1])
def test_a_shard_may_lack_only_the_cases_that_its_budget_left_out(left_out):
    fleet = Fleet()
    fleet.one.cases = frozenset("ac")
    fleet.ends(1, "A", results(1, budget=Budget(60, left_out, Coverage(2, 0, 0))))
    assert fleet.rejected == ([] if left_out else [(1, "A")])
