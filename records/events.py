"""The events of a run. The journal stores them; every report, and the live view, derives from them.

`at_s` and `start_s` are seconds on the run's clock, which starts with its first stage and stands
still between a kill and a resume. Cases are named by id and cards by physical id.
"""

from collections.abc import Mapping
from dataclasses import field
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal

from npuflow.records.outcomes import (
    Outcome,
    StageFacts,
)
from npuflow.records.planned import Budget, PinnedFailures, PlannedBatch, PlannedCase, Shard
from npuflow.scheduling.workload import Pools
from npuflow.suites.case import Stage
from npuflow.suites.frozen import frozen
from npuflow.suites.suite import Suggestion

JOURNAL_VERSION = 3

RunKind = Literal["full", "partial", "repeat", "bisect"]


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


@frozen(kw_only=True)
class RunStarted:
    """The first event. Orders and batches hold only the cases that were to be dispatched."""

    event: Literal["run_started"] = "run_started"
    version: int = JOURNAL_VERSION
    run_id: str
    suite: str
    suite_path: str
    fingerprint: str
    """Changes whenever a case's definition does."""
    started_at: datetime
    host: str
    host_memory_bytes: int
    commit: str | None = None
    commit_problem: str | None = None
    """Why the commit is unknown although the suite is in a git checkout."""
    branch: str | None = None
    default_branch: str | None = None
    dirty: bool = False
    """Whether the checkout had changes that were not committed."""
    kind: RunKind = "full"
    changed_since: str | None = None
    """With this, a run may have no cases, because no change affects any."""
    setup_s: float = 0.0
    """How long the user had waited when the run's clock started. It includes `prepare_s`."""
    prepare_s: float = 0.0
    options: Mapping[str, Any] = field(default_factory=dict)
    """The options that a resume keeps."""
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
    is_draft: bool = False
    """Whether the run began while its plan was being finished. `Replanned` brings the rest."""
    awaits_batches: bool = False
    """Whether the final plan may have batches, which the draft lacks."""
    budget: Budget | None = None
    known_failures: PinnedFailures | None = None
    shard: Shard | None = None
    merged_from: tuple[str, ...] | None = None
    """The shards' run ids, if this is their merge."""
    dry_run: bool = False
    repeat_command: tuple[str, ...] = ()
    """With `--exact-filter NAME` and then `repeat_end` appended, this repeats one case."""
    repeat_end: tuple[str, ...] = ()
    repeat_env: Mapping[str, str] = field(default_factory=dict)
    """The variables that go before that command."""
    settings: Mapping[str, str | int | float | None] = field(default_factory=dict)
    """For presmoke's reports: arch, modes, make_jobs, timeout, cpu_run_timeout, werror."""
    suggestions: tuple[Suggestion, ...] = ()


@frozen(kw_only=True)
class Replanned:
    """The final plan takes the place of the draft, for all that has not started."""

    event: Literal["replanned"] = "replanned"
    at_s: float
    order: tuple[str, ...]
    run_order: tuple[str, ...] | None = None
    verify_order: tuple[str, ...] | None = None
    batches: tuple[PlannedBatch, ...] = ()
    predicted_s: float | None = None


@frozen(kw_only=True)
class RunResumed:
    """Stages that were still open were interrupted, and cases that were not run get a new turn."""

    event: Literal["run_resumed"] = "run_resumed"
    at_s: float
    resumed_at: datetime
    reopened: tuple[str, ...] = ()
    """The cases whose results are taken back, such as the set-up of a fixture. None had failed."""


@frozen()
class Edit:
    """A file that differs from the commit."""

    digest: str
    changed_epoch_s: float
    tracked: bool


@frozen(kw_only=True)
class EditsFound:
    """The uncommitted edits, by path. They are read while the first builds run, and on a resume."""

    event: Literal["edits_found"] = "edits_found"
    at_s: float
    at_epoch_s: float
    since_epoch_s: float
    """The run's commands cannot have changed a file before this."""
    files: Mapping[str, Edit]


@frozen(kw_only=True)
class CasesAdded:
    """Tests that could be listed only once something was built. They take the place of the case
    that stood for them, which gets no result of its own."""

    event: Literal["cases_added"] = "cases_added"
    at_s: float
    placeholder: str
    cases: tuple[PlannedCase, ...]


@frozen(kw_only=True)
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
    """All of its cards, ascending and separated by commas, as in NPUFLOW_CARD."""
    slot: int = 0
    """Among the slots of its card."""


@frozen(kw_only=True)
class StageEnded(StageFacts):
    event: Literal["stage_ended"] = "stage_ended"
    at_s: float
    case: str
    stage: Stage
    attempt: int
    inconclusive: bool = False
    """Whether the retry policy accepted the doubt, and so the case was tried again."""


@frozen(kw_only=True)
class CaseEnded:
    """A case's one final result. Cases that were not run get no such event."""

    event: Literal["case_ended"] = "case_ended"
    at_s: float
    case: str
    outcome: Outcome
    reason: str = ""
    blocked_by: str | None = None
    """For a blocked case, the prerequisite that did not pass. It may be outside the selection."""


@frozen(kw_only=True)
class BatchPassed:
    """Cases that passed one after another at their first attempt, with only a run and no log.

    It stands for the start, the end and the result of each.
    """

    event: Literal["batch_passed"] = "batch_passed"
    at_s: float
    card: str | None
    slot: int
    cases: tuple[str, ...]
    starts_s: tuple[float, ...]
    durations_s: tuple[float, ...]
    device_memory_bytes: tuple[int, ...] = ()
    """Empty if none is known."""


@frozen(kw_only=True)
class SlotChanged:
    event: Literal["slot_changed"] = "slot_changed"
    at_s: float
    card: str
    slot: int
    state: SlotState


@frozen(kw_only=True)
class CardQuarantined:
    event: Literal["card_benched"] = "card_benched"
    at_s: float
    card: str
    reason: str
    victims: tuple[str, ...] = ()
    """The cases whose failures on this card are blamed on it. A card can gain victims later."""


@frozen(kw_only=True)
class CardUsed:
    """What the vendor's tool said of a card from `start_s` until `at_s`, while we held it."""

    event: Literal["card_used"] = "card_used"
    at_s: float
    start_s: float
    card: str
    used_bytes: int
    """The highest sample, with the memory of every process on the card."""
    total_bytes: int
    busy: float | None = None
    """The mean share of the time in which it worked."""


@frozen(kw_only=True)
class Spilled:
    """A build waited for memory from `start_s` until `at_s`."""

    event: Literal["spilled"] = "spilled"
    at_s: float
    start_s: float
    case: str
    asked_bytes: int
    in_use_bytes: int


@frozen(kw_only=True)
class Notice:
    """Something that the user should know, and that changes no result."""

    event: Literal["notice"] = "notice"
    at_s: float
    message: str


@frozen()
class Stop:
    """Why a run ended before every case had a result."""

    reason: str
    exit_code: int


@frozen(kw_only=True)
class RunFailed:
    """A failure that belongs to no case, such as too little coverage. A resume keeps it."""

    event: Literal["run_failed"] = "run_failed"
    at_s: float
    reason: str


@frozen(kw_only=True)
class BudgetSpent:
    """The time ran out, and all that had begun has ended. The other cases leave the record."""

    event: Literal["budget_spent"] = "budget_spent"
    at_s: float


@frozen(kw_only=True)
class RunEnded:
    """Missing from the journal of a run that was killed."""

    event: Literal["run_ended"] = "run_ended"
    at_s: float
    finished_at: datetime
    stop: Stop | None = None
    dirty: bool = False
    """As in `RunStarted`, for a tree so large that git answered only during the run."""


Event = (
    RunStarted
    | Replanned
    | RunResumed
    | EditsFound
    | CasesAdded
    | StageStarted
    | StageEnded
    | CaseEnded
    | BatchPassed
    | SlotChanged
    | CardQuarantined
    | CardUsed
    | Spilled
    | Notice
    | RunFailed
    | BudgetSpent
    | RunEnded
)
