"""What a run learns of its cards' memory and work."""

import asyncio
from types import SimpleNamespace

import pytest
from bad_nights import arguments, case, finish
from fake_smi import FakeSmi
from process_marks import planted

from npuflow.devices.discovery import find_cards
from npuflow.processes.commands import Running
from npuflow.records.journal import read_record
from npuflow.runner.cards import sampler as module
from npuflow.runner.cards.sampler import CardSampler
from npuflow.runner.cards.slots import card_locks, make_slots
from npuflow.runner.cards.survey import CardSurvey

EAGER = "import npuflow.runner.cards.sampler as m; m.SHARED_PAUSE_S, m._REST = 0.02, 0"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Two cards, on a clock that only `pass_time` moves."""
    smi, events, clock = FakeSmi(tmp_path / "smi", 2, "cuda"), [], SimpleNamespace(now_s=0.0)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    cards = find_cards("cuda", None, environ=smi.environ()).cards
    slots = make_slots(card_locks(cards, 1, 0, "the test"), 1, {}, (), ())
    survey = CardSurvey(slots, smi.environ())
    recorder = SimpleNamespace(now_s=lambda: clock.now_s, add=lambda e, is_news: events.append(e))
    sampler = CardSampler(slots, survey, recorder)

    async def tick(seconds, step_s):
        for _ in range(seconds // step_s):
            clock.now_s += step_s
            sampler.poll()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    def pass_time(seconds, step_s=1):
        asyncio.run(tick(seconds, step_s))

    def queries():
        return sum("memory.free" in call for call in smi.calls)

    yield SimpleNamespace(**locals())
    for slot in slots:
        slot.lock.close()


def test_only_a_card_that_the_run_holds_is_written_down(host):
    host.pass_time(3)
    assert not host.queries()
    assert host.slots[1].lock.try_acquire()
    host.smi.fill(1, 700)
    host.pass_time(2)
    host.slots[1].lock.release()
    host.pass_time(3)
    seen = [(e.card, e.start_s, e.at_s, e.used_bytes >> 20, e.busy) for e in host.events]
    assert seen == [("1", 3, 4, 700, 0.15), ("1", 4, 5, 700, 0.15)]


def test_late_in_a_run_one_event_has_the_peak_of_several_samples(host):
    host.pass_time(8000, step_s=8000)
    assert host.slots[0].lock.try_acquire()
    for mib in (100, 900, 200):
        host.smi.fill(0, mib)
        host.pass_time(10)
    assert not host.events
    host.sampler.close()
    assert [event.used_bytes >> 20 for event in host.events] == [900]


def test_a_tool_that_does_not_know_is_asked_ever_more_rarely(host):
    for file in (host.smi.folder / "used").iterdir():
        file.unlink()
    assert host.slots[0].lock.try_acquire()
    host.pass_time(100)
    assert host.queries() == 6 and not host.events


def test_a_card_comes_back_once_the_stranger_has_gone(host):
    async def measure():
        await host.survey.measure()

    host.smi.fill(0, 15_000)
    asyncio.run(measure())
    assert list(host.survey.passed_over) == [0]
    host.smi.fill(0, 0)
    host.pass_time(1)
    assert not host.survey.passed_over


def test_where_the_tool_names_no_process_a_lone_command_is_charged_the_cards_growth(host):
    first, second = (Running(print, None, (), print, None) for _ in range(2))
    slot = host.slots[0]
    assert slot.lock.try_acquire()
    host.smi.fill(0, 3000)
    host.pass_time(1)
    slot.executors["ours"], slot.supervisor.running[1] = 1, first
    host.smi.fill(0, 3500)
    host.pass_time(1)
    slot.supervisor.running[2] = second
    host.smi.fill(0, 9000)
    host.pass_time(1)
    assert (first.device_bytes >> 20, second.device_bytes) == (500, 0)


@pytest.mark.slow
def test_each_stage_on_a_shared_card_gets_the_memory_of_its_own_processes(tmp_path):
    smi = FakeSmi(tmp_path / "smi", 1)
    # Once a second query has begun, the first has been counted.
    queries = f"$(grep -c '^info$' {smi.folder}/calls)"
    (tmp_path / "use.sh").write_text(f"""
        file={smi.folder}/processes/$$
        echo "$NPUFLOW_CARD $1" > $file
        [ $# = 1 ] || {{ shift; sh use.sh "$@"; }}
        enough=$(({queries} + 2))
        until [ {queries} -ge $enough ]; do sleep 0.02; done
        rm $file
    """)
    cases = [case("family", "sh use.sh 300 200"), case("small", "sh use.sh 40"), case("none")]
    environ = planted(tmp_path / "planted", EAGER) | smi.environ()
    run = arguments(tmp_path, [each | {"cards": 0.3} for each in cases], device="ascend")
    finish(*run, exit_code=0, env=environ)
    record = read_record(tmp_path / "out")
    used = {name: each.stages[0].device_memory_bytes >> 20 for name, each in record.cases.items()}
    assert used == {"family": 500, "small": 40, "none": 0}
    assert {(use.card, use.busy) for use in record.card_uses} == {("0", 0.15)}
