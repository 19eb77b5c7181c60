"""What the runner and a supervisor say to each other.

These are named tuples, since importing dataclasses would slow the supervisor's start.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from types import MappingProxyType
from typing import NamedTuple


class Fork(NamedTuple):
    """The only message to the fork server. It carries a channel for each of its supervisors."""

    supervisors: int


class Setup(NamedTuple):
    """The first message. It carries `fds` descriptors to hold."""

    ids: range
    """Those that its commands will have, and no other supervisor's. Each is also a mark."""
    environ: Mapping[str, str]
    exclusive: bool
    fds: int


class Command(NamedTuple):
    shell: str
    cwd: str | PathLike[str]
    log: str | PathLike[str]
    append: bool = False
    env: Mapping[str, str] = MappingProxyType({})
    """On top of the supervisor's environment."""
    timeout_s: float | None = None
    fatal_markers: Sequence[str] = ()
    skip_markers: Sequence[str] = ()
    argv: Sequence[str] = ()
    """What to start in place of `/bin/sh -c shell`. The log still shows `shell`."""
    raw_output: str | PathLike[str] = ""
    """A file that also gets the output, with nothing added. Too much of it is a fatal marker."""
    ends_with_output: bool = False
    """Whether it lasts until its children have closed its output too. Those that are then left are
    ended only on a card. Elsewhere they live as long as the supervisor."""
    lingers: bool = False
    """Whether those that are left live on, on a card too, until it is stopped. Its end is then
    reported twice: first as `lingering`, and again once they are gone."""
    timeout_signal: int = 0
    """At its timeout, its first process gets this signal, and then `grace_s` in which to exit."""
    grace_s: float = 0.0


class Start(NamedTuple):
    """It carries `fds` descriptors."""

    id: int
    command: Command
    fds: int


class StopCommand(NamedTuple):
    id: int


class SetTimeout(NamedTuple):
    id: int
    timeout_s: float | None


class Pause(NamedTuple):
    paused: bool


class Ready(NamedTuple):
    pass


class Started(NamedTuple):
    id: int
    pid: int


class Finished(NamedTuple):
    rc: int
    started_at: float
    """By `time.monotonic`, which all processes of a host share."""
    ended_at: float
    """When the last of its processes was gone."""
    timed_out: bool = False
    stopped: bool = False
    peak_bytes: int = 0
    leaked: int = 0
    survivors: int = 0
    """Processes that outlived KILL."""
    fatal_marker: str = ""
    """The text that matched, or why the output could not be searched."""
    skip_marker: str = ""
    error: str = ""
    """Why it could not start, or was lost."""
    log_error: str = ""
    shortage: str = ""
    """What the host ran out of, with the fix. The command is then not to blame for `rc`."""
    paused_s: float = 0.0
    """How long it was paused between its start and its end, which its timeout leaves out."""
    signal: int = 0
    """The signal that ended its first process, if one did."""
    lingering: bool = False
    """Whether a command that `lingers` has left processes, which live on."""
    device_bytes: int = 0
    """The most memory that a sample saw it use on one card. 0 if none saw any."""


class Ended(NamedTuple):
    id: int
    finished: Finished


class Leaving(NamedTuple):
    """The last message of a supervisor that has reported on every command that it read."""


Request = Setup | Start | StopCommand | SetTimeout | Pause
Reply = Ready | Started | Ended | Leaving
