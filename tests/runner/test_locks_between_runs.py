"""Named locks, and what happens when the lock folder is removed."""

import shutil
import signal
from contextlib import closing

import pytest
from bad_nights import arguments, case, names_run, until
from commands import background, eventually
from signals import send

from npuflow.devices.discovery import find_cards
from npuflow.devices.lock_file import lock_dir
from npuflow.devices.locks import CardLock, holders
from npuflow.devices.named_locks import HostNames
from npuflow.runner.cards.gathering import locked_for
from npuflow.suites.case import Case


@pytest.mark.slow
def test_a_case_that_waits_for_a_name_holds_no_card_and_says_who_has_it(tmp_path):
    cases = [
        case("on a card", '[ "$NPUFLOW_LOCKS" = port,file ]', locks=["port", "file"]),
        case("on the CPU", locks=["port"], cards=0),
        case("free"),
    ]
    with closing(HostNames(0, "the test")) as names:
        assert names.take(("port",))
        with background(*arguments(tmp_path, cases)) as runner:
            eventually(lambda: names_run(tmp_path))
            with closing(CardLock("host-0", 0, 1, 0, "another run")) as card:
                eventually(card.try_acquire)
            journal = tmp_path / "out" / "journal.jsonl"
            eventually(lambda: 'lock \\"port\\", held by the test' in journal.read_text())
            assert names_run(tmp_path) == ["free"]
            names.release(("port",))
            assert runner.wait(60) == 0


@pytest.mark.slow
def test_a_name_is_held_during_the_run_stage_only(tmp_path):
    steps = {
        stage: f"touch {stage}; {until(f'{stage}.go')}" for stage in ("build", "run", "verify")
    }
    cases, was_free = [{"name": "c", "locks": ["port"], **steps}], {}
    with background(*arguments(tmp_path, cases)) as runner:
        for stage in steps:
            eventually((tmp_path / stage).exists)
            with closing(HostNames(0, "the test")) as names:
                was_free[stage] = names.take(("port",))
            (tmp_path / f"{stage}.go").touch()
        assert runner.wait(60) == 0
    assert was_free == {"build": True, "run": False, "verify": True}


@pytest.mark.slow
def test_removing_the_lock_folder_frees_no_card_or_name_even_of_a_stopped_run(tmp_path):
    with background(*arguments(tmp_path, [case("c", until("go"), locks=["port"])])) as runner:
        eventually(lambda: names_run(tmp_path))
        send(runner, signal.SIGSTOP)
        shutil.rmtree(lock_dir(), ignore_errors=True)
        with (
            closing(CardLock("host-0", 0, 1, 0, "second")) as card,
            closing(HostNames(0, "second")) as names,
        ):
            assert not card.try_acquire() and not names.take(("port",))
        send(runner, signal.SIGCONT)
        assert eventually(lambda: holders("host-0"))[0].pid == runner.pid
        (tmp_path / "go").touch()
        assert runner.wait(60) == 0


def test_one_case_can_be_given_its_cards_and_names_outside_a_run(tmp_path):
    cards = find_cards("host", ["10", "9", "8", "7"], environ={}).cards
    wide = Case("c", tmp_path, cards=2, locks=("port",))
    with closing(CardLock("host-9", 0, 1, 0, "another run")) as other:
        assert other.try_acquire()
        with locked_for(wide, cards, 1, 0, print) as (given, _), closing(HostNames(0, "")) as names:
            assert [card.id for card in given] == ["8", "10"]
            assert [card.id for card in cards if holders(card.key)] == ["10", "9", "8"]
            assert not names.take(("port",))
    assert not any(holders(card.key) for card in cards)
