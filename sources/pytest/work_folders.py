"""Give each test its work folder. One that a test leaves empty is renamed for the next test.

On some disks, removing a folder takes longer than a tiny test, and it would block the runner.
"""

import os
from contextlib import suppress
from pathlib import Path

from npuflow.sources.executor import StageRequest


class WorkFolders:
    def __init__(self) -> None:
        self._empty: list[Path] = []

    def make(self, request: StageRequest) -> None:
        folder = request.work_dir
        if folder in self._empty:
            self._empty.remove(folder)
        elif self._empty:
            with suppress(OSError):  # the folder has files from an earlier stage or attempt
                self._empty[-1].rename(folder)
                self._empty.pop()
                return
        request.make_work_dir()

    def give_back(self, folder: Path) -> None:
        with suppress(OSError):
            if not os.listdir(folder):  # noqa: PTH208 - for every test, and Paths cost more
                self._empty.append(folder)

    def remove_empty(self) -> None:
        while self._empty:
            with suppress(OSError):
                self._empty.pop().rmdir()
