"""Make standard output safe for a slow reader, and for one that has gone."""

import io
import select
import sys
from typing import Any


class _PatientFile(io.FileIO):
    """CI agents hand out pipes that do not block. The flag is theirs too, so we leave it set."""

    def write(self, data: Any, /) -> int:
        try:
            while (written := super().write(data)) is None:
                select.select((), (self,), ())
        except BrokenPipeError:  # as after `| head`, which changes nothing about a run's verdict
            return len(data)
        return written


def wrap_standard_streams() -> None:
    for name in ("stdout", "stderr"):
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            file = io.BufferedWriter(_PatientFile(stream.fileno(), "w", closefd=False))
            # With these errors, a case's name can be printed in any locale.
            text = io.TextIOWrapper(file, stream.encoding, "backslashreplace", line_buffering=True)
            setattr(sys, name, text)
