"""What the reports say of the time in which the cards really worked, and of their memory."""

import json
from dataclasses import replace

import pytest
from staged_runs import sampled_run

from npuflow.records.events import SlotChanged, SlotState
from npuflow.reports.explanation import explain, summary_lines
from npuflow.reports.writer import write_reports


def savings(run):
    return {advice.change: advice.saves_s for advice in explain(run.record()).advice}


def test_the_time_worked_stands_beside_the_time_held_and_each_case_has_its_memory(tmp_path):
    run = sampled_run(tmp_path, slots=1, busy=0.25)
    run.add(SlotChanged(at_s=0, card="0", slot=0, state=SlotState.HELD)).finish(at_s=200)
    lines = summary_lines(write_reports(run.record()))
    assert (
        "The cards really worked for 1 min 30 s of the 6 min that they were held (25%). "
        "tests/test_gemm.py::test_gemm[5] took the most of a card: 3.0 GiB."
    ) in lines
    report = json.loads((tmp_path / "report.json").read_text())
    cards = [(card["held_s"], card["worked_s"]) for card in report["health"]["cards"]]
    assert cards == [(200, 50), (160, 40)]
    assert {result["device_memory_bytes"] / 2**30 for result in report["results"]} == {2, 3}
    assert "memory in use" in (tmp_path / "timeline.svg").read_text()


def test_a_mostly_idle_card_is_to_be_shared_and_not_joined_by_another(tmp_path):
    assert savings(sampled_run(tmp_path, slots=1, busy=0.25)) == {"share_cards": 120}


def test_the_gain_of_sharing_is_limited_by_the_memory_that_the_cases_took(tmp_path):
    assert savings(sampled_run(tmp_path, 1, busy=0.1, peak_gib=30))["share_cards"] == 80


@pytest.mark.parametrize(
    "facts", [{"busy": 0.8}, {"busy": None}, {"busy": 0.1, "peak_gib": 70}], ids=str
)
def test_a_card_that_is_busy_or_silent_or_full_is_not_to_be_shared(tmp_path, facts):
    found = savings(sampled_run(tmp_path, slots=1, **facts))
    assert "share_cards" not in found and "cards" in found


def test_slots_that_an_adapting_run_never_opened_are_not_idle_time(tmp_path):
    run = sampled_run(tmp_path, slots=4, busy=0.1)
    run.start = replace(run.start, pools=replace(run.start.pools, slots=32, slots_adapt=True))
    run.add(SlotChanged(at_s=0, card="1", slot=20, state=SlotState.STARTING))
    explanation = explain(run.record())
    assert len(explanation.lanes) == 8 and explanation.health.pools["cards"].utilization == 1


def test_a_few_samples_give_the_memory_but_no_time_worked(tmp_path):
    explanation = explain(sampled_run(tmp_path, slots=1, busy=0.1, size=2).record())
    assert [(card.worked_s, card.peak_bytes) for card in explanation.device.cards] == [
        (None, 2 * 2**30)
    ] * 2
    assert "really worked" not in " ".join(summary_lines(explanation))
