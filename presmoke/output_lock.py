"""Take over the output folders of `npuflow presmoke`."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from npuflow.cli.options import notify
from npuflow.devices.locks import FolderLock
from npuflow.presmoke.options import PresmokeOptions
from npuflow.presmoke.output.folders import Places, clear, clear_state, write_status
from npuflow.presmoke.variables import variable
from npuflow.suites.errors import InputError


class Claim:
    """However a call ends, the folders that it has claimed tell of it and of no earlier one."""

    def __init__(self, stack: ExitStack) -> None:
        self.places: Places | None = None
        self._stack = stack

    def take(self, flags: PresmokeOptions, default: Path | None = None) -> PresmokeOptions:
        """Lock the output folders, if any is named, and clear them of earlier results."""
        out_root = variable("OUT_ROOT") or flags.results or default
        if not out_root:
            return flags
        places = Places.of(Path(out_root), flags.results, flags.log_dir)
        with folder_named():
            places.out_root.mkdir(parents=True, exist_ok=True)
        lock = FolderLock(places.out_root / "status.txt", f"presmoke, process {os.getpid()}")
        self._stack.enter_context(closing(lock))
        lock.acquire(places.out_root, notify)
        flags = self._with_timings_saved(flags)
        with folder_named():
            clear(places)
            write_status(places, None)
        self.places = places
        return flags

    def _with_timings_saved(self, flags: PresmokeOptions) -> PresmokeOptions:
        """The timings may be those of the last run in the very folder that is to be cleared."""
        if not (named := flags.schedule_report or variable("SCHEDULE_REPORT")):
            return flags
        from npuflow.history.timing_files import timing_files  # off the path to the first case

        source = Path(named)
        folders = [Path(f).resolve() for f in (variable("OUT_ROOT"), flags.results) if f]
        if not any(source.resolve().is_relative_to(folder) for folder in folders):
            return flags
        saved = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), source.name or "run")
        with suppress(InputError, OSError):  # the run says what is wrong with it
            for file in timing_files(source):
                copy = saved / file.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
            return flags.model_copy(update={"schedule_report": saved})
        return flags


def set_up_state(places: Places, resume: bool) -> None:
    """An install stamp from an earlier run would tell cases that a package is still there."""
    if not variable("PRESMOKE_SHARED_STATE_DIR"):
        os.environ["PRESMOKE_SHARED_STATE_DIR"] = str(places.state)
        if not resume:
            clear_state(places)
    with folder_named():
        Path(os.environ["PRESMOKE_SHARED_STATE_DIR"]).mkdir(parents=True, exist_ok=True)


@contextmanager
def folder_named() -> Iterator[None]:
    try:
        yield
    except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
        raise InputError(
            f"{error.filename}: {error.strerror}. Name folders where you may write, in OUT_ROOT, "
            "--results and --log-dir."
        ) from None
