"""How the stages of a case are carried out. The runner knows executors only by this interface."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import NamedTuple, Protocol

from npuflow.devices.card import Card
from npuflow.processes.commands import Supervisor
from npuflow.records.events import Stop
from npuflow.records.outcomes import Outcome, StageFacts
from npuflow.suites.case import Case, Stage
from npuflow.suites.frozen import frozen


@frozen()
class Placement:
    """Where a stage runs: on the CPU, or on cards whose locks the run holds."""

    supervisor: Supervisor
    """Every process must start from this one, which keeps the locks until they are all gone."""
    cards: tuple[Card, ...] = ()
    slots: tuple[int, ...] = ()
    """The numbers of the locked slots, one for each card."""
    env: Mapping[str, str] = field(default_factory=dict)
    """The variables that name the cards."""


@frozen()
class StageRequest:
    case: Case
    stage: Stage
    attempt: int
    placement: Placement
    env: Mapping[str, str]
    """The case's variables and npuflow's, with those of the placement."""
    timeout_s: float | None
    timeout_is_learned: bool
    log: Path
    work_dir: Path
    """The case's own folder. The executor makes it if the case needs one."""
    retries_left: int = 0
    """How many of the user's retries a failure of this attempt could still use."""
    is_known_failure: bool = False
    """Whether the user has pinned a failure of the case, which may then be excused."""

    def make_work_dir(self) -> None:
        """An attempt starts with an empty folder, so that of an earlier one is moved aside."""
        folder = self.work_dir
        is_retry = self.attempt > 1 and self.stage is self.case.stages[0]
        if is_retry and folder.is_dir() and any(folder.iterdir()):
            folder.rename(folder.with_name(f"{folder.name}~attempt-{self.attempt - 1}"))
        folder.mkdir(exist_ok=True)

    @property
    def timeout_detail(self) -> str:
        learned = ", the limit learned from its history" if self.timeout_is_learned else ""
        return f"still running after {self.timeout_s:g} s{learned}"


@frozen()
class StageResult(StageFacts):
    """It has at least one step, whose `start_s` is by `time.monotonic`.

    An executor never runs a case again by itself. It reports a `doubt`, and the policy decides.
    """

    outcome: Outcome | None = None
    """The case's final outcome, if its tool has decided one that `ending` cannot say."""
    culprit: str = ""
    """With `Doubt.DAMAGED_PROCESS`, the id of the case that did the damage."""
    cases: Sequence[Case] | None = None
    """From the build of a placeholder, the cases that take its place."""
    survivors: int = 0
    """Processes that could not be killed."""
    machine_fault: str = ""
    """Why the run cannot go on, such as "cannot write to /tmp: No space left on device"."""


Done = Callable[[StageResult], None]


class QuietPass(NamedTuple):
    start_s: float
    """By `time.monotonic`."""
    duration_s: float
    device_memory_bytes: int = 0


class CaseBatch(Protocol):
    """Quick cases of one sequence, for one worker to run in their order without asking.

    They are first attempts, and have only a run stage. The worker stops by itself after about a
    tenth of a second. Either `single` or `end` finishes the batch, from a later callback.
    """

    @property
    def cases(self) -> Sequence[Case]: ...

    @property
    def placement(self) -> Placement: ...

    def variables(self, case: Case) -> Mapping[str, str]:
        """As `StageRequest.env`."""

    def log_of(self, case: Case) -> str: ...

    def passed(self, passes: Sequence[QuietPass]) -> None:
        """The next cases have passed, with no log and no files. `case_ended` is not called."""

    def single(self) -> tuple[StageRequest, Done]:
        """The next case did anything else, or takes long. It goes on as an ordinary stage."""

    def end(self) -> None:
        """The cases that have not started go back to the queue, where any worker can get them."""


class RunControl(Protocol):
    """What an executor may ask of the run, from any callback of the event loop."""

    @property
    def results(self) -> Path: ...

    def notify(self, message: str) -> None: ...

    def show(self, text: str) -> None:
        """Print a tool's own account of the run as it is, in place of our line for each case."""

    def fail(self, reason: str) -> None:
        """The run goes on, and ends with exit 1 whatever its cases do."""

    def stop(self, why: Stop) -> None: ...

    def stop_after(self, failures: int, why: Stop) -> None:
        """Once so many cases have failed, start no more, and let those that are running end."""


class Executor:
    """Every method is called on the run's event loop, so none may block."""

    def begin(self, cases: Sequence[Case], run: RunControl) -> None:
        """Learn of its `cases`, in the planned order."""

    def start(self, request: StageRequest, done: Done) -> None:
        """Call `done` exactly once, from a later callback, even if the run is stopped."""
        raise NotImplementedError

    @property
    def judges_cases_together(self) -> bool:
        """Whether its verdict needs all its cases in one run, so that a resume repeats them."""
        return False

    @property
    def is_busy(self) -> bool:
        """Whether it has work of no single case under way, for which the run's end must wait."""
        return False

    def start_batch(self, batch: CaseBatch) -> bool:
        """If this declines, `start` is called for the first case."""
        return False

    def variables(self, case: Case, placement: Placement) -> Mapping[str, str]:
        """What the case's commands need besides, when `npuflow debug` runs them by themselves."""
        return {}

    def case_ended(self, case: Case, outcome: Outcome) -> None:
        """One of its cases has a final result."""

    def stop(self) -> None:
        """The run is stopping, and every supervisor is being told to end its commands."""

    def keeps(self, slot: int) -> bool:
        """Whether later cases need a process on this slot's card, which must so stay locked."""
        return False

    async def make_room(self, slot: int) -> None:
        """End what it can spare on a slot that it keeps, since a run needs the card's memory."""

    async def leave(self, slot: int) -> None:
        """End every idle process that has seen this slot's card, which is about to be unlocked."""

    async def close(self) -> None:
        """No stage is left. The run still has its cards, and can still be failed.

        This is called even if `begin` was not.
        """
