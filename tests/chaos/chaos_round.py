"""Play one round: run its suite with the real command, strike, and resume until the run ends."""

import json
import signal
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress

import psutil
from chaos_plan import STAGE_SCRIPT, command
from commands import background, write_suite
from fake_smi import FakeSmi

_ROUND_S = 240  # only so that a run that hangs is a finding, and no hang of ours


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
            rival = self.plan.rival and stack.enter_context(self._start_other("rival", 8))
            self.struck["rival run"] += bool(rival)
            resume = ()
            while self.exit_code is None:
                with self._start(self.suite, self.plan.cases, *resume) as runner:
                    self._attend(runner)
                resume = ("--resume",)
            if rival:
                rival.wait(_ROUND_S)
            if stranger.poll() is not None:
                self.problems.append("stranger: a process that npuflow did not start was ended")
            for process in self._processes_here():
                if process.pid != stranger.pid:
                    self.problems.append(f"orphan: {process.info['cmdline']}")
            if self.plan.prefect:
                self._check_limits()

    def ledger(self):
        return [line.split() for line in (self.folder / "ledger").read_text().splitlines()]

    def journal(self):
        *lines, _torn = (self.suite / "out" / "journal.jsonl").read_bytes().split(b"\n")
        return list(map(json.loads, lines))

    @contextmanager
    def _start(self, folder, cases, *more):
        keys = {"device": "ascend" if self.plan.diagnosis == "npu-smi" else "host"}
        if self.plan.diagnosis == "probe":
            keys["probe"] = '[ ! -e "$CHAOS_ROUND/wedged.$NPUFLOW_CARD" ]'
        args = [*write_suite(folder, cases, **keys), "--cards", ",".join(self.plan.cards), *more]
        args += ["--jobs", 2] + ["--no-prefect"] * (not self.plan.prefect)
        with (
            (self.folder / "said").open("a") as said,
            background(*args, env=self._environ, stdout=said, stderr=said) as runner,
        ):
            yield runner

    def _start_other(self, name, size):
        cases = [{"name": f"{name}{n}", "run": command("run"), "timeout": 2} for n in range(size)]
        return self._start(self.folder / name, cases)

    def _attend(self, runner):
        while runner.poll() is None:
            if time.monotonic() > self._give_up_at:
                raise TimeoutError("the run did not end")
            for fault in list(self._waiting):
                if (sprung := self.folder / f"sprung.{fault.case}.{fault.stage}").exists():
                    self._waiting.remove(fault)
                    if self._strike(fault, runner, *sprung.read_text().split()):
                        return
            time.sleep(0.01)
        self.exit_code = runner.returncode

    def _strike(self, fault, runner, pid, card):
        """Return whether the runner has died of it."""
        go = self.folder / f"go.{fault.case}.{fault.stage}"
        if fault.kind.startswith("runner"):
            return self._end_runner(fault, runner, go)
        if fault.kind == "card wedged":
            (self.folder / f"wedged.{card}").write_text(self.plan.wedge)
            self._smi.set_health(card, "Alarm")
            self.struck[f"card wedged, told by {self.plan.diagnosis}"] += card not in self.wedged
            self.wedged.add(card)
        elif fault.kind == "server stopped":
            self._server.kill()
            go.touch()
            self._server.start()
            self.struck[fault.kind] += 1
        else:
            self._kill(fault, runner, int(pid))
        go.touch()
        return False

    def _kill(self, fault, runner, pid):
        with suppress(psutil.NoSuchProcess):  # another fault may have got there first
            family = psutil.Process(runner.pid).children(recursive=True)
            for stage in (process for process in family if process.pid == pid):
                target = stage if fault.kind == "case killed" else stage.parent()
                if target in family:
                    target.kill()
                    self.killed.add(fault.case)
                    self.struck[fault.kind] += 1

    def _end_runner(self, fault, runner, go):
        if fault.delay_s:
            go.touch()
            time.sleep(fault.delay_s)
        number = signal.SIGKILL if fault.kind == "runner killed" else signal.SIGTERM
        runner.send_signal(number)
        runner.wait(_ROUND_S)
        go.touch()
        if runner.returncode not in (-number, 128 + number):
            return False
        self.struck[fault.kind] += 1
        ended = {e["case"]: e["outcome"] for e in self.journal() if e["event"] == "case_ended"}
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
            with self._start_other("next", len(self.plan.cards)) as runner:
                runner.wait(_ROUND_S)
            self.problems += [f"stranded slot: {name}" for name in taken()]

    def _processes_here(self):
        """Every command works in the round's folder, which is this script's own."""
        everyone = psutil.process_iter(["cwd", "cmdline"])
        return [process for process in everyone if process.info["cwd"] == str(self.folder)]

    def _clear_up(self):
        for process in self._processes_here():
            with suppress(psutil.NoSuchProcess):
                process.kill()
