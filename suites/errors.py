"""The two kinds of error that end a command with a message instead of a traceback."""

from typing import ClassVar


class NpuflowError(Exception):
    """The message names the place, the cause and the fix."""

    exit_code: ClassVar[int]


class InputError(NpuflowError):
    """Bad arguments or input. Nothing ran."""

    exit_code = 2


class NoSuchCaseError(InputError):
    """The selection matches no case."""


class MachineError(NpuflowError):
    """The machine let us down: no healthy card, a full disk."""

    exit_code = 3
