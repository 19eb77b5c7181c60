"""Cases and suites as plain frozen values, whatever they were read from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Literal

DEFAULT_RUN_TIMEOUT_S = 120.0

Timeout = float | Literal["auto"] | None
"""Seconds, a limit learned from history, or no limit."""


class Stage(StrEnum):
    BUILD = "build"
    RUN = "run"
    VERIFY = "verify"


STAGES = tuple(Stage)


@dataclass(frozen=True, slots=True)
class Step:
    """One shell command of a stage. `kind` is the stage's name, or a finer one such as "clean"."""

    kind: str
    command: str


@dataclass(frozen=True, slots=True)
class Variant:
    """presmoke runs one case for several archs and modes."""

    arch: str
    mode: str


def case_id(name: str, variant: Variant | None) -> str:
    """What a case is known by in edges, history and the journal."""
    return f"{name} [{variant.arch} {variant.mode}]" if variant else name


@dataclass(frozen=True, slots=True)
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
    env: Mapping[str, str] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    """Ids of the cases that must have passed before this one builds."""
    after: tuple[str, ...] = ()
    """Ids of the cases that must have ended before this one runs."""
    group: str | None = None
    uses_card: bool = True
    """Whether the run stage takes a card, or else a slot of the CPU pool."""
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

    @property
    def id(self) -> str:
        return case_id(self.name, self.variant)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(stage for stage in STAGES if self.steps(stage))

    def steps(self, stage: Stage) -> tuple[Step, ...]:
        return (self.build, self.run, self.verify)[STAGES.index(stage)]

    def timeout(self, stage: Stage) -> Timeout:
        return (self.build_timeout, self.run_timeout, self.verify_timeout)[STAGES.index(stage)]


@dataclass(frozen=True, slots=True)
class Suggestion:
    """A remark on a case for the report, as presmoke makes them."""

    example: str
    category: str
    severity: str
    message: str
    hint: str


@dataclass(frozen=True, slots=True)
class Nightly:
    cron: str = "0 2 * * *"
    timezone: str | None = None
    """None is the host's zone."""


@dataclass(frozen=True, slots=True)
class Suite:
    """Acyclic, with unique case ids, and every edge ends at one of `cases`."""

    name: str
    path: Path
    """The suite file, or the root of a presmoke tree. Absolute."""
    folder: Path
    cases: tuple[Case, ...]
    is_presmoke: bool = False
    env_script: Path | None = None
    """Sourced once, for the environment of every command."""
    prepare: tuple[str, ...] = ()
    device: str | None = None
    """The kind of card that the suite asks for: "ascend", "cuda" or "host"."""
    probe: str | None = None
    """A command that passes on any healthy card, whatever the code under test does."""
    fatal_markers: tuple[str, ...] = ()
    """Regular expressions. Output that matches one fails its step, even with exit 0."""
    skip_marker: str | None = None
    """A regular expression. A step that exits 0 with matching output skips its case."""
    nightly: Nightly = Nightly()
    suggestions: tuple[Suggestion, ...] = ()
