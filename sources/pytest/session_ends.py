"""What plain pytest does at the end of its one session, done for the sessions of all workers."""

from dataclasses import replace

from npuflow.processes.output import Log
from npuflow.records.events import Ending, Outcome
from npuflow.records.layout import LOGS, file_name
from npuflow.sources.executor import Placement, RunControl
from npuflow.sources.pytest.attempt import Attempt, Verdict
from npuflow.sources.pytest.pool import Pool, SessionEnd, Setting, Worker


class SessionEnds:
    def __init__(self, name: str, run: RunControl) -> None:
        self._run = run
        self._log = run.results / LOGS / f"{file_name(name)}~sessions.log"
        self._unblamed: dict[str, tuple[str, bytes]] = {}
        """By message, the teardown errors that came between two tests, or after the last."""
        self._blamed: set[str] = set()
        self._doubted: set[str] = set()

    def add(self, worker: Worker, end: SessionEnd) -> None:
        assert worker.last
        self._keep(end.output)
        if end.teardown_error:
            self._unblamed.setdefault(end.teardown_error, (worker.last.name, end.output))
        if end.fault:
            self._run.fail(f"pytest failed after its tests, with {end.fault}; see {self._log}")

    def note(self, verdict: Verdict) -> None:
        """A fixture that fails in each worker must still fail only one test."""
        if verdict.teardown_error and verdict.has_failed:
            self._blamed.add(verdict.teardown_error)

    def doubt(self, error: str) -> None:
        """The teardown error of a test that then passed alone. It may come from earlier damage."""
        if error:
            self._doubted.add(error)

    def blame(self, attempt: Attempt, verdict: Verdict) -> Verdict:
        """As in plain pytest, the errors of the last teardown fall to the last test."""
        for error, (after, output) in self._take_unblamed().items():
            message = f'error in the teardown of fixtures after "{after}": {error}'
            attempt.write(output)
            attempt.say(f"npuflow: {message}")
            # The outcome is final, since a retry would not meet that fixture again.
            verdict = replace(
                verdict, ending=Ending.FAILED, message=message, outcome=Outcome.FAILED, rc=1
            )
        return verdict

    def blame_run(self, *, has_failures: bool) -> None:
        """For when no test is left to take the blame."""
        doubted, self._doubted = self._doubted, set()
        for error in () if has_failures else sorted(doubted):
            self._run.fail(f"the teardown of a pytest fixture failed: {error}")
        for error in self._take_unblamed():
            self._run.fail(f"the teardown of a pytest fixture failed: {error}; see {self._log}")

    async def report_coverage(
        self, pool: Pool, setting: Setting, placement: Placement, *, is_whole_suite: bool
    ) -> None:
        worker = pool.start(
            setting, placement, reports_coverage=True, judges_coverage=is_whole_suite
        )
        is_ready = await worker.process.until_ready()
        end = await pool.end(worker)
        self._keep(end.output)
        partial = "" if is_whole_suite else " It covers a part of the suite, so no minimum applies."
        self._run.notify(f"The coverage report is at the end of {self._log}.{partial}")
        if end.fault or not is_ready:
            self._run.fail(f"pytest-cov failed the run; see the end of {self._log}")

    def _take_unblamed(self) -> dict[str, tuple[str, bytes]]:
        errors, self._unblamed = self._unblamed, {}
        return {error: where for error, where in errors.items() if error not in self._blamed}

    def _keep(self, output: bytes) -> None:
        if output:
            log = Log(str(self._log), append=True)
            log.write(output)
            log.close()
