import os
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import ExitStack, closing
from itertools import combinations

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from signals import send

from npuflow.devices.lock_file import LockFile, LockRange, lock_dir
from npuflow.devices.locks import PATIENCE_S, CardLock, FolderLock, Ticket, holders
from npuflow.suites.errors import InputError, MachineError


class Host:
    """Real locks on one card, on a clock that the test moves."""

    def __init__(self):
        self.now_s = 1000.0
        self.locks = []

    def clock(self):
        return self.now_s

    def lock(self, priority=0, slot=0, slots=1, key="c"):
        owner = f"flow {len(self.locks)}"
        self.locks.append(CardLock(key, slot, slots, priority, owner, clock=self.clock))
        return self.locks[-1]

    def compete(self, seconds):
        """Every lock always has a run of 1 s. Gives the holders of each second."""
        held = []
        for _ in range(seconds):
            for lock in self.locks:
                if lock.held and lock.should_yield(idle=False):
                    lock.release()
                    assert not lock.try_acquire()
            held.append({n for n, lock in enumerate(self.locks) if lock.try_acquire()})
            self.now_s += 1
        return held

    def close(self):
        for lock in self.locks:
            lock.close()


@pytest.fixture
def host():
    with closing(Host()) as host:
        yield host


def test_one_holder_at_a_time_and_doctor_can_see_it(host):
    first, second = host.lock(), host.lock()
    assert first.try_acquire()
    assert not second.try_acquire()
    assert [holder.owner for holder in holders("c")] == ["flow 0"]
    first.release()
    assert holders("c") == []
    assert second.try_acquire()


def test_a_higher_priority_gets_the_next_gap(host):
    host.lock(priority=0)
    host.compete(3)
    host.lock(priority=5)
    assert host.compete(3) == [{0}, {1}, {1}]


def test_equals_take_turns_of_thirty_seconds_in_order(host):
    for _ in range(3):
        host.lock()
    assert host.compete(120) == [{n} for n in (0, 1, 2, 0) for _ in range(30)]


def test_a_lower_priority_gets_a_whole_turn_within_ten_minutes(host):
    host.lock(priority=5), host.lock(priority=5), host.lock(priority=0)
    turn = [second for second, held in enumerate(host.compete(600)) if held == {2}]
    assert turn == list(range(480, 510))


def test_scraps_of_the_card_do_not_put_off_the_whole_turn(host):
    high, _ = host.lock(priority=5), host.lock(priority=0)
    host.compete(300)
    high.release()
    assert host.locks[1].try_acquire()
    assert sum(held == {1} for held in host.compete(300)) >= 30


def test_an_idle_holder_yields_to_anyone_and_only_if_someone_waits(host):
    high, low = host.lock(priority=5), host.lock(priority=0)
    assert high.try_acquire()
    assert not high.should_yield(idle=True)
    assert not low.try_acquire()
    assert (high.should_yield(idle=True), high.should_yield(idle=False)) == (True, False)
    low.withdraw()
    assert not high.should_yield(idle=True)


def test_flows_with_different_slots_alternate_and_never_share(host):
    host.lock(slot=0, slots=2), host.lock(slot=1, slots=2), host.lock(slots=1)
    held = host.compete(125)
    assert set(map(frozenset, held)) == {frozenset({0, 1}), frozenset({2})}
    assert held.count({2}) == 60


@pytest.mark.slow
@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 2)), min_size=2, max_size=3))
def test_any_flows_exclude_each_other_and_none_starves(flows):
    with closing(Host()) as host:
        places = [(priority, slot, slots) for priority, slots in flows for slot in range(slots)]
        for place in places:
            host.lock(*place)
        held = host.compete(600)
    for together in held:
        for (_, slot, slots), (_, other, others) in combinations([places[n] for n in together], 2):
            assert slots == others
            assert slot != other
    assert set().union(*held) == set(range(len(places)))


def test_a_stopped_waiter_is_passed_over_and_keeps_its_place(host):
    holder, stopped = host.lock(), host.lock(priority=5)
    assert holder.try_acquire()
    assert not stopped.try_acquire()
    holder.release()
    assert not holder.try_acquire()
    host.now_s += 3
    assert holder.try_acquire()
    assert not holder.should_yield(idle=True)
    assert not stopped.try_acquire()
    assert holder.should_yield(idle=False)


def test_a_killed_waiter_is_gone_at_once():
    waiter = (
        "from npuflow.devices.locks import CardLock\n"
        "print(CardLock('c', 0, 1, 9, 'w', clock=lambda: 5.0).try_acquire(), flush=True); input()"
    )
    with closing(CardLock("c", 0, 1, 0, "holder", clock=lambda: 5.0)) as holder:
        assert holder.try_acquire()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", waiter], **pipes) as process:
            assert process.stdout.readline() == b"False\n"
            assert holder.should_yield(idle=False)
            send(process, signal.SIGKILL)
        assert not holder.should_yield(idle=True)


@pytest.mark.parametrize(("ending", "stays_locked"), [("close", True), ("release", False)])
def test_a_child_keeps_the_card_after_close_but_not_after_release(host, ending, stays_locked):
    first, second = host.lock(), host.lock()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=first.fds):
        assert first.try_acquire()
        getattr(first, ending)()
        assert second.try_acquire() != stays_locked
    assert second.try_acquire()


def test_the_note_reaches_the_next_holder_of_its_slot(host):
    first, second, other = host.lock(slots=2), host.lock(slots=2), host.lock(slot=1, slots=2)
    assert first.try_acquire()
    assert first.note == ""
    first.note = "a long first note"
    first.note = "lease ü"
    first.close()
    assert second.try_acquire()
    assert other.try_acquire()
    assert (second.note, other.note) == ("lease ü", "")


def test_a_lock_file_that_was_cleaned_away_still_excludes(host):
    old = host.lock()
    for path in lock_dir().iterdir():
        path.unlink()
    new = host.lock()
    assert new.try_acquire()
    assert not old.try_acquire()
    assert new.should_yield(idle=True)


def is_free_in_the_folder(key):
    """All that another container can see of the lock."""
    with closing(LockFile(f"{key}.lock")) as file:
        return LockRange(file).try_lock(0, 1)


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda folder: folder.rename(f"{folder}.old")])
def test_a_held_card_stays_held_when_its_folder_goes_and_is_then_locked_there_again(host, remove):
    holder, waiter = host.lock(), host.lock()
    assert holder.try_acquire()
    holder.note = "lease"
    remove(lock_dir())
    for _ in range(2):
        assert not (waiter.try_acquire() or host.lock(slots=2).try_acquire())
        host.now_s += 1
    holder.restore()
    assert not is_free_in_the_folder("c")
    assert ([each.owner for each in waiter.holders()], waiter.note) == (["flow 0"], "lease")
    holder.release()
    assert waiter.try_acquire()


def test_a_holder_that_finds_the_new_file_taken_yields_at_the_next_gap(host):
    holder = host.lock()
    assert holder.try_acquire()
    shutil.rmtree(lock_dir())
    with closing(LockFile("c.lock")) as file:
        assert LockRange(file).try_lock(0, 1)
        holder.restore()
        assert holder.should_yield(idle=False)


def test_a_folder_stays_locked_when_the_lock_folder_goes(tmp_path):
    with closing(FolderLock(tmp_path, "first")) as first:
        assert first.try_acquire()
        shutil.rmtree(lock_dir())
        with closing(FolderLock(tmp_path, "second")) as second:
            assert not second.try_acquire()
            first.release()
            assert second.try_acquire()


def test_runs_with_different_lock_folders_do_not_meet(host, monkeypatch, tmp_path):
    assert host.lock().try_acquire()
    monkeypatch.setenv("NPUFLOW_LOCK_DIR", str(tmp_path))
    assert host.lock().try_acquire()


def test_of_two_that_gather_the_earlier_ticket_gets_every_card(host):
    early = Ticket(host.clock)
    host.now_s += 1
    late = Ticket(host.clock)
    early_a, early_b, late_a, late_b = (host.lock(key=key) for key in "abab")
    assert early_a.try_acquire(early.since_s) and late_b.try_acquire(late.since_s)
    assert not late_a.try_acquire(late.since_s)
    host.now_s += 1
    assert not early_b.try_acquire(early.since_s)
    assert late_b.is_outranked(late.since_s) and not early_a.is_outranked(early.since_s)
    late_b.release()
    assert not late_b.try_acquire(late.since_s) and early_b.try_acquire(early.since_s)


def test_a_run_that_gathers_in_vain_lets_the_others_go_first_ever_more_rarely(host):
    ticket, start_s, renewals = Ticket(host.clock), host.now_s, set()
    for _ in range(16):
        host.now_s += PATIENCE_S + 1
        renewals.add(round((ticket.since_s - start_s) / PATIENCE_S))
    assert renewals == {0, 2, 6, 14}


def test_lock_files_are_open_to_all_whatever_the_umask(host):
    umask = os.umask(0o077)
    try:
        host.lock()
    finally:
        os.umask(umask)
    assert stat.S_IMODE(lock_dir().stat().st_mode) == 0o1777
    assert {stat.S_IMODE(path.stat().st_mode) for path in lock_dir().iterdir()} == {0o666}


@pytest.mark.parametrize("name", ["c.lock", "c.queue"])
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_in_place_of_a_lock_file_is_refused(host, tmp_path, name, link):
    (tmp_path / "precious").write_text("kept")
    lock_dir().mkdir()
    link(tmp_path / "precious", lock_dir() / name)
    with pytest.raises(MachineError, match=f"{name}: cannot use"):
        host.lock().try_acquire()
    assert (tmp_path / "precious").read_text() == "kept"


def test_the_turn_can_be_set_from_the_environment(host, monkeypatch):
    monkeypatch.setenv("NPUFLOW_TURN_S", "2")
    host.lock(), host.lock()
    assert host.compete(5) == [{0}, {0}, {1}, {1}, {0}]
    monkeypatch.setenv("NPUFLOW_TURN_S", "soon")
    with pytest.raises(InputError, match="NPUFLOW_TURN_S is 'soon'"):
        host.lock()


def test_a_folder_is_locked_by_its_real_path(tmp_path):
    (tmp_path / "suite").mkdir()
    (tmp_path / "alias").symlink_to("suite")
    with ExitStack() as stack:
        first, alias, other = (
            stack.enter_context(closing(FolderLock(tmp_path / name, f"run in {name}")))
            for name in ("suite", "alias", "other")
        )
        assert [lock.try_acquire() for lock in (first, alias, other)] == [True, False, True]
        assert alias.holder() == "run in suite"
        first.release()
        assert alias.try_acquire()
    assert list((tmp_path / "suite").iterdir()) == []
