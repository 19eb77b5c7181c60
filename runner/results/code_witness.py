"""Put into a run's journal which code it tested, and refuse a verdict about other code."""

import asyncio
import time
from concurrent.futures import wait

from npuflow.records.events import EditsFound, RunFailed, Stop
from npuflow.runner.git.state import GitState
from npuflow.runner.results.recorder import Recorder
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.messages import quoted_list

_WAIT_AFTER_A_STOP_S = 2.0


class CodeWitness:
    def __init__(self, git: GitState, recorder: Recorder) -> None:
        self._git, self._recorder = git, recorder
        self._is_awaited = bool(git.head.commit)

    def record_edits_when_found(self) -> None:
        """Call it on the run's event loop. No build waits for git."""
        if self._is_awaited:
            found = asyncio.wrap_future(self._git.edits)
            found.add_done_callback(lambda done: self._record_edits(done.exception()))

    def conclude(self, stop: Stop | None) -> Stop | None:
        """Why the run has no verdict of its own, if it has none."""
        limit_s = _WAIT_AFTER_A_STOP_S if stop else None
        if self._is_awaited and wait([self._git.edits], limit_s).done:
            self._record_edits(self._git.edits.exception())
        self._is_awaited = False
        if stop and stop.exit_code != 1:
            return stop
        try:
            other_code = self._other_code()
        except MachineError as error:
            return Stop(str(error), error.exit_code)
        if not other_code:
            return stop
        self._git.mark_dirty()
        # Without this, a resume would give these results their verdict after all.
        self._recorder.add(RunFailed(at_s=self._recorder.now_s(), reason=other_code))
        return Stop(other_code, InputError.exit_code)

    def _other_code(self) -> str | None:
        if self._git.isolation and (refusal := self._git.isolation.refusal()):
            return refusal
        if switched := self._git.switched_files():
            return f"another commit was checked out meanwhile, and changed {quoted_list(switched)}"
        if edited := self._git.sources_changed_meanwhile():
            self._git.mark_dirty()
            self._recorder.notify(
                f"{quoted_list(edited)} changed while the run was going, so its results are not "
                "those of a clean commit."
            )
        return None

    def _record_edits(self, error: BaseException | None) -> None:
        if not self._is_awaited:
            return
        self._is_awaited = False
        if error:
            self._recorder.notify(str(error))
        else:
            found = EditsFound(
                at_s=self._recorder.now_s(),
                at_epoch_s=time.time(),
                since_epoch_s=self._git.since_epoch_s,
                files=self._git.edits.result(),
            )
            self._recorder.add(found)
        self._recorder.flush()
