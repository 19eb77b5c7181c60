"""The events of a run. The journal stores them; every report, and the live view, derives from them.

`at_s` and `start_s` are seconds on the run's clock, which starts with its first stage and stands
still between a kill and a resume. Cases are named by id and cards by physical id.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Literal

from npuflow.scheduling.workload import Estimate, Pools
from npuflow.suites.case import Stage, Suggestion, Variant, case_id

JOURNAL_VERSION = 1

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
        if self in (Outcome.PASSED, Outcome.FLAKY, Outcome.LEAKY):
            return "PASS"
        return "FAIL" if self in (Outcome.FAILED, Outcome.TIMED_OUT, Outcome.XPASSED) else "SKIP"


class Ending(StrEnum):
    """Every way in which a stage can end."""

    PASSED = "passed"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    SKIPPED = "skipped"
    """It exited 0 and printed the suite's skip marker."""
    INTERRUPTED = "interrupted"
    """The run was stopped or killed."""


class SlotState(StrEnum):
    """Slots start FREE. Each state lasts until the slot's next."""

    FREE = "free"
    """We neither hold it nor want it."""
    QUEUED = "queued"
    """We have a run for it, and another flow holds it."""
    STARTING = "starting"
    """We hold its lock, and wait for its health query or its Prefect limit."""
    HELD = "held"
    SUSPENDED = "suspended"
    """It is being probed, or its suspects are being tried elsewhere."""
    QUARANTINED = "benched"


@dataclass(frozen=True, slots=True)
class PlannedCase:
    name: str
    stages: tuple[Stage, ...]
    variant: Variant | None = None
    family: str | None = None
    needs: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    group: str | None = None
    uses_card: bool = True
    estimate: Estimate | None = None
    """What the plan assumed. `memory_bytes` is the declared need, or else the learned one."""
    usual: Estimate | None = None
    """What this very case took in earlier runs."""
    last_status: Status | None = None

    @property
    def id(self) -> str:
        return case_id(self.name, self.variant)


@dataclass(frozen=True, slots=True)
class PlannedBatch:
    cases: tuple[str, ...]
    by_stage: bool
    mode: str


@dataclass(frozen=True, slots=True)
class Shard:
    number: int
    """From 1."""
    count: int
    suite_cases: tuple[str, ...]
    """The ids that all shards together must cover."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RunStarted:
    """The first event. Orders and batches hold only the cases that were to be dispatched."""

    event: Literal["run_started"] = "run_started"
    version: int = JOURNAL_VERSION
    run_id: str
    suite: str
    suite_path: str
    fingerprint: str
    """Changes whenever a case's definition does."""
    is_presmoke: bool = False
    started_at: datetime
    host: str
    host_memory_bytes: int
    commit: str | None = None
    device: str
    card_kind: str
    """What history is kept by, such as "Ascend 910B4" or "host"."""
    cards: tuple[str, ...]
    pools: Pools
    schedule: str
    cases: tuple[PlannedCase, ...]
    """In the suite's order."""
    order: tuple[str, ...]
    run_order: tuple[str, ...] | None = None
    verify_order: tuple[str, ...] | None = None
    batches: tuple[PlannedBatch, ...] = ()
    predicted_s: float | None = None
    """None if no timing was known."""
    shard: Shard | None = None
    merged_from: tuple[str, ...] | None = None
    """The shards' run ids, if this is their merge."""
    dry_run: bool = False
    repeat_command: tuple[str, ...] = ()
    """With `--exact-filter NAME` appended, this repeats one case."""
    settings: Mapping[str, str | int | float | None] = field(default_factory=dict)
    """For presmoke's reports: arch, modes, make_jobs, timeout, cpu_run_timeout, werror."""
    suggestions: tuple[Suggestion, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class RunResumed:
    """Stages that were still open were interrupted, and cases that were not run get a new turn."""

    event: Literal["run_resumed"] = "run_resumed"
    at_s: float
    resumed_at: datetime


@dataclass(frozen=True, slots=True, kw_only=True)
class StageStarted:
    event: Literal["stage_started"] = "stage_started"
    at_s: float
    case: str
    stage: Stage
    attempt: int
    """From 1."""
    log: str
    """Relative to the results folder."""
    card: str | None = None
    slot: int = 0
    """Among the slots of its card."""


@dataclass(frozen=True, slots=True)
class StepResult:
    kind: str
    command: str
    rc: int
    """124 after a timeout, 127 if it could not start, 128 + n after signal n."""
    start_s: float
    duration_s: float
    timed_out: bool = False
    peak_bytes: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class StageEnded:
    event: Literal["stage_ended"] = "stage_ended"
    at_s: float
    case: str
    stage: Stage
    attempt: int
    ending: Ending
    steps: tuple[StepResult, ...]
    reason: str = ""
    """presmoke's words where it has them: "nonzero rc", "timeout", "fatal log marker: ..."."""
    detail: str = ""
    """The same for a person: "exit 3", "killed by SIGSEGV", "still running after 120 s"."""
    leaked: int = 0
    """How many processes it left behind."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CaseEnded:
    """A case's one final result. Cases that were not run get no such event."""

    event: Literal["case_ended"] = "case_ended"
    at_s: float
    case: str
    outcome: Outcome
    reason: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class SlotChanged:
    event: Literal["slot_changed"] = "slot_changed"
    at_s: float
    card: str
    slot: int
    state: SlotState


@dataclass(frozen=True, slots=True, kw_only=True)
class CardQuarantined:
    event: Literal["card_benched"] = "card_benched"
    at_s: float
    card: str
    reason: str
    victims: tuple[str, ...] = ()
    """The cases whose failures on this card are blamed on it. A card can gain victims later."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Spilled:
    """A build waited for memory from `start_s` until `at_s`."""

    event: Literal["spilled"] = "spilled"
    at_s: float
    start_s: float
    case: str
    asked_bytes: int
    in_use_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Notice:
    """Something that the user should know, and that changes no result."""

    event: Literal["notice"] = "notice"
    at_s: float
    message: str


@dataclass(frozen=True, slots=True)
class Stop:
    """Why a run ended before every case had a result."""

    reason: str
    exit_code: int


@dataclass(frozen=True, slots=True, kw_only=True)
class RunEnded:
    """Missing from the journal of a run that was killed."""

    event: Literal["run_ended"] = "run_ended"
    at_s: float
    finished_at: datetime
    stop: Stop | None = None


Event = (
    RunStarted
    | RunResumed
    | StageStarted
    | StageEnded
    | CaseEnded
    | SlotChanged
    | CardQuarantined
    | Spilled
    | Notice
    | RunEnded
)
