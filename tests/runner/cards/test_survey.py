"""Cards that a stranger has filled, or that wait for a reset."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest
from bad_nights import arguments, case, finish, outcomes, ran, report_of
from commands import eventually
from fake_smi import FakeSmi
from process_marks import is_alive, pid_in, planted

from npuflow.devices.discovery import find_cards
from npuflow.devices.locks import CardLock
from npuflow.runner.cards import survey as module
from npuflow.runner.cards.gathering import ListingLocks
from npuflow.runner.cards.slots import card_locks, make_slots
from npuflow.runner.cards.survey import CardSurvey
from npuflow.sources.executor import Executor

# The runs of these tests wait for the tool however slow the host is.
PATIENT = "import npuflow.runner.cards.survey as m; m._PATIENCE_S, m._FREEING_S = 120, 0"


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_PATIENCE_S", 120)
    smi = FakeSmi(tmp_path / "smi", 3, "cuda")
    cards = find_cards("cuda", None, environ=smi.environ()).cards
    slots = make_slots(card_locks(cards, 1, 0, "the test"), 1, {}, (), ())
    yield SimpleNamespace(smi=smi, slots=slots, survey=CardSurvey(slots, smi.environ()))
    for slot in slots:
        slot.lock.close()


@pytest.mark.parametrize(
    ("used", "healths", "best"),
    [
        ((15_000, 0, 4_000), (), [1, 2]),
        ((15_000, 15_000, 15_000), (), [0, 1, 2]),
        ((15_000, 9_000, 0), ("OK", "OK", "Reset"), [1]),
        ((0, 0, 0), ("Remapping", "OK", "Reset"), [1]),
        ((0, 15_000, 0), ("Remapping", "OK", "Reset"), [0]),
    ],
)
def test_a_card_is_passed_over_only_for_a_better_one(host, used, healths, best):
    for card, mib in enumerate(used):
        host.smi.fill(card, mib)
    for card, health in enumerate(healths):
        host.smi.set_health(card, health)
    assert asyncio.run(host.survey.best_cards()) == best


def test_memory_that_a_run_holds_is_no_strangers(host):
    host.smi.fill(0, 15_000), host.smi.fill(1, 15_000)
    host.slots[0].executors["ours"] = 0
    with closing(CardLock(host.slots[1].card.key, 0, 1, 0, "another run")) as other:
        assert other.try_acquire()
        assert asyncio.run(host.survey.best_cards()) == [0, 1, 2]


def test_memory_that_the_driver_frees_a_moment_later_convicts_no_card(host, monkeypatch):
    async def freed_meanwhile(_):
        host.smi.fill(0, 0)

    monkeypatch.setattr(asyncio, "sleep", freed_meanwhile)
    host.smi.fill(0, 15_000)
    assert asyncio.run(host.survey.fault_now(0)) is None
    assert sum("memory.free" in call for call in host.smi.calls) == 2


def test_a_query_that_began_during_a_case_does_not_answer_for_its_failure(host, monkeypatch):
    monkeypatch.setattr(module, "_FREEING_S", 0)
    host.smi.fill(0, 15_000)

    async def main():
        host.slots[0].executors["ours"] = 1
        host.survey.measure()
        await asyncio.sleep(0)
        host.slots[0].executors.clear()
        return await host.survey.fault_now(0)

    assert "another program" in asyncio.run(main())


def test_the_memory_of_a_worker_that_lives_on_convicts_no_card(host, monkeypatch):
    monkeypatch.setattr(module, "_FREEING_S", 0)
    host.smi.fill(1, 15_000)
    host.slots[1].executors[Executor()] = 0
    host.slots[0].supervisor.running[1] = SimpleNamespace(fds=host.slots[1].fds)  # on both cards
    assert asyncio.run(host.survey.fault_now(1)) is None and host.slots[1].executors


def test_a_query_for_memory_that_hangs_holds_up_nothing_and_is_ended(host, monkeypatch):
    monkeypatch.setattr(module, "_PATIENCE_S", 0)
    (host.smi.folder / "hang_on_memory").touch()
    survey = CardSurvey(host.slots, host.smi.environ(NPUFLOW_SMI_TIMEOUT_S="86400"))

    async def main():
        assert await survey.best_cards() == [0, 1, 2]
        return await asyncio.to_thread(pid_in, host.smi.folder / "hung")

    tool = asyncio.run(main())
    eventually(lambda: not is_alive(tool))


def test_a_run_that_keeps_only_some_cards_judges_them_by_their_new_numbers(host):
    host.smi.set_health(0, "Reset"), host.smi.fill(2, 15_000)
    assert asyncio.run(host.survey.best_cards()) == [1]
    host.slots[1].card_number, host.slots[2].card_number = 0, 1
    host.survey.follow(host.slots[1:])
    assert asyncio.run(host.survey.best_cards()) == [0] and list(host.survey.passed_over) == [1]


def test_tests_are_listed_on_a_card_with_room(host):
    host.smi.fill(0, 15_000), host.smi.set_health(1, "Reset")
    listing = ListingLocks(host.slots, [], host.survey)
    (placement,) = asyncio.run(listing.lock_cards(print, Executor(), 1, 3))
    assert placement.env["NPUFLOW_CARD"] == "2"


def test_a_stranger_is_seen_before_tests_are_listed_on_every_card(host):
    host.smi.fill(0, 15_000)
    asyncio.run(ListingLocks(host.slots, [], host.survey).lock_cards(print, Executor(), 3, 1))
    assert list(host.survey.passed_over) == [0]


@pytest.mark.slow
def test_a_filled_card_gets_only_the_case_that_needs_every_card(tmp_path):
    smi = FakeSmi(tmp_path / "smi", 2, "cuda")
    smi.fill(0, 15_000)
    cases = [case("a"), case("b"), case("wide", cards=2), case("c"), case("d")]
    environ = smi.environ(PYTHONPATH=planted(tmp_path / "planted", PATIENT)["PYTHONPATH"])
    done = finish(*arguments(tmp_path, cases, "0,1", device="cuda"), exit_code=0, env=environ)
    assert dict(ran(tmp_path)) == {"wide": "0,1"} | dict.fromkeys("abcd", "1")
    assert "Card 0 is passed over: another program has left only 6%" in done.stdout


@pytest.mark.slow
def test_a_card_that_is_filled_during_the_run_is_blamed_in_place_of_its_case(tmp_path):
    smi = FakeSmi(tmp_path / "smi", 2, "cuda")
    once = f"if mkdir struck; then echo 15000 > {smi.folder}/used/$NPUFLOW_CARD; exit 1; fi"
    environ = smi.environ(PYTHONPATH=planted(tmp_path / "planted", PATIENT)["PYTHONPATH"])
    finish(*arguments(tmp_path, [case("a", once)], "0,1", device="cuda"), exit_code=0, env=environ)
    assert outcomes(tmp_path) == {"a": "passed"}
    assert "another program" in report_of(tmp_path)["benched_cards"][0]["reason"]


@pytest.mark.slow
def test_no_command_sees_a_card_outside_the_run_of_any_vendor_even_after_a_resume(tmp_path):
    def look(name):
        return f'echo "{name}=${{MLU_VISIBLE_DEVICES-all}}" >> seen'

    cases = [
        {"name": "kernel", **{stage: look(stage) for stage in ("build", "run", "verify")}},
        {"name": "lint", "cards": 0, "run": look("lint")},
        {"name": "cpu", "cards": 0, "run": look("cpu"), "env": {"MLU_VISIBLE_DEVICES": ""}},
    ]
    suite = arguments(tmp_path, cases, "3", device="auto", prepare=look("prepare"))
    finish(*suite, "--card-variable", "MLU_VISIBLE_DEVICES", exit_code=0)
    seen = {f"{name}=3" for name in ("prepare", "build", "run", "verify", "lint")} | {"cpu="}
    assert set((tmp_path / "seen").read_text().split()) == seen
    finish(*suite, "--resume", exit_code=0)

    (tmp_path / "seen").unlink()
    suite = arguments(tmp_path, cases[:1], "3", device="auto", card_variable="MLU_VISIBLE_DEVICES")
    finish(*suite, "--stages", "build", exit_code=0)
    assert (tmp_path / "seen").read_text() == "build=3\n"
