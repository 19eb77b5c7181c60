"""Run one attempt at a test in the right session, and say what speaks against its result."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from npuflow.records.outcomes import Doubt, Ending, Outcome
from npuflow.sources.executor import CaseBatch
from npuflow.sources.pytest.assignment import Assignment
from npuflow.sources.pytest.attempt import TestAttempt, TestVerdict, interrupted, variables_of_test
from npuflow.sources.pytest.card_needs import asks_for_cards
from npuflow.sources.pytest.cases import DEFAULT_TIMEOUT_S
from npuflow.sources.pytest.collected import Collected
from npuflow.sources.pytest.main_session import MainSession
from npuflow.sources.pytest.pool import Pool, Setting, Worker
from npuflow.sources.pytest.process import Message
from npuflow.sources.pytest.rechecks import Rechecks, is_of_the_device
from npuflow.sources.source import Host
from npuflow.suites.case import Case, Stage
from npuflow.suites.entry import Entry


class StageRunner:
    def __init__(self, workers: Assignment, collected: Collected, pool: Pool) -> None:
        self.workers = workers
        self._collected = collected
        self._pool = pool

    async def _run_in(
        self, worker: Worker, attempt: TestAttempt, order: Message, *, is_last: bool = False
    ) -> TestVerdict:
        request, process, pool = attempt.request, worker.process, self._pool
        is_ready = process.greeting or (not pool.is_stopping and await process.until_ready())
        if pool.is_stopping and not attempt.batch:
            return interrupted()
        if not is_ready:
            return attempt.not_started(process)
        pool.show_output_of(worker)
        upcoming = None if is_last else self.workers.backlog.expected_after(request.case)
        following = upcoming and self._collected.tests[upcoming.original_id].key
        limit_s = request.timeout_s or (DEFAULT_TIMEOUT_S if request.stage is Stage.BUILD else None)
        order = {"test": attempt.test.key, "next": following, **order}
        verdict = await attempt.run(process, order, limit_s)
        if "is_missing" not in verdict.reply:
            worker.last, worker.limit_s, worker.expects = request.case, limit_s, upcoming
        if pool.is_stopping and process.finished and not process.timed_out:
            return replace(interrupted(), start_s=verdict.start_s, duration_s=verdict.duration_s)
        process.forget_output()
        return verdict


class TestRunner(StageRunner):
    def __init__(
        self,
        entry: Entry,
        host: Host,
        cases: Sequence[Case],
        collected: Collected,
        pool: Pool,
        main: MainSession,
    ) -> None:
        workers = Assignment(Stage.RUN, cases, collected, entry.settings, pool)
        super().__init__(workers, collected, pool)
        self.placement = main.process.placement if main.process else None
        """Where the main session was last."""
        self._entry = entry
        self._host = host
        self._main = main
        self._rechecks = Rechecks()
        self._doubted: dict[str, tuple[TestVerdict, Worker]] = {}
        """The failures that may be a victim's, until the case has had a fresh process."""
        self._widened: set[str] = set()
        self._turn = asyncio.Lock()
        self._has_retries = True
        """Whether the run has `--retries`. The first attempt at a case tells."""
        self._own_loop: dict[str | None, Message | None] | None = None
        """By case, what the suite's own loop has found. It is empty if that was lost."""

    def case_ended(self, case: Case) -> None:
        self.workers.backlog.remove(case)
        self._doubted.pop(case.id, None)
        self._widened.discard(case.id)

    def worker_for(self, batch: CaseBatch) -> Worker | None:
        """It is busy from now on."""
        if self._collected.found["has_own_loop"] or self._turn.locked():
            return None
        if worker := self.workers.ready_for(batch.cases[0], batch.placement):
            worker.is_busy = True
        return worker

    def orders_of(self, batch: CaseBatch, worker: Worker) -> list[Message]:
        """For the batch's first cases, as far as this worker can run them."""
        tests, process = self._collected.tests, worker.process
        cases = list(takewhile(lambda case: self.workers.can_go_on(worker, case), batch.cases))
        last = self.workers.backlog.expected_after(cases[-1], cases)
        keys = [tests[case.id].key for case in cases] + [last and tests[last.original_id].key]
        worker.batch_expects = [*cases[1:], last]
        self._main.play()
        may_retry = self._has_retries or any(case.retries for case in cases)
        hold = worker.holds_reports = process is self._main.process and may_retry
        record = {"by": process.name, "is_held": True} if hold else {"by": process.name}
        return [
            {
                "test": key,
                "next": following,
                "env": variables_of_test(batch.variables(case), case, batch.placement),
                "hold": hold,
                "record": {"case": case.id, "path": tests[case.id].path, **record},
                **self._order(case, worker),
            }
            for case, key, following in zip(cases, keys, keys[1:], strict=False)
        ]

    def passed(self, cases: Sequence[Case], worker: Worker) -> None:
        for case in cases:
            self.workers.backlog.remove(case)
        if cases:
            worker.last, worker.expects = cases[-1], worker.batch_expects[len(cases) - 1]

    async def run(self, attempt: TestAttempt) -> TestVerdict:
        test, request = attempt.test, attempt.request
        self.workers.backlog.remove(request.case)
        if request.case.retries is None and request.attempt == 1:
            self._has_retries = bool(request.retries_left)
        if test.error:
            attempt.say(test.output)
            return TestVerdict(Ending.FAILED, test.error, Outcome.FAILED, rc=2)
        if doubted := self._doubted.pop(request.case.id, None):
            return await self._check(attempt, *doubted)
        if self._collected.is_one_session:
            async with self._turn:
                return await self._run_in_main(attempt)
        worker = attempt.batch.worker if attempt.batch else await self.workers.take(request)
        if not self._pool.is_stopping:
            self.workers.start_spare(request, len(self._host.cards))
        verdict = await self._run_in(worker, attempt, self._order(request.case, worker))
        if worker.files is not None and "is_missing" in verdict.reply and verdict.has_failed:
            attempt.say("npuflow: trying a process that collects the whole suite.")
            worker = await self.workers.collect_all(worker, request)
            verdict = await self._run_in(worker, attempt, self._order(request.case, worker))
        if self._is_narrow(request.case, worker) and self._may_need_more(attempt, verdict):
            self._widened.add(request.case.id)
            verdict.doubt, verdict.cards_wanted = Doubt.TOO_FEW_CARDS, self._collected.width
            verdict.reply.setdefault("sees_no_card", False)
        return await self._judged(worker, attempt, verdict)

    def _is_narrow(self, case: Case, worker: Worker) -> bool:
        """Whether the test could have more cards. One that says what it needs gets just that."""
        cards = len(worker.process.placement.cards)
        is_usual = case.cards == self._entry.template.cards and case.id not in self._widened
        return is_usual and 0 < cards < self._collected.width

    def _order(self, case: Case, worker: Worker) -> Message:
        if self._is_narrow(case, worker) and self._hides_cards(self._collected.found):
            return {"expects": self._collected.tests[case.original_id].expects}
        return {"by_place": True}

    def _hides_cards(self, facts: Message) -> bool:
        """Pretend cards hide nothing from a suite, unless it has read NPUFLOW_CARD."""
        return bool(self._host.cards[0].env or facts.get("has_seen_cards"))

    def _may_need_more(self, attempt: TestAttempt, verdict: TestVerdict) -> bool:
        reply = verdict.reply
        if "is_missing" in reply:
            return self._hides_cards(self._collected.found)
        if not self._hides_cards(reply) or verdict.ruins_worker or verdict.marker:
            return False
        if verdict.has_failed:
            is_missing = "lacks_card" in reply
            main, pool = self._main.process, self._pool
            if is_missing and self._collected.found["reads_worker_id"] and not pool.has_lost_a_card:
                pool.all_cards = main.placement if main and main.placement.cards else None
            return is_missing or asks_for_cards(reply.get("error", {}).get("message", ""))
        if "skipped_part" in reply:
            verdict.ending, verdict.outcome = Ending.SKIPPED, None
        return verdict.ending is Ending.SKIPPED and reply["status"] != attempt.test.expects

    async def _judged(
        self, worker: Worker, attempt: TestAttempt, verdict: TestVerdict
    ) -> TestVerdict:
        case, reply = attempt.request.case, verdict.reply
        is_ruined = verdict.ruins_worker
        if verdict.is_shared_error or "interruption" in reply:
            verdict.outcome, verdict.doubt = Outcome.FAILED, None
        elif verdict.has_failed and "error" in reply and not (is_ruined or verdict.doubt):
            sign = (attempt.test.function, reply["error"]["message"], "raised" in reply)
            if culprit := self._rechecks.culprit(worker, case, *sign):
                attempt.say(f"npuflow: this process had already failed in {culprit.name}.")
                verdict.doubt, verdict.culprit = Doubt.DAMAGED_PROCESS, culprit.id
                self._doubted[case.id] = verdict, worker
                # Otherwise the worker keeps its tests' state, in case the check fails too.
                is_ruined = is_of_the_device(sign[1]) or self._collected.is_crowded
        if worker.process is self._main.process and not is_ruined:
            worker.is_busy = False
        else:
            await self.workers.put_back(worker, is_ruined=is_ruined)
        return verdict

    async def _check(
        self, attempt: TestAttempt, first: TestVerdict, suspect: Worker
    ) -> TestVerdict:
        """Run a test again in a fresh process."""
        is_beside = not suspect.ending
        if is_beside or not self._collected.is_one_session:
            worker = await self.workers.start(attempt.request, collects_little=is_beside)
            verdict = await self._run_in(worker, attempt, {"by_place": True}, is_last=is_beside)
            verdict.reply["is_held"] = True
            if is_beside and not verdict.ruins_worker:
                await self._pool.end(worker, is_trusted=False)
            else:
                await self.workers.put_back(worker, is_ruined=verdict.ruins_worker)
        else:
            verdict = await self._run_in_main(attempt, is_held=True)
        has_passed = verdict.ending is Ending.PASSED
        error = first.reply["error"]["message"]
        self._rechecks.checked(error, "raised" in first.reply, has_passed=has_passed)
        if has_passed:
            verdict.message = f'passed in a fresh process; it failed after "{first.culprit}"'
        if has_passed and not suspect.is_busy:
            await self._pool.end(suspect, is_trusted=False)
        return verdict

    async def _run_in_main(self, attempt: TestAttempt, *, is_held: bool = False) -> TestVerdict:
        request, main = attempt.request, self._main
        worker = next((w for w in self._pool.workers if w.process is main.process), None)
        if worker and not attempt.batch and (worker.ending or worker.process.finished):
            await self._pool.end(worker)
            worker = None
        if not worker:
            self.placement, self._pool.has_lost_a_card = request.placement, False
            process = main.start(request.placement, lists=False)
            worker = self._pool.adopt(
                Worker(process, Setting(request.placement.slots, self._entry.template.env))
            )
            if not (await process.until_ready() and await main.collect()):
                await self._pool.end(worker, is_trusted=False)
                return interrupted() if self._pool.is_stopping else attempt.not_started(process)
            main.catch_up()
        worker.is_busy = True
        if self._collected.found["has_own_loop"]:
            return await self._result_of_own_loop(worker, attempt)
        expected = worker.expects
        if expected and expected.original_id != request.case.original_id and not attempt.batch:
            await self._pool.tear_down(worker, attempt.test.key)
        main.play()
        # A failure that may be forgiven must not turn pytest's own session red.
        case, usual = request.case, self._entry.template.env
        is_held |= bool(request.retries_left or case.xfail or case.metrics)
        is_held |= request.is_known_failure
        is_held = worker.holds_reports if attempt.batch else is_held
        own_env = {name: value for name, value in case.env.items() if usual.get(name) != value}
        order = {"by_place": True, "hold": is_held, "own_env": own_env}
        verdict = await self._run_in(worker, attempt, order)
        if is_held:
            verdict.reply["is_held"] = True
        return await self._judged(worker, attempt, verdict)

    async def _result_of_own_loop(self, worker: Worker, attempt: TestAttempt) -> TestVerdict:
        """The suite's own loop runs all the tests at once, so none can be tried again."""
        process, timeout_s = worker.process, attempt.request.timeout_s
        if self._own_loop is None:
            worker.last = attempt.request.case
            tests = self._collected.tests
            order = {"do": "run_freely", "keys": [test.key for test in tests.values()]}
            said = await process.ask(order, timeout_s and timeout_s * len(tests))
            self._own_loop = dict(zip(tests, said["results"], strict=True)) if said else {}
        worker.is_busy = False
        if not self._own_loop:
            verdict = interrupted() if self._pool.is_stopping else attempt.not_started(process)
            return replace(verdict, outcome=Outcome.FAILED if verdict.has_failed else None)
        left_out = {"status": "skipped", "message": "the suite's own run loop left it out"}
        reply = self._own_loop[attempt.request.case.original_id] or left_out
        if reply.get("log"):
            attempt.say(reply["log"])
        verdict = replace(attempt.verdict(reply), by=process.name)
        return replace(verdict, outcome=Outcome.FAILED) if verdict.has_failed else verdict
