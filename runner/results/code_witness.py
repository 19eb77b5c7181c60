"""Put into a run's journal which code it tested, and refuse a verdict about other code."""

import asyncio
import time
from concurrent.futures import wait

from npuflow.records.events import EditsFound, Stop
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
        if self._git.isolation and (refusal := self._git.isolation.refusal()):
            return Stop(refusal, InputError.exit_code)
        try:
            switched = self._git.switched_files()
        except MachineError as error:
            return Stop(str(error), error.exit_code)
        if switched and not stop:
            reason = (
                f"another commit was checked out meanwhile, and changed {quoted_list(switched)}"
            )
            return Stop(reason, InputError.exit_code)
        return stop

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
