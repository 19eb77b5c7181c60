import json
from dataclasses import replace
from datetime import timedelta

import pytest
from staged_runs import STARTED_AT, StagedRun, planned, play, random_cases

from npuflow.records.events import (
    CardQuarantined,
    RunResumed,
    SlotChanged,
    SlotState,
    StageStarted,
    Stop,
)
from npuflow.records.journal import read_record
from npuflow.records.outcomes import Ending, Outcome
from npuflow.records.planned import Shard
from npuflow.reports.commands import repeat_command
from npuflow.runner.results.merge import merge_folders
from npuflow.suites.errors import InputError


def shard(root, number, names, *, folder=None, count=2, whole="abc", **fields):
    folder = root / (folder or f"s{number}")
    folder.mkdir(parents=True)
    own = {"host": f"host{number}", "run_id": f"run-{number}", "commit": "c0ffee"} | fields
    own.setdefault("shard", Shard(number, count, tuple(whole)))
    return StagedRun(folder, [planned(name, "r") for name in names], **own)


def passing(run):
    for at_s, case in enumerate(run.start.cases):
        run.stage(case.id, "run", at_s, at_s + 1, card="0", output=b"ok").ended(case.id, at_s + 1)
    return run.finish()


def merged(root, *runs):
    for run in runs:
        run.save()
    merge_folders([run.folder for run in runs], root / "out", print)
    return read_record(root / "out")


def test_a_merge_keeps_every_result_and_time_of_its_shards(tmp_path):
    runs, every = [], []
    for number in (1, 2):
        cases = [replace(c, name=f"{number}{c.name}") for c in random_cases(40, number, edges=0)]
        every += (case.id for case in cases)
        (tmp_path / str(number)).mkdir()
        started_at = STARTED_AT + timedelta(seconds=5 * number)
        fields = {"host": f"h{number}", "run_id": str(number), "started_at": started_at}
        run = StagedRun(tmp_path / str(number), cases, cards="01"[:number], jobs=2, **fields)
        runs.append(play(run, number, output=b"boom %d" % number))
    for number, run in enumerate(runs, 1):
        run.start = replace(run.start, shard=Shard(number, 2, tuple(every)))

    whole = merged(tmp_path, *reversed(runs))

    assert whole.start.cards == ("h1/0", "h2/0", "h2/1")
    assert (whole.start.pools.cards, whole.start.pools.jobs, whole.exit_code) == (3, 4, 1)
    assert list(whole.cases) == every
    for number, run in enumerate(runs, 1):
        for name, own in run.record().cases.items():
            case = whole.cases[name]
            assert (case.outcome, case.case) == (own.outcome, own.case)
            shifted = [stage.end_s + 5 * (number - 1) for stage in own.stages]
            assert [stage.end_s for stage in case.stages] == pytest.approx(shifted)
            if case.status == "FAIL":
                assert (whole.folder / case.stages[-1].log).read_text() == f"boom {number}"
    health = json.loads((whole.folder / "report.json").read_text())["health"]
    assert health["lower_bound_s"] <= health["makespan_s"]
    assert all(0 < card["utilization"] <= 1 for card in health["cards"])


@pytest.mark.parametrize(
    ("names", "fields", "words"),
    [
        ("c", {"commit": "decade"}, "tested commit decade, not commit c0ffee"),
        ("c", {"commit": None}, "outside git"),
        ("c", {"fingerprint": "1"}, "defines the cases differently"),
        ("c", {"count": 3}, "one of 3 shards, not of 2"),
        ("c", {"whole": "abcd"}, 'only one of them selected "d"'),
        ("c", {"dry_run": True}, "dry run"),
        ("c", {"shard": None}, "not a shard"),
        ("c", {"shard": Shard(1, 2, tuple("abc"))}, "both shard 1/2"),
        ("bc", {}, 'More than one shard ran "b"'),
        ("cz", {}, '"z", which none selected'),
        ("", {}, 'No shard ran "c"'),
    ],
)
def test_shards_that_do_not_add_up_are_refused(tmp_path, names, fields, words):
    runs = passing(shard(tmp_path, 1, "ab")), passing(shard(tmp_path, 2, names, **fields))
    with pytest.raises(InputError, match=words):
        merged(tmp_path, *runs)
    assert not (tmp_path / "out").exists()


def test_each_case_keeps_the_path_and_the_variables_of_its_own_shard(tmp_path):
    def on_host(number, names):
        command, env = ("npuflow", "run", f"/host{number}"), {"STATE": f"/state{number}"}
        return passing(shard(tmp_path, number, names, repeat_command=command, repeat_env=env))

    whole = merged(tmp_path, on_host(1, "ab"), on_host(2, "c"))
    assert [repeat_command(whole, whole.cases[name]) for name in "ac"] == [
        "STATE=/state1 npuflow run /host1 --exact-filter a",
        "STATE=/state2 npuflow run /host2 --exact-filter c",
    ]


def test_a_missing_shard_is_red_and_its_cases_are_not_run(tmp_path):
    whole = merged(tmp_path, passing(shard(tmp_path, 1, "ab")))
    assert whole.stop == Stop("shard 2 of 2 left no results", 3)
    assert whole.cases["c"].outcome is Outcome.NOT_RUN
    assert "left no results" in (whole.folder / "junit.xml").read_text()


def test_even_an_empty_shard_must_not_be_missing(tmp_path):
    assert merged(tmp_path, passing(shard(tmp_path, 1, "abc"))).exit_code == 3


def test_a_killed_shard_is_red_though_all_its_cases_passed(tmp_path):
    killed = passing(shard(tmp_path, 2, "c"))
    killed.events.pop()
    whole = merged(tmp_path, passing(shard(tmp_path, 1, "ab")), killed)
    assert (whole.summary["PASS"], whole.exit_code) == (3, 3)
    assert "shard 2 on host2" in whole.stop.reason


def test_shards_in_which_nothing_passed_are_red_together(tmp_path):
    skipped = shard(tmp_path, 1, "a", whole="a").ended("a", 0, Outcome.SKIPPED).finish()
    assert skipped.record().exit_code == 0
    assert merged(tmp_path, skipped, shard(tmp_path, 2, "", whole="a").finish()).exit_code == 1


def test_a_resume_or_a_quarantined_card_touches_no_other_shard(tmp_path):
    steady = shard(tmp_path, 1, "ab").stage("a", "run", 0, 9, card="0").ended("a", 9)
    steady.stage("b", "run", 9, 10, card="0").ended("b", 10).finish()
    resumed = shard(tmp_path, 2, "c", cards="01").stage("c", "run", 0, None, card="0")
    resumed.add(SlotChanged(at_s=1, card="1", slot=0, state=SlotState.QUEUED))
    resumed.add(RunResumed(at_s=2, resumed_at=STARTED_AT))
    resumed.stage("c", "run", 2, 3, Ending.FAILED, card="0", attempt=2)
    resumed.add(CardQuarantined(at_s=3, card="0", reason="sick", victims=("c",)))
    resumed.stage("c", "run", 3, 4, card="1", attempt=3).ended("c", 4).finish()

    whole = merged(tmp_path, steady, resumed)

    assert (whole.exit_code, list(whole.quarantined)) == (0, ["host2/0"])
    assert whole.cases["a"].stages[0].duration_s == 9
    assert whole.cases["c"].outcome is Outcome.PASSED
    assert [(s.ending, s.end_s) for s in whole.cases["c"].stages[:1]] == [(Ending.INTERRUPTED, 2)]
    assert [(c.at_s, c.state) for c in whole.slot_changes] == [(1, "queued"), (2, "free")]


@pytest.mark.parametrize(("later_s", "cards"), [(0, ("ci/0", "ci#2/0")), (60, ("ci/0",))])
def test_hosts_of_one_name_are_one_host_only_if_they_took_turns(tmp_path, later_s, cards):
    second = shard(tmp_path, 2, "c", host="ci", started_at=STARTED_AT + timedelta(seconds=later_s))
    whole = merged(tmp_path, passing(shard(tmp_path, 1, "ab", host="ci")), passing(second))
    assert (whole.start.cards, whole.start.pools.jobs) == (cards, len(cards))


def test_no_path_or_link_in_a_shard_leads_out_of_its_folder(tmp_path):
    (tmp_path / "private").write_text("not a log")
    run = shard(tmp_path, 1, "abc", count=1)
    for case in "abc":
        run.stage(case, "run", 0, 1, Ending.FAILED, output=b"").ended(case, 1, Outcome.FAILED)
    (run.folder / "logs" / "link").symlink_to(tmp_path / "private")
    logs = {"a": "../private", "b": str(tmp_path / "private"), "c": "logs/link"}
    run.events = [
        replace(e, log=logs[e.case]) if isinstance(e, StageStarted) else e for e in run.events
    ]
    whole = merged(tmp_path, run.finish())
    assert all(case.stages[0].log.startswith("logs/shard-1/") for case in whole.failures)
    assert not any("not a log" in p.read_text() for p in whole.folder.rglob("*") if p.is_file())


def test_a_parent_folder_can_be_merged_again_and_again_into_itself(tmp_path):
    for run in (shard(tmp_path, 1, "ab"), shard(tmp_path, 2, "c")):
        passing(run).save()
    first, again = (merge_folders([tmp_path], tmp_path / "out", print).record for _ in range(2))
    assert (first.exit_code, again.exit_code, again.start.run_id) == (0, 0, first.start.run_id)
    with pytest.raises(InputError, match="would overwrite"):
        merge_folders([tmp_path / "s1", tmp_path / "s2"], tmp_path / "s2", print)
    with pytest.raises(InputError, match="typo"):
        merge_folders([tmp_path / name for name in ("s1", "s2", "typo")], tmp_path / "out", print)


def test_an_earlier_run_does_not_stand_in_for_a_shard_with_no_journal(tmp_path):
    passing(shard(tmp_path, 1, "ab")).save()
    passing(shard(tmp_path, 2, "c", folder="s2/previous")).save()
    whole = merge_folders([tmp_path / "s1", tmp_path / "s2"], tmp_path / "out", print).record
    assert whole.exit_code == 3
