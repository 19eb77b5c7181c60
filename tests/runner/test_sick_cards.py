"""The case or the card?"""

import signal

import pytest
from bad_nights import arguments, case, finish, junit_of, outcomes, ran, report_of
from commands import background, eventually, results_of
from fake_smi import FakeSmi
from process_marks import is_alive, planted
from signals import send

pytestmark = pytest.mark.slow

NOT_ON_1 = '[ "$NPUFLOW_CARD" != 1 ]'


def many(count, then, **keys):
    return [case(f"c{number:02}", then, **keys) for number in range(count)]


def quarantined(folder):
    return {entry["card"]: entry for entry in report_of(folder)["benched_cards"]}


def test_a_card_that_fails_every_case_at_once_is_quarantined_early_and_blamed(tmp_path):
    cases = many(30, f"{NOT_ON_1} && sleep 0.1")
    done = finish(*arguments(tmp_path, cases, "0,1,2"), exit_code=0)
    victims = {name for name, card in ran(tmp_path) if card == "1"}
    assert len(victims) == 3 and set(outcomes(tmp_path).values()) == {"passed"}
    assert (
        list(quarantined(tmp_path)) == ["1"]
        and set(quarantined(tmp_path)["1"]["victims"]) == victims
    )
    assert all(results_of(tmp_path)[v]["earlier_attempts"][0]["blamed_card"] for v in victims)
    assert "Card 1 was quarantined" in done.stdout


# No limit is short enough for a hang and long enough for a sound case on every machine.
TIME_IS_UP_AT_ITS_FIRST_OUTPUT = """
from npuflow.processes.supervised import Supervised
read = Supervised.read
def read_and_time_out(self):
    read(self)
    if self.rc is None and not self.at_eof:
        self.set_timeout(0)
Supervised.read = read_and_time_out
"""


def test_a_hang_has_the_card_probed_and_the_probe_quarantines_it(tmp_path):
    cases = many(6, f"{NOT_ON_1} || {{ echo hanging; sleep 300; }}")
    environ = planted(tmp_path / "planted", TIME_IS_UP_AT_ITS_FIRST_OUTPUT)
    finish(*arguments(tmp_path, cases, "0,1", probe=NOT_ON_1), exit_code=0, env=environ)
    assert [card for _, card in ran(tmp_path)].count("1") == 1
    assert "probe failed" in quarantined(tmp_path)["1"]["reason"]


def test_the_health_query_quarantines_at_the_start_and_midway_and_a_group_moves_whole(tmp_path):
    smi = FakeSmi(tmp_path / "smi", cards=[4, 5, 6, 7])
    smi.set_health(7, "Alarm")
    health = f"{smi.folder}/health/$NPUFLOW_CARD"
    ids = '[ "$ASCEND_RT_VISIBLE_DEVICES" = $((NPUFLOW_CARD - 4)) ]'
    cases = many(7, f"{ids} && [ ! -e {health} ]", group="g")
    cases[1]["run"] += f" && echo Critical > {health}"
    args = arguments(tmp_path, cases, "4,5,6,7", device="ascend")
    finish(*args, exit_code=0, env=smi.environ())
    runs = ran(tmp_path)
    first, last = runs[0][1], runs[-1][1]
    assert set(quarantined(tmp_path)) == {"7", first} and {card for _, card in runs} == {
        first,
        last,
    }
    assert [name for name, card in runs if card == last] == [each["name"] for each in cases[2:]]
    assert set(outcomes(tmp_path).values()) == {"passed"}


def test_with_no_healthy_card_left_the_exit_is_3_and_a_resume_takes_the_fixed_cards(tmp_path):
    cases = [case("first", "touch sick"), *many(4, "[ ! -e sick ]", needs=["first"])]
    args = arguments(tmp_path, cases, "0,1", probe="[ ! -e sick ]")
    assert "no healthy card is left" in finish(*args, exit_code=3).stdout
    assert sorted(outcomes(tmp_path).values()) == ["not_run"] * 4 + ["passed"]
    assert junit_of(tmp_path)["c00"].find("error") is not None
    (tmp_path / "sick").unlink()
    finish(*args, "--resume", exit_code=0)
    assert set(outcomes(tmp_path).values()) == {"passed"}


def test_a_commit_that_breaks_every_case_quarantines_no_card_even_with_a_misspelt_probe(tmp_path):
    done = finish(*arguments(tmp_path, many(20, "false"), "0,1,2", probe="./absent"), exit_code=1)
    assert set(outcomes(tmp_path).values()) == {"failed"} and not quarantined(tmp_path)
    assert "The probe could not run" in done.stdout


def test_a_run_that_is_stopped_during_a_probe_leaves_the_verdict_to_its_resume(tmp_path):
    probe = "test -e probing && exit 1; touch probing; sleep 300"
    args = arguments(tmp_path, [case("victim", "[ -e probing ]")], "0,1", probe=probe)
    with background(*args) as runner:
        eventually((tmp_path / "probing").exists)
        send(runner, signal.SIGTERM)
        assert runner.wait() == 143
    assert outcomes(tmp_path) == {"victim": "not_run"}
    finish(*args, "--resume", exit_code=0)
    assert outcomes(tmp_path) == {"victim": "passed"} and len(quarantined(tmp_path)) == 1


TIME_PASSES_ONCE_THE_TOOL_HANGS = """
import os, types
from npuflow.devices import vendor_tool
def now():
    return float("inf") if os.path.exists({hung!r}) and os.path.getsize({hung!r}) else 0
vendor_tool.Clock = lambda: types.SimpleNamespace(now=now)
"""


def test_a_health_query_that_hangs_is_ended_and_convicts_no_card(tmp_path):
    smi = FakeSmi(tmp_path / "smi", cards=1)
    cases = [case("bad", f"touch {smi.folder}/hang; false")]
    args = arguments(tmp_path, cases, device="ascend")
    clock = TIME_PASSES_ONCE_THE_TOOL_HANGS.format(hung=str(smi.folder / "hung"))
    finish(*args, exit_code=1, env=planted(tmp_path / "planted", clock) | smi.environ())
    assert outcomes(tmp_path) == {"bad": "failed"} and not quarantined(tmp_path)
    assert not any(is_alive(int(pid)) for pid in (smi.folder / "hung").read_text().split())
