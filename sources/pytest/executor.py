"""Carry out the stages of pytest's tests, and give the main session each final result."""

import asyncio
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from npuflow.processes.commands import Finished
from npuflow.records.events import Stop
from npuflow.records.outcomes import Ending, Outcome
from npuflow.sources.executor import CaseBatch, Done, Executor, RunControl, StageRequest
from npuflow.sources.pytest.arguments import workers_asked
from npuflow.sources.pytest.attempt import TestAttempt, TestVerdict, interrupted
from npuflow.sources.pytest.batches import SentBatch
from npuflow.sources.pytest.card_needs import CardNeeds
from npuflow.sources.pytest.collected import Collected
from npuflow.sources.pytest.launcher import Launcher
from npuflow.sources.pytest.main_session import MainSession
from npuflow.sources.pytest.pool import NO_TESTS_COLLECTED, Pool
from npuflow.sources.pytest.precompile import Precompiler
from npuflow.sources.pytest.process import Message
from npuflow.sources.pytest.stages import TestRunner
from npuflow.sources.pytest.work_folders import WorkFolders
from npuflow.sources.source import Host
from npuflow.suites.case import Case, Stage
from npuflow.suites.entry import Entry
from npuflow.suites.errors import MachineError

_EXPLAINED_BY_FAILURES = (1, 2)


class PytestExecutor(Executor):
    collected: Collected

    def __init__(self, entry: Entry, host: Host) -> None:
        self.launcher = Launcher(entry, host)
        self.main = MainSession(entry, self.launcher, is_first=host.earlier is None)
        environ = {**host.environ, **entry.template.env}
        asked = workers_asked(entry.settings.args, entry.template.cwd, environ)
        self.pool = Pool(host, self.launcher, self.main, asked)
        self._entry = entry
        self._host = host
        self._folders = WorkFolders()
        self._needs = CardNeeds(host)
        self._verdicts: dict[str, list[TestVerdict]] = {}
        """Of the cases that have no final result."""
        self._unfinished = self._failures = 0
        self._interruption = ""
        self._has_begun = self._is_stopping = False
        self._finishing: asyncio.Task[None] | None = None

    def begin(self, cases: Sequence[Case], run: RunControl) -> None:
        self._run, self._has_begun, self._unfinished = run, True, len(cases)
        collected, entry = self.collected, self._entry
        places = {test_id: place for place, test_id in enumerate(collected.tests)}
        in_order = sorted(cases, key=lambda case: places[case.original_id])
        firsts = dict.fromkeys(case.sequence for case in cases)
        turns = {name: turn for turn, name in enumerate(firsts)}
        cases = sorted(in_order, key=lambda case: turns[case.sequence])
        self._builds = Precompiler(entry, cases, collected, self.pool, run)
        self._tests = TestRunner(entry, self._host, cases, collected, self.pool, self.main)
        to_run = {case.id for case in cases if case.run}
        self._has_tests = bool(to_run)
        self.pool.on_fault = self._fail
        try:
            self.main.begin(run, self._beginning(in_order), to_run)
        except OSError as error:
            raise MachineError(f"Cannot write {error.filename}: {error.strerror}.") from None
        if self.main.process and not collected.is_one_session:
            self.main.process.on_exit = self._controller_exited
        if most := collected.options.max_failures:
            run.stop_after(most, Stop(f"pytest's --maxfail={most} was reached", 1))
        if not cases:
            self._finishing = self.launcher.spawn(self._finish())

    @property
    def judges_cases_together(self) -> bool:
        return bool(self.collected.gate)

    @property
    def is_busy(self) -> bool:
        """The main session has the last word, so a run that is stopped before it is not green."""
        return bool(self._finishing and not self._finishing.done())

    def start(self, request: StageRequest, done: Done) -> None:
        self.launcher.spawn(self._carry_out(request, done))

    def start_batch(self, batch: CaseBatch) -> bool:
        if self._interruption or not (worker := self._tests.worker_for(batch)):
            return False
        self.launcher.spawn(self._carry_out_batch(batch, SentBatch(worker)))
        return True

    def case_ended(self, case: Case, outcome: Outcome) -> None:
        self._builds.workers.backlog.remove(case)
        self._tests.case_ended(case)
        verdicts = self._verdicts.pop(case.id, [])
        self._needs.case_ended(case, outcome, verdicts[-1].message if verdicts else "")
        self._failures += outcome.status == "FAIL"
        if case.run:
            with self._writing():
                self.main.record(self._record(case, outcome, verdicts))
        self._count_ended(1)

    def stop(self) -> None:
        self._is_stopping = self.pool.is_stopping = True

    def keeps(self, slot: int) -> bool:
        process = self.main.process
        if self._has_begun and self._builds.keeps(slot):
            return True
        if not (process and process.greeting and slot in process.placement.slots):
            return False
        if self.collected.is_one_session:
            return bool(self.collected.gate) or not self._unfinished
        return bool(process.greeting["keeps_cards"] or self.pool.all_cards)

    async def make_room(self, slot: int) -> None:
        kept = self.main.process
        await self.pool.end_idle(lambda w: slot in w.setting.slots and w.process is not kept)

    async def leave(self, slot: int) -> None:
        self.pool.has_lost_a_card = True
        await self.pool.end_idle(lambda worker: slot in worker.setting.slots)
        if (main := self.main.process) and slot in main.placement.slots:
            main.tell({"do": "hide_cards"})

    async def dismiss(self) -> None:
        """End every process before the run has begun."""
        await self.pool.dismiss(
            *(w for w in self.pool.workers if w.process is not self.main.process)
        )
        self.pool.workers.clear()
        await self.main.dismiss()

    async def close(self) -> None:
        if self._has_begun:
            self._finishing = self._finishing or self.launcher.spawn(self._finish())
            await self._finishing
        else:
            await self.dismiss()
        self._folders.remove_empty()

    def _beginning(self, cases: Sequence[Case]) -> Message:
        collected = self.collected
        found, tests = collected.found, [collected.tests[case.original_id] for case in cases]
        chosen = [test for test in tests if test.is_collected]
        is_part = len(chosen) < sum(test.is_collected for test in collected.tests.values())
        return {
            "count": len(chosen),
            "keys": [test.key for test in chosen] if is_part and collected.is_one_session else None,
            "ids": [test.node_id for test in chosen] if collected.options.wants_ids else [],
            "has_workers": not collected.is_one_session,
            "max_failures": collected.options.max_failures,
            "error_count": sum("error" in each for each in found["uncollected"]),
            "deselected_ids": found["deselected_ids"],
            "events": found.get("events"),
        }

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            why = f"cannot write to {error.filename or self._run.results}: {error.strerror}"
            self._run.stop(Stop(why, MachineError.exit_code))

    def _count_ended(self, cases: int) -> None:
        self._unfinished -= cases
        if cases and not self._unfinished:
            self._finishing = self.launcher.spawn(self._finish())

    async def _carry_out_batch(self, batch: CaseBatch, sent: SentBatch) -> None:
        orders, worker = self._tests.orders_of(batch, sent.worker), sent.worker
        has_ended = await sent.run(orders)
        passes, records = sent.take_passes()
        with self._writing():
            is_heard = worker.process is self.main.process and not orders[0]["hold"]
            self.main.record_passes(records, are_heard=is_heard)
        self._tests.passed(batch.cases[: len(passes)], worker)
        batch.passed(passes)
        if (has_ended and passes) or len(passes) == len(orders):
            await sent.last_reply(None)
            worker.process.log, worker.is_busy = worker.process.tail, False
            self._count_ended(len(passes))
            self._stop_if_pytest_does({})
            batch.end()
        else:
            self._count_ended(len(passes))
            await self._carry_out(*batch.single(), sent)

    async def _carry_out(
        self, request: StageRequest, done: Done, batch: SentBatch | None = None
    ) -> None:
        case, is_build = request.case, request.stage is Stage.BUILD
        markers = () if is_build else self._host.suite.fatal_markers
        attempt = TestAttempt(request, self.collected.tests[case.original_id], markers)
        try:
            attempt.batch = batch
            if not batch:
                self._folders.make(request)
            verdict = await (self._builds if is_build else self._tests).run(attempt)
        except OSError as error:
            verdict = interrupted(f"cannot use {error.filename or 'a file'}: {error.strerror}")
        self._folders.give_back(request.work_dir)
        if not is_build and verdict.ending is not Ending.INTERRUPTED:
            self._verdicts.setdefault(case.id, []).append(verdict)
            if verdict.cards_wanted and not (verdict.reply["sees_no_card"] or self.pool.all_cards):
                self._needs.tried_with(case, verdict.cards_wanted)
        self._stop_if_pytest_does(verdict.reply)
        done(attempt.result(verdict))

    def _controller_exited(self, finished: Finished) -> None:
        """A kill is no test's fault. A new controller would not know the workers, so we stop."""
        if finished.rc == 128 + signal.SIGKILL and self._unfinished and not finished.stopped:
            self._run.stop(Stop("pytest's controller was killed", MachineError.exit_code))

    def _stop_if_pytest_does(self, reply: Message) -> None:
        main = self.main.process
        why = reply.get("interruption") or reply.get("stop") or (main and main.news.get("stop"))
        if main and main.finished and not self.collected.is_one_session:
            why = f"its controller ended: {main.how_it_ended}"
        if why and not self._interruption:
            self._interruption = why
            self._run.stop_after(0, Stop(f"pytest stopped its session: {why}", 1))

    def _record(self, case: Case, outcome: Outcome, verdicts: Sequence[TestVerdict]) -> Message:
        """The attempt that the result rests on, as worker/playback.py reads it."""
        test = self.collected.tests[case.original_id]
        record: Message = {"case": case.id, "path": test.path}
        if test.error:
            return record | ({"is_uncollected": True} if outcome.status == "FAIL" else {})
        if not verdicts:
            return record | {"node_id": test.node_id, "lost": ("skipped", "it did not run")}
        verdict = verdicts[-1]
        if outcome.status == "FAIL":
            verdict = next((each for each in verdicts if each.culprit), None) or next(
                (each for each in reversed(verdicts) if each.has_failed), verdict
            )
        if outcome is Outcome.XFAILED and verdict.has_failed:
            record["excuse"] = "a known failure"
        if verdict.is_lost or "is_missing" in verdict.reply:
            lost = ("failed" if verdict.has_failed else "skipped", verdict.message)
            return record | {"node_id": test.node_id, "lost": lost}
        own = {name: verdict.reply[name] for name in ("events", "is_held") if name in verdict.reply}
        return record | own | {"by": verdict.by}

    async def _finish(self) -> None:
        main, collected = self.main, self.collected
        await self.pool.end_idle(lambda worker: worker.process is not main.process)
        for worker in self.pool.workers:  # the main session, if it has run the tests
            await self.pool.tear_down(worker, None)
        self.pool.workers.clear()
        was_stopped = self._is_stopping
        if was_stopped or not (self._has_tests or main.has_earlier_tests):
            await main.dismiss()
        else:
            await self._end_main()
            if collected.gate and not main.is_whole and not self._failures:
                self._fail(f"pytest's session was cut in two, although {collected.gate}")
        if self._is_stopping and self._unfinished and not was_stopped:
            self._run.fail("the run was stopped before pytest had judged its session")
        self._needs.close(self._run.notify)
        main.close(is_complete=not (self._unfinished or self._is_stopping))

    async def _end_main(self) -> None:
        main = self.main
        if not main.process:
            placement = self._host.cpu if self.pool.has_lost_a_card else self._tests.placement
            await main.start(placement or self._host.cpu, lists=False).until_ready()
            main.control()
            main.catch_up()
        process = await main.end(self._interruption)
        assert process.finished
        is_explained = process.finished.rc in _EXPLAINED_BY_FAILURES and (
            self._failures or (self._interruption and self._unfinished)
        )
        if process.finished.rc not in (0, NO_TESTS_COLLECTED) and not is_explained:
            self._fail(f"pytest failed after its tests: {process.how_it_ended}")

    def _fail(self, reason: str) -> None:
        if not self._is_stopping:
            self._run.fail(f"{reason}; see {self.main.log_path}")
