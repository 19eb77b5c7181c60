"""Finish a run's plan in another process, where the search cannot delay a hand-off."""

import asyncio
import pickle
import signal
from subprocess import DEVNULL, PIPE

from npuflow.processes.encoding import python_command
from npuflow.processes.signals import send_signal
from npuflow.runner.planning.plan import RunPlan
from npuflow.runner.results.recorder import Recorder
from npuflow.runner.results.start_event import plan_event
from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.scheduling.planner import Planner, Prediction

_FAILED = "The search for a better order has failed. The run goes on in the order it began with."


async def finish_plan(planned: RunPlan, dispatcher: Dispatcher, recorder: Recorder) -> None:
    """If the run began on a draft, have the dispatcher and the journal take up the final plan."""
    final = None
    if planned.planner:  # the rest of a resumed run may be too small to need a search
        if final := await _search(planned.planner):
            dispatcher.replan(final.plan)
        else:
            recorder.notify(_FAILED)
    record = recorder.record
    if not final or record.resumes:  # a prediction is of the whole run, and not of its rest
        final = Prediction((final or planned).plan, record.start.predicted_s)
    if record.start.is_draft:  # or else a resumed run keeps the plan that it first had
        recorder.add(plan_event(planned.workload, final, recorder.now_s()))


async def _search(planner: Planner) -> Prediction | None:
    """None if that process fails. It inherits no lock, and ends by itself if we are killed."""
    try:
        process = await asyncio.create_subprocess_exec(
            *(*python_command(), "-P", "-m", "npuflow.runner.planning.search_process"),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            start_new_session=True,  # Ctrl-C reaches us alone, and it takes none of our CPU share
        )
    except OSError:
        return None
    try:
        output, _ = await process.communicate(pickle.dumps(planner))
    finally:
        if send_signal(process, signal.SIGKILL):
            await process.wait()
    return None if process.returncode else Prediction(*pickle.loads(output))
