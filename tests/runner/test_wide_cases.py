"""Cases that take several cards, in one run and between runs."""

import json
import signal

import psutil
import pytest
from bad_nights import arguments, case, finish, names_run, outcomes, ran, report_of, until
from commands import background, eventually
from fake_smi import FakeSmi
from process_marks import is_alive, pid_in
from real_server import with_patience
from signals import send

from npuflow.devices.locks import CardLock, holders

EIGHT = "0,1,2,3,4,5,6,7"


def alone_on_its_cards(folder):
    """A shell command that fails if another is on one of its cards meanwhile."""
    cards = f'$(echo "$NPUFLOW_CARD" | sed "s|^|{folder}/on.|; s|,| {folder}/on.|g")'
    return f"mkdir {cards} && sleep 0.05 && rmdir {cards}"


def waits_for(folder, card):
    journal = folder / "out" / "journal.jsonl"
    *lines, _ = journal.read_text().split("\n") if journal.exists() else [""]
    states = [e["state"] for e in map(json.loads, lines) if e.get("card") == card and "state" in e]
    return states[-1:] == ["queued"]


def taken(card):
    lock = CardLock(f"host-{card}", 0, 1, 0, "the test")
    assert lock.try_acquire()
    return lock


@pytest.mark.slow
def test_the_variables_list_a_wide_cases_cards_in_ascending_order(tmp_path):
    smi = FakeSmi(tmp_path / "smi", cards=[8, 9, 10, 11])
    shown = "echo $NPUFLOW_CARD $ASCEND_RT_VISIBLE_DEVICES $ASCEND_DEVICE_ID > $NPUFLOW_CASE"
    cases = [case("all", shown, cards="all"), case("two", shown, cards=2)]
    args = arguments(tmp_path, cases, "11,9,10,8", device="ascend")
    finish(*args, exit_code=0, env=smi.environ())
    assert (tmp_path / "all").read_text() == "8,9,10,11 0,1,2,3 0\n"
    assert (tmp_path / "two").read_text() in ("8,9 0,1 0\n", "10,11 2,3 0\n")


@pytest.mark.slow
def test_two_runs_that_each_hold_half_and_want_six_of_eight_both_finish(tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    wide = [case(f"wide{n}", alone_on_its_cards(tmp_path), cards=6) for n in range(3)]
    wide = [each | {"after": ["first"]} for each in wide]
    first = [case("first", until(tmp_path / "go"), cards=4)]
    with (
        background(*arguments(folders[0], first + wide, EIGHT)) as a,
        background(*arguments(folders[1], first + wide, EIGHT)) as b,
    ):
        eventually(lambda: all(names_run(folder)[:1] == ["first"] for folder in folders))
        (tmp_path / "go").touch()
        assert (a.wait(60), b.wait(60)) == (0, 0)


@pytest.mark.slow
def test_a_run_that_gathers_keeps_its_cards_until_it_is_killed_and_names_the_holder(tmp_path):
    early, late = tmp_path / "early", tmp_path / "late"
    held = taken(3)
    with background(*arguments(early, [case("wide", cards=4)], "0,1,2,3")) as gatherer:
        eventually(lambda: waits_for(early, "3"))
        with background(*arguments(late, [case("wide", cards=3)], "0,1,2,3")) as second:
            journal = late / "out" / "journal.jsonl"
            eventually(lambda: journal.exists() and "held by the test" in journal.read_text())
            told = "Waiting for card 0, card 1, card 2, held by npuflow run early (user "
            assert told in journal.read_text() and f"process {gatherer.pid})" in journal.read_text()
            send(gatherer, signal.SIGKILL)
            assert second.wait(60) == 0
    held.close()
    assert ran(late) == [("wide", "0,1,2")]


def test_every_card_of_a_wide_case_stays_locked_while_it_outlives_all_of_npuflow(tmp_path):
    lasting = case("wide", f"echo $$ > pid; {until('go')}", cards=3)
    with background(*arguments(tmp_path, [lasting], "0,1,2")) as runner:
        pid_in(tmp_path / "pid")
        family = psutil.Process(runner.pid).children(recursive=True)
        ours = [runner.pid, *(p.pid for p in family if "npuflow.processes" in str(p.cmdline()))]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in ours:
                send(pid, number)
        eventually(lambda: not any(map(is_alive, ours)))
    try:
        assert all(holders(f"host-{card}") for card in range(3))
    finally:
        (tmp_path / "go").touch()
    eventually(lambda: not any(holders(f"host-{card}") for card in range(3)))


@pytest.mark.slow
def test_a_wide_failure_condemns_only_the_card_whose_probe_fails_and_too_few_is_exit_3(tmp_path):
    probe = 'echo "$NPUFLOW_CARD" >> probed; [ "$NPUFLOW_CARD" != 1 ]'
    cases = [case("wide", "false", cards=3), case("two", cards=2, after=["wide"])]
    cases += [case("fits", '[ "$NPUFLOW_CARD" = 0,2 ]', cards=2)]
    args = arguments(tmp_path, cases, "0,1,2", probe=probe)
    assert '"wide" needs 3 cards, and only 2 are healthy' in finish(*args, exit_code=3).stdout
    assert set((tmp_path / "probed").read_text().split()) == {"0", "1", "2"}
    assert [entry["card"] for entry in report_of(tmp_path)["benched_cards"]] == ["1"]
    assert outcomes(tmp_path) == {"wide": "not_run", "two": "not_run", "fits": "passed"}


@pytest.mark.slow
def test_a_wide_case_holds_the_prefect_limit_of_each_of_its_cards(tmp_path, server):
    def counts():
        limits = server.call("POST", "/v2/concurrency_limits/filter", {})
        return [limit["active_slots"] for limit in limits if "wide_" in limit["name"]]

    args = arguments(tmp_path, [case("wide", until("go"), cards=3)], "wide_a,wide_b,wide_c")
    args = [word for word in args if word != "--no-prefect"]
    with background(*args, env=with_patience(tmp_path)) as runner:
        eventually(lambda: names_run(tmp_path))
        assert counts() == [1, 1, 1]
        (tmp_path / "go").touch()
        assert runner.wait(120) == 0
    assert counts() == [0, 0, 0]
