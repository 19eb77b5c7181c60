"""The trials of one bisect: start them, and keep their findings for after an interruption."""

import hashlib
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from npuflow.devices.locks import FolderLock
from npuflow.files.removal import remove
from npuflow.records.home import home
from npuflow.runner.bisect.target import BisectTarget
from npuflow.runner.bisect.trial import FINDING, RESULTS, Trial, TrialFinding, TrialOptions
from npuflow.runner.git.checkout import remove_checkout, remove_with_checkout
from npuflow.suites.errors import MachineError
from npuflow.suites.messages import Notify
from npuflow.suites.options import MACHINE
from npuflow.suites.text import one_line

KEPT_FOR_S = 14 * 86_400

_FINISHED = "finished"
_POLL_S = 0.05
_MAIN = "from npuflow.runner.bisect.trial import main; raise SystemExit(main())"


class StoppedEarlyError(Exception):
    """The caller's `stopped` came true."""


class Trials:
    """Each has a folder, COMMIT-N, that holds its worktree and then only its logs and finding."""

    def __init__(
        self,
        target: BisectTarget,
        case: str,
        options: TrialOptions,
        runs: int,
        stopped: Callable[[], bool],
    ) -> None:
        self._target, self._options, self._runs, self._stopped = target, options, runs, stopped
        self._case = case
        fields = type(options).model_fields
        # A bisect may go on with other cards or workers, but not with another question.
        question = {name: value for name, value in options if MACHINE not in fields[name].metadata}
        settings = [e.settings for e in target.tool_suite.entries] if target.tool_suite else []
        asked = repr((target.path, case, settings, target.links, options.device, question, runs))
        digest = hashlib.sha256(asked.encode(errors="backslashreplace")).hexdigest()[:12]
        self._root = options.results.absolute() if options.results else home() / "bisect"
        self.folder = self._root / f"bisect-{digest}"
        self._lock_fds: Sequence[int] = ()

    @contextmanager
    def opened(self, notify: Notify) -> Iterator[None]:
        """Trials inherit the lock, so those of a killed bisect are gone before the next begins."""
        with closing(FolderLock(self.folder, f"a bisect, process {os.getpid()}")) as lock:
            lock.acquire(self.folder, notify)
            self._lock_fds = lock.fds
            try:
                self._clear_old()
                self.folder.mkdir(parents=True, exist_ok=True)
                if self._options.results:  # which may lie in the user's checkout
                    (self.folder / ".gitignore").write_text("*\n")
                yield
            except OSError as error:
                raise MachineError(
                    f"Cannot write {error.filename or self.folder}: {error.strerror}. "
                    "Name another folder with --results DIR."
                ) from None

    def finish(self) -> None:
        """The next bisect of this case starts afresh, since the machine may have changed."""
        (self.folder / _FINISHED).touch()

    def commits(self) -> set[str]:
        """Those that have a finding."""
        return {path.parent.name.partition("-")[0] for path in self.folder.glob(f"*/{FINDING}")}

    def findings(self, commit: str) -> list[TrialFinding]:
        files = sorted(self.folder.glob(f"{commit}-*/{FINDING}"))
        return [TrialFinding.model_validate_json(file.read_bytes()) for file in files]

    def report(self, commit: str) -> Path | None:
        path = self.folder / f"{commit}-1" / RESULTS / "report.html"
        return path if path.exists() else None

    def run(self, commits: Sequence[str]) -> None:
        """All at once. Each may use any of the cards, and the cards' locks keep them apart."""
        with ExitStack() as running:
            trials = dict(running.enter_context(self._started(commit)) for commit in commits)
            while any(process.poll() is None for process in trials.values()):
                if self._stopped():
                    raise StoppedEarlyError
                if any(process.returncode for process in trials.values()):
                    break
                time.sleep(_POLL_S)
            for folder, process in trials.items():
                if process.returncode:
                    said = one_line((folder / "errors.log").read_text(errors="replace")[-600:], 600)
                    raise MachineError(
                        f"{folder.name[:12]} could not be tried: "
                        f"{said or f'its process ended with status {process.returncode}.'} "
                        "The same command continues the bisect."
                    )

    @contextmanager
    def _started(self, commit: str) -> Iterator[tuple[Path, subprocess.Popen[bytes]]]:
        folder = self.folder / f"{commit}-{len(self.findings(commit)) + 1}"
        remove_with_checkout(folder)
        folder.mkdir()
        trial = Trial(self._target, commit, self._case, self._options, self._runs, folder)
        with (
            (folder / "errors.log").open("wb") as log,
            subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=self._lock_fds,
            ) as process,
        ):
            assert process.stdin
            try:
                pickle.dump(trial, process.stdin)
                process.stdin.flush()
                yield folder, process
            finally:
                with suppress(BrokenPipeError):
                    process.stdin.close()
                process.wait()

    def _clear_old(self) -> None:
        others = () if self._options.results else self._root.glob("bisect-*")
        for folder in {self.folder, *others}:
            with suppress(FileNotFoundError):
                is_old = folder.stat().st_mtime < time.time() - KEPT_FOR_S
                if is_old or (folder == self.folder and (folder / _FINISHED).exists()):
                    for trial in folder.glob("*-*"):
                        remove_with_checkout(trial)
                    remove(folder)
        for trial in self.folder.glob("*-*"):
            remove_checkout(trial)  # of a trial that was killed
