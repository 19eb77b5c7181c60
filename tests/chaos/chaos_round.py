"""Play one round: run its suite with the real command, strike, and resume until the run ends."""

import json
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress

import psutil
from chaos_plan import SHORT_TIMEOUT_S, STAGE_SCRIPT, command
from commands import background, write_suite
from fake_smi import FakeSmi
from signals import is_ours, send

_ROUND_S = 240  # only so that a run that hangs is a finding, and no hang of ours

_TEST = """
def test_{name}():
    assert os.system('NPUFLOW_CASE={name} {run}') == 0
"""


def plain(name):
    """The plan's name for a case of the report."""
    return name.rpartition("::test_")[2]


class Round:
    def __init__(self, plan, folder, server):
        self.plan, self.folder, self.suite = plan, folder, folder / "suite"
        self.struck = Counter()
        self.problems = []
        self.wedged, self.killed = set(), set()
        self.snapshots = []
        """For each time that the runner died: the results in its journal, and the ledger's size."""
        self.exit_code = None
        self._server = server
        self._rival = None
        self._is_suspended = False
        self._waiting = list(plan.faults)
        self._give_up_at = time.monotonic() + _ROUND_S
        self._smi = FakeSmi(folder / "smi", len(plan.cards))
        kept = {k: v for k, v in self._smi.environ().items() if not k.startswith("PREFECT_API")}
        self._environ = kept | {
            "CHAOS_ROUND": str(folder),
            "CHAOS_STAGE": str(STAGE_SCRIPT),
            "NPUFLOW_HOME": str(folder / "home"),
            "NPUFLOW_LOCK_DIR": str(folder / "locks"),
            "NPUFLOW_TURN_S": "0.1",
            "PREFECT_HOME": str(folder / "prefect"),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        if plan.prefect:
            self._environ["PREFECT_API_URL"] = server.url
        (folder / "ledger").touch()
        for fault in plan.faults:
            (folder / f"trap.{fault.case}.{fault.stage}").touch()

    def play(self):
        with ExitStack() as stack:
            stranger = stack.enter_context(subprocess.Popen(["sleep", "600"], cwd=self.folder))
            stack.callback(self._clear_up)
            if self.plan.rival:
                self._rival = stack.enter_context(
                    self._start(self.folder / "rival", self.plan.rival)
                )
                is_mixed = any(case["cards"] != 1 for case in self.plan.rival)
                self.struck["rival run with wide or shared cases" if is_mixed else "rival run"] += 1
            open_files = self.plan.open_files
            while self.exit_code is None:
                self._run_once(open_files)
                open_files = None
            if self._rival:
                self._await_rival()
            if stranger.poll() is not None:
                self.problems.append("stranger: a process that npuflow did not start was ended")
            for process, words in self._processes_here().items():
                if process.pid != stranger.pid:
                    self.problems.append(f"orphan: {words}")
            if self.plan.prefect:
                self._check_limits()

    def ledger(self):
        return [line.split() for line in (self.folder / "ledger").read_text().splitlines()]

    def journal(self):
        *lines, _torn = (self.suite / "out" / "journal.jsonl").read_bytes().split(b"\n")
        return list(map(json.loads, lines))

    def _run_once(self, open_files):
        journal = self.suite / "out" / "journal.jsonl"
        more = ["--resume"] if journal.exists() and journal.stat().st_size else []
        with self._start(self.suite, self.plan.cases, *more, jobs=12 if open_files else 2) as run:
            if open_files:
                psutil.Process(run.pid).rlimit(psutil.RLIMIT_NOFILE, (open_files, open_files))
                self.struck["few open files"] += 1
            self._attend(run)
        if open_files and self.exit_code == 3:  # it may give up, but must blame no case
            self.struck["few open files, and exit 3"] += 1
            self.exit_code = None

    def _await_rival(self):
        exit_code = self._rival.wait(_ROUND_S)
        if self.struck["rival killed"]:  # its supervisors are still ending what it left
            give_up_at = time.monotonic() + 30
            while time.monotonic() < give_up_at and len(self._processes_here()) > 1:
                time.sleep(0.1)
        elif exit_code and not self.wedged and self.plan.timeout_s != SHORT_TIMEOUT_S:
            self.problems.append(f"false red: the rival ended with exit {exit_code}")

    @contextmanager
    def _start(self, folder, cases, *more, jobs=2):
        keys = {"device": "ascend" if self.plan.diagnosis == "npu-smi" else "host"}
        if self.plan.diagnosis == "probe":
            keys["probe"] = '[ ! -e "$CHAOS_ROUND/wedged.$NPUFLOW_CARD" ]'
        if tests := [case for case in cases if "is_test" in case]:
            folder.mkdir(exist_ok=True)
            source = "import os\n" + "".join(_TEST.format(**test) for test in tests)
            (folder / "test_round.py").write_text(source)
            entry = {"name": "py", "pytest": {"args": ["test_round.py"], "python": sys.executable}}
            cases = [*cases[: -len(tests)], entry | {"timeout": tests[0]["timeout"]}]
        args = [*write_suite(folder, cases, **keys), "--cards", ",".join(self.plan.cards), *more]
        args += ["--jobs", jobs] if self.plan.prefect else ["--jobs", jobs, "--no-prefect"]
        with (
            (self.folder / "said").open("a") as said,
            background(*args, env=self._environ, stdout=said, stderr=said, process_group=0) as run,
        ):
            yield run

    def _attend(self, runner):
        while runner.poll() is None:
            if time.monotonic() > self._give_up_at:
                raise TimeoutError("the run did not end")
            if self._is_suspended:  # a slow runner may stop itself only after the first CONT
                send(runner, signal.SIGCONT)
            for fault in list(self._waiting):
                if (sprung := self.folder / f"sprung.{fault.case}.{fault.stage}").exists():
                    self._waiting.remove(fault)
                    if self._strike(fault, runner, *sprung.read_text().split()):
                        return
            time.sleep(0.02)
        self.exit_code = runner.returncode

    def _strike(self, fault, runner, pid, card):
        """Return whether the runner has died of it."""
        go = self.folder / f"go.{fault.case}.{fault.stage}"
        if fault.kind in ("runner killed", "runner terminated"):
            return self._end_runner(fault, runner, go)
        if fault.kind == "card wedged":
            card = card.split(",")[-1]
            (self.folder / f"wedged.{card}").write_text(self.plan.wedge)
            self._smi.set_health(card, "Alarm")
            self.struck[f"card wedged, told by {self.plan.diagnosis}"] += card not in self.wedged
            self.wedged.add(card)
        elif fault.kind == "server stopped":
            self._server.stop()
            go.touch()
            self._server.start()
            self.struck[fault.kind] += 1
        elif fault.kind == "lock folder removed":
            self._remove_locks(runner)
        elif fault.kind == "rival killed":
            if self._rival and self._rival.poll() is None:
                send(self._rival, signal.SIGKILL)
                self.struck[fault.kind] += 1
        elif fault.kind.endswith(("stopped", "suspended")):
            self._stop_for_a_while(fault, runner, go)
        else:
            self._kill(fault, runner, int(pid))
        go.touch()
        return False

    def _remove_locks(self, runner):
        """The runner is stopped meanwhile, so that it cannot hide a gap by being quick."""
        send(runner, signal.SIGSTOP)
        shutil.rmtree(self.folder / "locks", ignore_errors=True)
        time.sleep(0.6)
        send(runner, signal.SIGCONT)
        self.struck["lock folder removed"] += 1

    def _stop_for_a_while(self, fault, runner, go):
        everything = fault.kind == "all processes stopped"
        stopped = [psutil.Process(runner.pid)]
        send(runner, signal.SIGTSTP if fault.kind == "runner suspended" else signal.SIGSTOP)
        while everything and (more := set(stopped[0].children(recursive=True)) - set(stopped)):
            stopped += more
            _signal(more, signal.SIGSTOP)
        go.touch()
        time.sleep(0.3)
        _signal(reversed(stopped), signal.SIGCONT)
        self._is_suspended |= fault.kind == "runner suspended"
        self.struck[fault.kind] += 1

    def _kill(self, fault, runner, pid):
        tests = {case["name"] for case in self.plan.cases if "is_test" in case}
        with suppress(psutil.NoSuchProcess):  # another fault may have got there first
            family = psutil.Process(runner.pid).children(recursive=True)
            for stage in (process for process in family if process.pid == pid):
                target = stage if fault.kind == "case killed" else stage.parent()
                if fault.kind == "supervisor killed" and fault.case in tests:
                    target = target.parent()
                if target in family:
                    send(target, signal.SIGKILL)
                    self.killed.add(fault.case)
                    self.struck[fault.kind] += 1

    def _end_runner(self, fault, runner, go):
        if fault.delay_s:
            go.touch()
            time.sleep(fault.delay_s)
        number = signal.SIGKILL if fault.kind == "runner killed" else signal.SIGTERM
        send(runner, number)
        runner.wait(_ROUND_S)
        go.touch()
        if runner.returncode not in (-number, 128 + number):
            return False
        self.struck[fault.kind] += 1
        ended = {
            plain(e["case"]): e["outcome"] for e in self.journal() if e["event"] == "case_ended"
        }
        self.snapshots.append((ended, len(self.ledger())))
        if fault.tears:
            self.struck["journal torn"] += 1
            with (self.suite / "out" / "journal.jsonl").open("a") as journal:
                journal.write('{"event":"case_ended","at_s":1,"case":"c0","outcome":"passed"')
        return True

    def _check_limits(self):
        def taken():
            limits = self._server.call("POST", "/v2/concurrency_limits/filter", {})
            return [limit["name"] for limit in limits if limit["active_slots"]]

        if taken():
            # A run that ends during an outage leaves its count to the card's next holder.
            self.struck["limit left to the next run"] += 1
            for card in self.plan.cards:
                (self.folder / f"wedged.{card}").unlink(missing_ok=True)
                self._smi.set_health(card, "OK")
            cases = [{"name": "next", "run": command("run"), "cards": "all"}]
            with self._start(self.folder / "next", cases) as runner:
                runner.wait(_ROUND_S)
            self.problems += [f"stranded slot: {name}" for name in taken()]

    def _processes_here(self):
        """Every command works in the round's folder, which is this script's own."""
        found = {}
        for pid in filter(is_ours, psutil.pids()):
            with suppress(psutil.Error, OSError):  # another's folder may be too deep to name
                if (process := psutil.Process(pid)).cwd() == str(self.folder):
                    found[process] = process.cmdline()
        return found

    def _clear_up(self):
        _signal(self._processes_here(), signal.SIGKILL)


def _signal(processes, number):
    for process in processes:
        send(process, number)
