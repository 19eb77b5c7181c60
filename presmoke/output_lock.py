"""Take over the output folders of `npuflow presmoke`."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from npuflow.devices.locks import FolderLock
from npuflow.presmoke.options import PresmokeOptions
from npuflow.presmoke.output.folders import OutputFolders, clear, clear_state, write_status
from npuflow.presmoke.variables import variable
from npuflow.suites.errors import InputError
from npuflow.suites.messages import Notify


class OutputLock:
    """However a call ends, the folders that it has locked tell of it and of no earlier one."""

    def __init__(self, stack: ExitStack, notify: Notify) -> None:
        self.outputs: OutputFolders | None = None
        self._stack = stack
        self._notify = notify

    def acquire(self, flags: PresmokeOptions, default: Path | None = None) -> PresmokeOptions:
        """Lock the output folders, if any is named, and clear them of earlier results."""
        out_root = variable("OUT_ROOT") or flags.results or default
        if not out_root:
            return flags
        outputs = OutputFolders.of(Path(out_root), flags.results, flags.log_dir)
        with explaining_folder_errors():
            outputs.out_root.mkdir(parents=True, exist_ok=True)
        lock = FolderLock(outputs.out_root / "status.txt", f"presmoke, process {os.getpid()}")
        self._stack.enter_context(closing(lock))
        lock.acquire(outputs.out_root, self._notify)
        flags = self._with_timings_saved(flags)
        with explaining_folder_errors():
            clear(outputs)
            write_status(outputs, None)
        self.outputs = outputs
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


def set_up_state(outputs: OutputFolders, resume: bool) -> None:
    """An install stamp from an earlier run would tell cases that a package is still there."""
    if not variable("PRESMOKE_SHARED_STATE_DIR"):
        os.environ["PRESMOKE_SHARED_STATE_DIR"] = str(outputs.state)
        if not resume:
            clear_state(outputs)
    with explaining_folder_errors():
        Path(os.environ["PRESMOKE_SHARED_STATE_DIR"]).mkdir(parents=True, exist_ok=True)


@contextmanager
def explaining_folder_errors() -> Iterator[None]:
    try:
        yield
    except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
        raise InputError(
            f"{error.filename}: {error.strerror}. Name folders where you may write, in OUT_ROOT, "
            "--results and --log-dir."
        ) from None
