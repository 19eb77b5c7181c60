import random
import shutil
import subprocess
from contextlib import ExitStack, closing

import psutil
import pytest

from npuflow.devices.lock_file import lock_dir
from npuflow.devices.named_locks import HostNames


@pytest.fixture
def runs():
    with ExitStack() as stack:
        yield [stack.enter_context(closing(HostNames(0, f"run {n}"))) for n in range(3)]


def test_names_are_taken_all_or_none_and_any_text_is_a_name(runs):
    first, second, third = runs
    assert first.take(("../port 矩",))
    assert not second.take(("!a", "../port 矩"))
    assert third.take(("!a",))
    ((what, lock),) = second.waits()
    assert (what, lock.holders()[0].owner) == ('the lock "../port 矩"', "run 0")


def test_a_holder_cannot_take_a_name_again_past_one_who_waits(runs):
    holder, waiter, _ = runs
    assert holder.take(("a",)) and not waiter.take(("a",))
    holder.release(("a",))
    assert not holder.take(("a",))
    assert waiter.wait_for([("a",)]) == [("a",)]
    assert not holder.wait_for([("a",)])
    waiter.withdraw()
    assert holder.wait_for([("a",)])


@pytest.mark.parametrize("seed", range(5))
def test_runs_that_want_names_in_any_order_never_overlap_and_all_finish(runs, seed):
    rng = random.Random(seed)
    to_do = {run: [tuple(rng.sample("abcd", rng.randint(1, 3))) for _ in range(8)] for run in runs}
    running, refused = {}, set()
    for _ in range(1000):
        run = rng.choice(runs)
        if run in running:
            run.release(running.pop(run))
        elif run in refused:
            if run.wait_for(to_do[run][-1:]):
                refused.remove(run)
        elif to_do[run] and run.take(to_do[run][-1]):
            running[run] = to_do[run].pop()
        elif to_do[run]:
            refused.add(run)
        held = [name for names in running.values() for name in names]
        assert len(held) == len(set(held))
    assert not any(to_do.values())


def test_a_name_outlives_its_run_in_a_child_and_outlives_the_lock_folder(runs):
    first, second, _ = runs
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=first.fds):
        assert first.take(("a",))
        first.close()
        shutil.rmtree(lock_dir())
        assert not second.take(("a",))
    assert second.take(("a",))


def test_names_that_are_released_keep_no_file_open(runs):
    before = psutil.Process().num_fds()
    for number in range(20):
        assert runs[0].take((str(number),))
        runs[0].release((str(number),))
    assert psutil.Process().num_fds() == before
