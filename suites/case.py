"""A case as a plain frozen value, whatever it was read from."""

import math
from collections.abc import Mapping
from dataclasses import field
from enum import StrEnum
from itertools import compress, product
from pathlib import Path
from typing import Literal

from npuflow.suites.frozen import frozen

DEFAULT_RUN_TIMEOUT_S = 120.0
USUAL_SKIP_CODES = (77,)  # as in Automake and Meson
ALL_CARDS = math.inf
"""For `Case.cards`, until the run knows how many cards it has."""

Timeout = float | Literal["auto"] | None
"""Seconds, a limit learned from history, or no limit."""


class Stage(StrEnum):
    BUILD = "build"
    RUN = "run"
    VERIFY = "verify"


STAGES = tuple(Stage)

# A million cases share these few tuples.
_PRESENCES = {(b, r, v): (b, r, v) for b, r, v in product((False, True), repeat=3)}
_STAGES_BY_PRESENCE = {has: tuple(compress(STAGES, has)) for has in _PRESENCES}


@frozen()
class Step:
    """One shell command of a stage. `kind` is the stage's name, or a finer one such as "clean"."""

    kind: str
    command: str
    uses_card: bool = False
    """Whether this last step of a build needs the card, and so is moved to the run stage."""


@frozen()
class Variant:
    """presmoke runs one case for several archs and modes."""

    arch: str
    mode: str


@frozen()
class MetricRule:
    """How much worse than its baseline a metric may be."""

    better: Literal["lower", "higher"]
    tolerance: float
    """A fraction of the baseline: 0.05 is 5%."""


@frozen()
class Definition:
    """Where a case is written, and what sets it apart from the others of its function."""

    file: str = ""
    """Relative to the suite's folder."""
    function: str = ""
    """A test function with its class, or a matrix entry."""
    params: Mapping[str, str] = field(default_factory=dict)


def case_id(name: str, variant: Variant | None) -> str:
    """What a case is known by in edges, history and the journal."""
    return f"{name} [{variant.arch} {variant.mode}]" if variant else name


@frozen()
class Case:
    name: str
    cwd: Path
    build: tuple[Step, ...] = ()
    run: tuple[Step, ...] = ()
    verify: tuple[Step, ...] = ()
    cleanup: tuple[Step, ...] = ()
    """Run after a pass, once no other case can still need the build. Its result is ignored."""
    variant: Variant | None = None
    family: str | None = None
    """The matrix entry that the case came from; its siblings share it."""
    definition: Definition | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    """Ids of the cases that must have passed before this one builds."""
    after: tuple[str, ...] = ()
    """Ids of the cases that must have ended before this one runs."""
    group: str | None = None
    cards: float = 1
    """What the run stage takes: a number of cards, a share of one, or 0 for a CPU slot."""
    locks: tuple[str, ...] = ()
    """Names that the run stage holds, against every run on the host."""
    build_timeout: Timeout = None
    run_timeout: Timeout = DEFAULT_RUN_TIMEOUT_S
    verify_timeout: Timeout = None
    retries: int | None = None
    """None leaves it to the run's `--retries`."""
    xfail: str | None = None
    skip: str | None = None
    memory_bytes: int | None = None
    """What the build needs, if declared."""
    batch: bool = True
    skip_exit_codes: tuple[int, ...] | None = ()
    """None is `USUAL_SKIP_CODES`."""
    tags: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    """Globs, relative to the suite's folder, of the files whose change affects the case."""
    junit: tuple[str, ...] = ()
    """Globs, relative to `cwd`, of the JUnit files that the case must write."""
    metrics: Mapping[str, MetricRule] = field(default_factory=dict)

    # No suite file has keys for the fields below. Sources set them.
    entry: str | None = None
    """The name of the entry that listed the case. That entry's executor carries it out."""
    sequence: str | None = None
    """The runs of one sequence follow each other in the suite's order, on the same cards."""
    splittable: bool = False
    """Whether the planner may cut the case's sequence into several."""
    cpu_slots: int = 1
    """How many slots of the CPU pool a run takes if it uses no card."""
    serial: bool = False
    """Whether no other run may overlap this one."""
    builds_last: bool = False
    """Whether its build ends only with those of the others, and so must not take a worker early."""
    measures_speed: bool = False
    """Whether its own tool times it, as a benchmark."""
    companions: tuple[str, ...] = ()
    """Ids of the cases that are selected whenever this one is, such as its fixtures."""
    keeps_timeout: bool = False
    """Whether `--timeout` leaves `run_timeout` alone."""
    writes_in_cwd: bool = False
    """Whether its run leaves files in `cwd`, so that two repeats of it must not overlap."""
    always_selected: bool = False
    """Whether it is left out only by `--exclude`, or by names that are all found elsewhere. It is
    for a file whose tests could not be listed, since any of them might fit the selection."""
    placeholder: bool = False
    """Whether it stands for tests that can be listed only once something is built."""

    # The run sets these.
    repeat_of: str | None = None
    """Under `--repeat`, the name of the case that this is one repeat of."""
    is_build_of_repeats: bool = False
    """Under `--repeat`, whether this is the one build that the repeats of a case share."""
    work_name: str | None = None
    """What its work folder is named for, if not for its own id."""
    chosen_because: str = ""
    """Under `--changed-since`, why it was selected."""
    blocked_by: str | None = None
    """If the case is skipped because a prerequisite cannot pass, the id of that prerequisite."""

    @property
    def uses_card(self) -> bool:
        return self.cards > 0

    @property
    def skip_codes(self) -> tuple[int, ...]:
        return USUAL_SKIP_CODES if self.skip_exit_codes is None else self.skip_exit_codes

    @property
    def needs_whole_cards(self) -> bool:
        """Numbers that are judged against a baseline are measured with no neighbour on the card."""
        return bool(self.metrics) or self.measures_speed

    @property
    def id(self) -> str:
        return case_id(self.name, self.variant) if self.variant else self.name

    @property
    def original_id(self) -> str:
        """The id, or for a repeat the id of the case that it repeats."""
        return case_id(self.repeat_of or self.name, self.variant)

    @property
    def function(self) -> str:
        """What it has in common with the cases that differ from it only in their parameters."""
        if self.definition and self.definition.function:
            return f"{self.definition.file}::{self.definition.function}"
        return self.family or self.original_id

    @property
    def stages(self) -> tuple[Stage, ...]:
        return _STAGES_BY_PRESENCE[self.has_stage]

    @property
    def has_stage(self) -> tuple[bool, bool, bool]:
        return _PRESENCES[bool(self.build), bool(self.run), bool(self.verify)]

    def steps(self, stage: Stage) -> tuple[Step, ...]:
        return (self.build, self.run, self.verify)[STAGES.index(stage)]

    def timeout(self, stage: Stage) -> Timeout:
        return (self.build_timeout, self.run_timeout, self.verify_timeout)[STAGES.index(stage)]
