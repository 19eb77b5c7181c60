"""A case that calls npuflow itself."""

import shlex
from contextlib import closing

import pytest
from bad_nights import arguments, case, finish, ran
from commands import NPUFLOW

from npuflow.devices.discovery import find_cards
from npuflow.devices.locks import CardLock
from npuflow.runner.cards.slots import card_locks

pytestmark = pytest.mark.slow


def call(*args):
    return shlex.join([NPUFLOW, *map(str, args)])


def test_inner_runs_use_the_card_and_the_names_of_their_case_and_take_turns(tmp_path):
    alone = f"mkdir {tmp_path}/on && sleep 0.2 && rmdir {tmp_path}/on"
    inner = [call(*arguments(tmp_path / n, [case("inner", alone, locks=["port"])])) for n in "ab"]
    outer = case("outer", f"{inner[0]} & {inner[1]} && wait $!", locks=["port"], timeout=60)
    finish(*arguments(tmp_path / "outer", [outer]), exit_code=0)
    assert ran(tmp_path / "a") == ran(tmp_path / "b") == [("inner", "0")]


def test_an_inner_run_in_the_folder_of_the_outer_is_refused_at_once(tmp_path):
    again = call("run", tmp_path, "--no-prefect", "--results", tmp_path / "again")
    outer = case("outer", f"{again} 2> said || code=$?; [ $code = 2 ]", timeout=60)
    finish(*arguments(tmp_path, [outer]), exit_code=0)
    assert "in use by the run that started this one" in (tmp_path / "said").read_text()


def test_the_variable_alone_lets_nobody_past_the_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUFLOW_CARD", "0")
    with closing(CardLock("host-0", 0, 1, 0, "another run")) as holder:
        assert holder.try_acquire()
        ((_, lock),) = card_locks(find_cards("host", ["0"], environ={}).cards, 1, 0, "ours")
        with closing(lock):
            assert not lock.try_acquire()
