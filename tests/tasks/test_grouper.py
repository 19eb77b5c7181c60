from datetime import UTC, datetime
from pathlib import Path

from npuflow.records.events import (
    BatchPassed,
    CasesAdded,
    Replanned,
    RunStarted,
    StageEnded,
    StageStarted,
)
from npuflow.records.outcomes import Ending
from npuflow.records.planned import PlannedBatch, PlannedCase
from npuflow.records.record import Record
from npuflow.runner.flow.outline import follow_message
from npuflow.scheduling.workload import Pools
from npuflow.suites.case import Stage
from npuflow.tasks.grouper import StageGrouper
from npuflow.tasks.windows import WindowGrouper


def planned(name, **keys):
    return PlannedCase(name, (Stage.RUN,), **keys)


def ran(name, ending=Ending.PASSED, card="0", at_s=1):
    which = {"case": name, "stage": Stage.RUN, "attempt": 1}
    yield StageStarted(at_s=at_s, log="logs/a.log", card=card, **which)
    yield StageEnded(at_s=at_s + 1, ending=ending, steps=(), **which)


def passed(*names, at_s=1):
    times = {"starts_s": (at_s,) * len(names), "durations_s": (0,) * len(names)}
    return BatchPassed(at_s=at_s, card="0", slot=0, cases=names, **times)


def record_of(cases, **keys):
    names = ("run_id", "suite", "suite_path", "fingerprint", "host", "device", "card_kind")
    start = RunStarted(
        **dict.fromkeys(names, "x"),
        started_at=datetime(2030, 1, 1, tzinfo=UTC),
        host_memory_bytes=0,
        cards=("0", "1"),
        pools=Pools(1, 2),
        schedule="default",
        cases=tuple(cases),
        order=tuple(case.id for case in cases),
        **keys,
    )
    return Record(Path("out"), start)


def grouped(cases, events, **keys):
    record = record_of(cases, **keys)
    grouper = StageGrouper(follow_message(record), record.folder, record)
    for event in events:
        grouper.hear(event)
    grouper.close()
    return {group.name: group for group in grouper.take_new()}


def test_cases_that_are_added_during_the_run_get_tasks_and_edges():
    added = (planned("one", needs=("lib",)), planned("wide", needs=("lib",), cards=2))
    groups = grouped(
        [planned("lib"), planned("tests", needs=("lib",)), planned("last", needs=("tests",))],
        [
            *ran("lib"),
            CasesAdded(at_s=2, placeholder="tests", cases=added),
            *ran("one"),
            *ran("wide", card="0,1"),
            *ran("last"),
        ],
    )
    lib, one, wide, last = groups.values()
    assert (one.upstream, last.upstream) == ({lib.id}, {one.id, wide.id})
    assert wide.tags == {"run", "card 0", "card 1"}
    assert len({group.key for group in groups.values()}) == 4
    assert not any(group.interrupted for group in groups.values())


def test_a_failure_carries_what_the_history_knows_of_it():
    case = planned("a", last_status="FAIL", failing_since="1" * 40, last_good="2" * 40)
    (failure,) = grouped([case], ran("a", Ending.FAILED))["run a"].failures
    assert "111111" in failure.history and "222222" in failure.history


def test_a_stage_that_ran_before_the_batches_were_known_is_still_in_its_batch():
    final = Replanned(at_s=2, order=("a", "b"), batches=(PlannedBatch(("a", "b"), True, "x"),))
    events = [*ran("a"), final, *ran("b")]
    groups = grouped([planned("a"), planned("b")], events, awaits_batches=True)
    assert {name: group.cases for name, group in groups.items()} == {"run a and 1 more": {"a", "b"}}


def test_a_run_that_is_killed_before_its_batches_are_known_still_gets_its_tasks():
    assert list(grouped([planned("a"), planned("b")], ran("a"), awaits_batches=True)) == ["run a"]


def test_passes_that_are_one_event_are_one_task_and_leave_their_planned_batch():
    cases = [*map(planned, "abc"), planned("last", needs=("c",))]
    batches = (PlannedBatch(("a", "b", "c"), True, "x"),)
    groups = grouped(cases, [*ran("a"), passed("b", "c"), *ran("last")], batches=batches)
    assert list(groups) == ["run a", "run 2 cases on card 0", "run last"]
    assert groups["run last"].upstream == {groups["run 2 cases on card 0"].id}
    assert not any(group.interrupted for group in groups.values())


def test_a_night_of_a_large_suite_has_few_tasks_which_hold_every_stage_and_failure():
    grouper, groups = WindowGrouper(follow_message(record_of([])), Path("out")), []
    for second in range(0, 30_000, 3):
        ending = Ending.FAILED if second == 6000 else Ending.PASSED
        for event in (*ran(f"c{second}", ending, "1", second), passed("a", "b", at_s=second + 2)):
            grouper.hear(event)
        groups += grouper.take_new()
    assert sum(not group.over.is_set() for group in groups) <= 4
    grouper.close()
    assert len({group.key for group in groups}) == len(groups) < 200
    assert sum(group.size for group in groups) == 30_000
    assert [each.ended.case for group in groups for each in group.failures] == ["c6000"]
    assert not any(group.interrupted for group in groups)
