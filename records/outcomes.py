"""How a case or a stage can end, and what is known of a stage that has ended."""

from collections.abc import Mapping
from dataclasses import field, fields
from enum import StrEnum
from typing import Literal

from npuflow.suites.frozen import frozen

NO_METRICS: Mapping[str, float] = {}
"""Shared, since an empty one for each case of a large suite adds up."""

Status = Literal["PASS", "FAIL", "SKIP"]


class Outcome(StrEnum):
    """Every way in which a case can end."""

    PASSED = "passed"
    FLAKY = "flaky"
    """Passed on a later attempt."""
    LEAKY = "leaky"
    """Passed, and left a process behind."""
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    XPASSED = "xpassed"
    """Passed, though it was expected to fail."""
    XFAILED = "xfailed"
    SKIPPED = "skipped"
    """The suite or the case itself said so, or it was a dry run."""
    BLOCKED = "blocked"
    """Skipped, because something that it needs did not pass."""
    NOT_RUN = "not_run"
    """The run stopped before the case had a result."""

    @property
    def status(self) -> Status:
        return "PASS" if self in _PASSING else "FAIL" if self in _FAILING else "SKIP"


_PASSING = {Outcome.PASSED, Outcome.FLAKY, Outcome.LEAKY}
_FAILING = {Outcome.FAILED, Outcome.TIMED_OUT, Outcome.XPASSED}


class Ending(StrEnum):
    """Every way in which a stage can end."""

    PASSED = "passed"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    SKIPPED = "skipped"
    """It printed the suite's skip marker, or exited with one of `skip_exit_codes`."""
    INTERRUPTED = "interrupted"
    """The run was stopped or killed."""


FAILED_ENDINGS = (Ending.FAILED, Ending.TIMED_OUT)


class Doubt(StrEnum):
    """Evidence that an attempt which did not pass says nothing about its case."""

    DAMAGED_PROCESS = "damaged_process"
    """An earlier test broke its process or its device. That test must fail the run."""
    EARLY_START = "early_start"
    """It started before the build had ended, and missed a file that has been built since."""
    NOISY_METRIC = "noisy_metric"
    """A `metrics` rule failed, and nothing else did."""
    TOO_FEW_CARDS = "too_few_cards"
    """It skipped, and would not have with more of the run's cards."""
    SHARED_CARD = "shared_card"
    """Other runs or workers were on its card. The retry policy finds this one itself."""


@frozen()
class StepResult:
    kind: str
    command: str
    rc: int
    """124 after a timeout, 127 if it could not start, 128 + n after signal n."""
    start_s: float
    duration_s: float
    timed_out: bool = False
    peak_bytes: int = 0


@frozen()
class InnerTest:
    """A test inside a case, from a JUnit file that the case wrote."""

    name: str
    status: Status
    duration_s: float = 0.0
    message: str = ""


@frozen()
class Raised:
    """The error that failed a test, where its tool tells."""

    type: str
    place: str
    """Where it was raised, as "FILE:LINE"."""
    message: str
    """With all of its lines."""


@frozen()
class StageFacts:
    """What an executor reports of a stage, and the journal keeps."""

    ending: Ending
    steps: tuple[StepResult, ...]
    reason: str = ""
    """presmoke's words where it has them: "nonzero rc", "timeout", "fatal log marker: ..."."""
    detail: str = ""
    """The same for a person: "exit 3", "killed by SIGSEGV", "still running after 120 s"."""
    leaked: int = 0
    """How many processes it left behind."""
    marker: str = ""
    """The output that a fatal marker matched."""
    worker_start_s: float = 0.0
    """How long it waited, before its first step, for a process of its tool to start."""
    error: Raised | None = None
    doubt: Doubt | None = None
    cards_wanted: int = 0
    """With `Doubt.TOO_FEW_CARDS`, how many to try."""
    device_memory_bytes: int = 0
    """The most that it had of any one card. 0 if that is not known."""
    out_of_memory: bool = False
    """Whether it failed or skipped with words that blame a lack of memory."""
    logged: bool = True
    """False if it had no output, and so no log was made."""
    tests: tuple[InnerTest, ...] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)


STAGE_FACTS = tuple(each.name for each in fields(StageFacts))
