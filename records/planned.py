"""What the journal keeps of a run's plan: its cases, batches, shard and budget."""

from collections.abc import Mapping
from dataclasses import field
from typing import NamedTuple

from npuflow.records.outcomes import NO_METRICS, Status
from npuflow.scheduling.workload import Estimate
from npuflow.suites.case import Definition, Stage, Variant, case_id
from npuflow.suites.coverage import Coverage
from npuflow.suites.frozen import frozen


class Repeat(NamedTuple):
    command: tuple[str, ...]
    env: Mapping[str, str]


@frozen()
class PlannedCase:
    name: str
    stages: tuple[Stage, ...]
    variant: Variant | None = None
    family: str | None = None
    definition: Definition | None = None
    needs: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    group: str | None = None
    cards: float = 1
    """As in `Case`, where `all` has become a number."""
    locks: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    sequence: str | None = None
    splittable: bool = False
    needs_whole_cards: bool = False
    cpu_slots: int = 1
    serial: bool = False
    builds_last: bool = False
    repeat_of: str | None = None
    chosen_because: str = ""
    repeat: Repeat | None = None
    """In a merge, how its own shard repeats a case, if that is not how the whole run does."""
    estimate: Estimate | None = None
    """What the plan assumed. `memory_bytes` is the declared need, or else the learned one."""
    usual: Estimate | None = None
    """What this very case took in earlier runs."""
    last_status: Status | None = None
    """Its last result on this run's branch, or else on the default branch."""
    failing_since: str | None = None
    """If that was a failure, the commit of the first failure in the row."""
    last_good: str | None = None
    """The commit of its last pass."""
    flaky_rate: float | None = None
    """The share of its recent runs that passed only on a retry."""
    usual_metrics: Mapping[str, float] = field(default_factory=lambda: NO_METRICS)

    @property
    def id(self) -> str:
        return case_id(self.name, self.variant) if self.variant else self.name

    @property
    def original_id(self) -> str:
        """The id, or for a repeat the id of the case that it repeats."""
        return case_id(self.repeat_of or self.name, self.variant)

    @property
    def uses_card(self) -> bool:
        return self.cards > 0


@frozen()
class PlannedBatch:
    cases: tuple[str, ...]
    by_stage: bool
    mode: str


@frozen()
class Shard:
    number: int
    """From 1."""
    count: int
    suite_cases: tuple[str, ...]
    """The ids that all shards together must cover."""


@frozen()
class Budget:
    limit_s: float
    left_out: int
    """How many cases it did not choose. The journal does not name them."""
    whole: Coverage
    """What there is to cover in the selection, with that of all other shards."""


@frozen()
class PinnedFailures:
    count: int
    since: str | None
    """The date of the oldest."""
