"""A suite as a plain frozen value, whatever it was read from."""

from collections.abc import Mapping
from dataclasses import field
from pathlib import Path

from npuflow.suites.case import Case
from npuflow.suites.entry import Entry
from npuflow.suites.frozen import frozen


@frozen()
class Suggestion:
    """A remark on a case for the report, as presmoke makes them."""

    example: str
    category: str
    severity: str
    message: str
    hint: str


@frozen()
class Nightly:
    cron: str = "0 2 * * *"
    timezone: str | None = None
    """None is the host's zone."""


@frozen()
class Suite:
    """Acyclic, with unique case ids, and every edge ends at one of `cases`."""

    name: str
    path: Path
    """The suite file, or the root of a presmoke tree. Absolute."""
    folder: Path
    cases: tuple[Case, ...]
    source_folder: Path | None = None
    """Where its sources are checked out, if that is not `folder`, as for a CTest build folder."""
    entries: tuple[Entry, ...] = ()
    """Each stands among `cases` as its template, until its source has listed its tests."""
    shell: tuple[str, ...] = ("bash", "-e", "-o", "pipefail", "-c")
    """The words before each command."""
    host_variables: frozenset[str] = frozenset()
    """The names in the cases' `env` that describe the host or the run, and not the case."""
    env_script: Path | None = None
    """Sourced once, for the environment of every command."""
    prepare: tuple[str, ...] = ()
    device: str | None = None
    """The kind of card that the suite asks for: "ascend", "cuda", "rocm" or "host"."""
    card_variable: str | None = None
    """The variable that selects its cards, if they are of some other vendor."""
    probe: str | None = None
    """A command that passes on any healthy card, whatever the code under test does."""
    fatal_markers: tuple[str, ...] = ()
    """Regular expressions. Output that matches one fails its step, even with exit 0."""
    skip_marker: str | None = None
    """A regular expression. A step that exits 0 with matching output skips its case."""
    nightly: Nightly = Nightly()
    suggestions: tuple[Suggestion, ...] = ()
    ignore_paths: tuple[str, ...] = ()
    """Globs of the files whose change affects only the cases that name them in `paths`."""
    literal_filters: bool = False
    """Whether filters add no prerequisites, and may name cases that the suite does not have."""
    schedule_file: Path | None = None
    """The order that `--schedule fixed` takes if no file is given."""
    options: Mapping[str, str] = field(default_factory=dict)
    """The options that shaped the cases, with the values that the source settled on."""
    settings: Mapping[str, str | int | float | None] = field(default_factory=dict)
    """Facts about the suite that the reports show."""
    command: tuple[str, ...] = ()
    """The words after `npuflow` that run this suite, if they are not `run PATH`."""
    repeat_env: Mapping[str, str] = field(default_factory=dict)
    """The variables that a command needs in order to repeat a case as it ran."""
    command_end: tuple[str, ...] = ()
    """The words that follow npuflow's own options in that command."""
