"""Nothing outlives its turn."""

import signal
import subprocess
from itertools import pairwise
from types import SimpleNamespace

import pytest
from bad_nights import arguments, case, finish, names_run, outcomes, report_of, until
from commands import background, eventually, results_of
from process_marks import STRAYS, is_alive, pid_in, planted
from signals import send, shell_kill

from npuflow.processes.commands import Finished
from npuflow.records.events import StageStarted
from npuflow.records.layout import WORK
from npuflow.records.outcomes import Ending
from npuflow.runner.execution.stage import RunContext
from npuflow.sources.executor import Placement
from npuflow.sources.shell import ShellExecutor
from npuflow.suites.case import Case, Stage, Step
from npuflow.suites.suite import Suite

pytestmark = pytest.mark.slow

STRAY_IS_GONE = "! kill -0 $(cat pid) && rm pid"


def test_whatever_a_run_leaves_is_dead_before_the_next_and_marks_it_leaky(tmp_path):
    cases = []
    for name, shell in STRAYS.items():
        cases += [case(name, shell), case(f"after {name}", STRAY_IS_GONE, after=[name])]
    cases.append(case("holds the output", "sleep 300 & exit 0", timeout=200))
    for earlier, later in pairwise(cases):
        later["after"] = [earlier["name"]]
    finish(*arguments(tmp_path, cases), exit_code=0)
    assert outcomes(tmp_path) == {
        each["name"]: "passed" if each["name"].startswith("after") else "leaky" for each in cases
    }


@pytest.mark.parametrize("victims", ["runner", "runner and supervisor", "all"])
def test_after_kill_9_the_card_is_free_once_the_old_case_is_gone_and_no_sooner(tmp_path, victims):
    old, new = tmp_path / "old", tmp_path / "new"
    stray = STRAYS["ignoring TERM" if victims == "all" else "a full daemon"]
    state = f"$(cut -d' ' -f3 /proc/$(cat {old}/pid)/stat)"
    successor = arguments(new, [case("new", f'case "{state}" in ""|Z) ;; *) exit 1;; esac')])
    lasting = case("old", f"{stray}; echo $PPID > supervisor; {until('go')}")
    with (
        subprocess.Popen(["sleep", "300"], cwd=tmp_path) as stranger,
        background(*arguments(old, [lasting])) as runner,
    ):
        try:
            supervisor = pid_in(old / "supervisor")
            with background(*successor) as second:
                journal = new / "out" / "journal.jsonl"
                eventually(lambda: journal.exists() and '"queued"' in journal.read_text())
                if victims != "runner":
                    send(runner, signal.SIGSTOP)
                    assert send(supervisor, signal.SIGKILL, group=victims == "all")
                send(runner, signal.SIGKILL)
                if victims == "all":  # nobody is left to end the case, so it keeps its card
                    with pytest.raises(subprocess.TimeoutExpired):
                        second.wait(0.5)
                    send(pid_in(old / "pid"), signal.SIGKILL, group=True)
                assert second.wait() == 0
            eventually(lambda: not is_alive(supervisor))
            assert stranger.poll() is None
        finally:
            send(stranger, signal.SIGKILL)


def test_a_killed_supervisor_costs_one_attempt_and_the_run_goes_on(tmp_path):
    killer = f"{STRAYS['in a session of its own']}; {shell_kill('KILL', '$PPID')}; sleep 300"
    stray_is_dead = "! grep -qs ') [RSD] ' /proc/$(cat pid)/stat"
    cases = [case("killer", killer), case("next", stray_is_dead, after=["killer"])]
    finish(*arguments(tmp_path, cases), exit_code=1)
    assert outcomes(tmp_path) == {"killer": "failed", "next": "passed"}
    assert "its supervisor was killed" in results_of(tmp_path)["killer"]["detail"]


# A process in a driver's uninterruptible sleep cannot be made to order, so signals are withheld.
UNKILLABLE = """
import sys
if "npuflow.processes.supervisor" in sys.orig_argv:
    from unittest.mock import patch
    patch.multiple("npuflow.processes.supervised", KILL_S=0.2, TERM_S=0.2).start()
    patch("os.kill", lambda group, number: None).start()
"""


def test_a_process_that_survives_kill_quarantines_its_card_and_keeps_it_locked(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    environ = planted(tmp_path / "planted", UNKILLABLE)
    cases = [case("stuck", STRAYS["plain"]), case("next", after=["stuck"])]
    try:
        finish(*arguments(old, cases), exit_code=3, env=environ)
        assert "survived KILL" in report_of(old)["benched_cards"][0]["reason"]
        assert names_run(old) == ["stuck"]
        with background(*arguments(new, [case("new")])) as second:
            journal = new / "out" / "journal.jsonl"
            eventually(lambda: journal.exists() and '"queued"' in journal.read_text())
            send(pid_in(old / "pid"), signal.SIGKILL)
            assert second.wait() == 0
    finally:
        send(pid_in(old / "pid"), signal.SIGKILL)


# Python passes over an error in such a file, so the last line shows that the target was found.
NO_POLLS = """
import sys
if "run" in sys.orig_argv:
    from unittest.mock import patch
    patch("npuflow.runner.execution.pipeline.POLL_S", 3600).start()
    open(f"{__file__}.applied", "w").close()
"""


def test_no_hand_off_waits_on_a_poll(tmp_path):
    cases = [case("long", "sleep 0.5"), *(case(f"short {n}", build="true") for n in range(50))]
    environ = planted(tmp_path / "planted", NO_POLLS)
    finish(*arguments(tmp_path, cases), exit_code=0, env=environ, timeout=60)
    assert (tmp_path / "planted" / "sitecustomize.py.applied").exists()
    assert len(names_run(tmp_path)) == 51


def test_a_stage_that_a_survivor_cuts_short_fails_so_that_its_case_gets_a_result(tmp_path):
    (tmp_path / WORK).mkdir()
    two_steps = Case("a", tmp_path, run=(Step("run", "first"), Step("run", "second")))
    context = RunContext(Suite("s", tmp_path, tmp_path, (two_steps,)), tmp_path, {}, 0.0)
    started = StageStarted(at_s=0.0, case="a", stage=Stage.RUN, attempt=1, log="logs/a.log")
    supervisor = SimpleNamespace(start=lambda _, then: then(Finished(0, 0.0, 1.0, survivors=1)))
    request = context.request(two_steps, started, Placement(supervisor))
    ended = []
    ShellExecutor(context.suite).start(request, ended.append)
    (result,) = ended
    assert (result.ending, result.survivors) == (Ending.FAILED, 1)
    assert [step.command for step in result.steps] == ["first"]
