"""Play one round: run its suite with the real command, strike, and resume until the run ends."""

import json
import re
import shutil
import signal
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress

import psutil
from chaos_plan import ENDINGS, SHORT_TIMEOUT_S, STAGE_SCRIPT, command
from chaos_suite import commit, plain, write
from commands import background
from fake_smi import FakeSmi
from signals import is_ours, send

_ROUND_S = 240  # only so that a run that hangs is a finding, and no hang of ours
_FAILURES = ("failed", "timed_out", "xpassed")


class Round:
    def __init__(self, plan, folder, server):
        self.plan, self.folder, self.suite = plan, folder, folder / "suite"
        self.struck = Counter()
        self.problems = []
        self.wedged, self.killed = set(), set()
        self.snapshots = []
        """For each time that the runner died: the results that must stay, and the ledger's size."""
        self.may_repeat = Counter()
        """How often a resume was free to run each case again, though it had ended."""
        self.restarts = 0
        self.first_line = 0
        """Of the ledger. What comes before it ran on other code, and so proves no pass."""
        self.exit_code = None
        self._server = server
        self._rival = None
        self._is_suspended = False
        self._edit = ""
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
            arguments = self._set_up()
            if self.plan.rival:
                rival = write(self.folder / "rival", self.plan, self.plan.rival)
                self._rival = stack.enter_context(self._start(rival, self.plan.rival_slots))
                is_mixed = any(case["cards"] != 1 for case in self.plan.rival)
                self.struck["rival run with wide or shared cases" if is_mixed else "rival run"] += 1
            open_files = self.plan.open_files
            while self.exit_code is None:
                self._run_once(arguments, open_files)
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
        path = self.suite / "out" / "journal.jsonl"
        *lines, _torn = (path.read_bytes() if path.exists() else b"").split(b"\n")
        return list(map(json.loads, lines))

    def _set_up(self):
        if any(fault.stage == "collect" for fault in self.plan.faults):
            green = write(self.suite, self.plan, [{"name": "earlier", "build": "true"}])
            with self._start(green) as earlier:
                assert earlier.wait(_ROUND_S) == 0
        arguments = write(self.suite, self.plan, self.plan.cases)
        if self.plan.in_git:
            commit(self.suite)
        self.struck[f"{self.plan.tool} suite"] += bool(self.plan.tool)
        self.struck["shared cards"] += self.plan.slots > 1
        return arguments

    def _run_once(self, arguments, open_files):
        has_begun = self.restarts and self.journal()
        arguments = [*arguments, "--resume"] if has_begun else arguments
        with self._start(arguments, self.plan.slots, jobs=12 if open_files else 2) as run:
            if open_files:
                psutil.Process(run.pid).rlimit(psutil.RLIMIT_NOFILE, (open_files, open_files))
                self.struck["few open files"] += 1
            self._attend(run)
        has_lost_pytest = any("controller was killed" in str(line) for line in self.journal()[-1:])
        if self.exit_code == 3 and (open_files or has_lost_pytest):  # it must blame no case
            cause = "pytest's controller killed" if has_lost_pytest else "few open files"
            self.struck[f"{cause}, and exit 3"] += 1
            self._take_snapshot(edit="")
            self.exit_code = None
        elif has_begun and self.exit_code == 2 and (self._edit or self._has_only_collected()):
            self._after_a_refusal()
        self.restarts += self.exit_code is None

    def _has_only_collected(self):
        return all(event["event"] != "stage_started" for event in self.journal())

    def _after_a_refusal(self):
        self._check_nothing_is_green()
        self.struck[f"resume refused, and the edit {self._edit}"] += bool(self._edit)
        if self._edit == "undone":
            subprocess.run(["git", "checkout", "-q", "kernel.c"], cwd=self.suite, check=True)
            self.first_line = self._first_line_before_the_edit
        else:
            self.snapshots, self.may_repeat, self.first_line = [], Counter(), len(self.ledger())
            self.restarts = -1  # so the next run is a new one
        self._edit, self.exit_code = "", None

    def _check_nothing_is_green(self):
        report, junit = (self.suite / "out" / name for name in ("report.json", "junit.xml"))
        is_green = report.exists() and json.loads(report.read_text())["exit_code"] == 0
        if is_green or (junit.exists() and not re.search("<(error|failure)", junit.read_text())):
            self.problems.append("false green: a green file has outlived a kill or a refusal")

    def _await_rival(self):
        exit_code = self._rival.wait(_ROUND_S)
        if self.struck["rival killed"]:  # its supervisors are still ending what it left
            give_up_at = time.monotonic() + 30
            while time.monotonic() < give_up_at and len(self._processes_here()) > 1:
                time.sleep(0.1)
        elif exit_code and not self.wedged and self.plan.timeout_s != SHORT_TIMEOUT_S:
            self.problems.append(f"false red: the rival ended with exit {exit_code}")

    @contextmanager
    def _start(self, arguments, slots=1, jobs=2):
        args = [*arguments, "--jobs", jobs, "--npu-slots", slots]
        args += [] if self.plan.prefect else ["--no-prefect"]
        environ = self._environ | {"CHAOS_SLOTS": str(slots)}
        with (
            (self.folder / "said").open("a") as said,
            background(*args, env=environ, stdout=said, stderr=said, process_group=0) as run,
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
        if fault.kind in ENDINGS:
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
            self._kill(fault, runner, int(pid), card)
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

    def _kill(self, fault, runner, pid, card):
        with suppress(psutil.NoSuchProcess):  # another fault may have got there first
            family = psutil.Process(runner.pid).children(recursive=True)
            for stage in (process for process in family if process.pid == pid):
                target = stage if fault.kind == "case killed" else stage.parent()
                if fault.kind == "supervisor killed":
                    target = next(filter(_is_a_supervisor, stage.parents()), None)
                if target in family and send(target, signal.SIGKILL):
                    with (self.folder / "ledger").open("a") as ledger:
                        ledger.write(f"failed {fault.case} {fault.stage} {card}\n")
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
        self.struck[fault.kind + (" while it collects" if fault.stage == "collect" else "")] += 1
        if fault.stage == "collect" and not fault.delay_s:
            self._check_nothing_is_green()
        self._take_snapshot(fault.edit)
        if fault.tears and self.journal():
            self.struck["journal torn"] += 1
            with (self.suite / "out" / "journal.jsonl").open("a") as journal:
                journal.write('{"event":"case_ended","at_s":1,"case":"c0","outcome":"passed"')
        return True

    def _take_snapshot(self, edit):
        """A resume may run a pass again for its fixtures, and must if it was of other code."""
        journal, size = self.journal(), len(self.ledger())
        ended = {plain(e["case"]): e["outcome"] for e in journal if e["event"] == "case_ended"}
        tests = {case["name"] for case in self.plan.cases if "is_test" in case}
        knows_its_code = any(event["event"] == "edits_found" for event in journal)
        is_in_doubt = self.plan.in_git and (edit or self._edit or not knows_its_code)
        for case, outcome in list(ended.items()):
            if outcome not in _FAILURES and (is_in_doubt or case in tests):
                self.may_repeat[case] += 1
                del ended[case]
        self.snapshots.append((ended, size))
        if edit and not self._edit:
            (self.suite / "kernel.c").write_text(f"edited at line {size}\n")
            self.struck["tree edited"] += 1
            self._edit, self._first_line_before_the_edit = edit, self.first_line
            self.first_line = size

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
            with self._start(write(self.folder / "next", self.plan, cases)) as runner:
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


def _is_a_supervisor(process):
    return "npuflow.processes.supervisor" in process.cmdline()


def _signal(processes, number):
    for process in processes:
        send(process, number)
