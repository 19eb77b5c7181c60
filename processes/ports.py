"""Give each command ports of its own, for the libraries whose default port is always the same.

Two tests of collectives would otherwise meet on it, though they have different cards.
"""

import errno
import socket
from contextlib import suppress

# HCCL takes a port for each chip from its base. Tests often add a small number to MASTER_PORT.
_BLOCK = 64
_OFFSETS = {"HCCL_IF_BASE_PORT": 0, "MASTER_PORT": 32, "PET_MASTER_PORT": 32}  # PET is torchrun


class PortBlocks:
    """A block that this process has claimed stays its own, and serves one command at a time."""

    def __init__(self, start: int, end: int) -> None:
        self._untried = iter(range(start, end, _BLOCK))
        self._free: list[int] = []

    def take(self) -> int | None:
        """The first port of a block. None if the host has no block left."""
        if self._free:
            return self._free.pop()
        with suppress(OSError):  # with no descriptor to spare, the command keeps the defaults
            return next(filter(_claim, self._untried), None)
        return None

    def give_back(self, first: int | None) -> None:
        if first is not None:
            self._free.append(first)


# Both lie below PyTorch's default of 29500, which tests also write out, and below all ephemeral
# ports. They are apart so that a hundred builds cannot take the ports of the tests.
CARD_PORTS = PortBlocks(12_288, 24_576)
CPU_PORTS = PortBlocks(24_576, 29_440)


def port_variables(first: int | None) -> dict[str, str]:
    if first is None:
        return {}
    return {name: str(first + offset) for name, offset in _OFFSETS.items()}


def _claim(first: int) -> bool:
    """An abstract socket's name is unique wherever a port is, and is free again once we exit."""
    with socket.socket(socket.AF_UNIX) as claim, socket.socket() as probe:
        try:
            claim.bind(f"\0npuflow-ports-{first}")
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", first + _OFFSETS["MASTER_PORT"]))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        claim.detach()
        return True
