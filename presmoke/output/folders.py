"""Where presmoke's files go, what they are called, and how an earlier run's are removed."""

import hashlib
import os
import re
from datetime import datetime
from pathlib import Path

from npuflow.files.atomic import write_atomically
from npuflow.files.removal import remove
from npuflow.reports.writer import REPORT_FILES
from npuflow.sources.presmoke.tree import MODES
from npuflow.suites.frozen import frozen

_RUN_FOLDER = "npuflow-run"
_TOP_FILES = (
    "effective_rc.txt",
    "status.txt",
    "junit.xml",
    "FINAL_REPORT.md",
    "ALL_CASE_TIMINGS.tsv",
    "FAILURES.tsv",
)
_RESULT_FILES = ("report.json", "report.md", "suggestions.md")
_NAME_BYTES = 160  # of a file system's 255, leaving room for what stands around a name


@frozen()
class OutputFolders:
    out_root: Path
    results: Path | None
    """For one report of all cards, as the module's `--results` gives."""
    log_dir: Path | None
    report_format: str = "all"

    @classmethod
    def of(cls, out_root: Path, results: Path | None, log_dir: Path | None) -> "OutputFolders":
        results = results and results.absolute()
        log_dir = log_dir.absolute() if log_dir else results and results / "logs"
        return cls(out_root.absolute(), results, log_dir)

    @property
    def state(self) -> Path:
        return self.out_root / ".state"

    def run_folder(self, retry: int = 0) -> Path:
        """The results folder of the run itself, or of one of its retries."""
        return (
            self.out_root / _RUN_FOLDER / f"retry-{retry}" if retry else self.out_root / _RUN_FOLDER
        )


class FileNames:
    """Hands out file names, none of them twice."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def unique(self, name: str) -> str:
        free, number = name, 1
        while free in self._taken:
            number += 1
            free = f"{name}~{number}"
        self._taken.add(free)
        return free

    def flat(self, case: str) -> str:
        """presmoke's flat name, unless that is too long, or unfit for its lists of paths."""
        flat = case.replace("/", "__")
        safe = re.sub(r"[\x00-\x1f\x7f;|]", "_", flat)
        safe = safe.encode(errors="replace")[-_NAME_BYTES:].decode(errors="ignore")
        if safe != flat:
            safe += f"~{hashlib.sha256(os.fsencode(case)).hexdigest()[:10]}"
        return self.unique(safe)


def clear(outputs: OutputFolders) -> None:
    """Remove what goes by the name of one of presmoke's outputs, and nothing else.

    Our own journal and logs stay, for `--resume` and `npuflow report`.
    """
    root = outputs.out_root
    stale = [root / name for name in _TOP_FILES]
    stale += [outputs.run_folder() / name for name in REPORT_FILES]
    stale += outputs.run_folder().glob("retry-*")
    for folder in (*root.glob("full_card*"), *root.glob("retry_*_card*")):
        if folder.is_symlink() or (folder / "meta.txt").exists() or (folder / "results").is_dir():
            stale.append(folder)
    if outputs.results:
        outputs.results.mkdir(parents=True, exist_ok=True)
        stale += [outputs.results / name for name in _RESULT_FILES]
    if outputs.log_dir:
        outputs.log_dir.mkdir(parents=True, exist_ok=True)
        for mode in MODES:
            stale += outputs.log_dir.glob(f"*__{mode}.log")
            stale += outputs.log_dir.glob(f"stages/*__{mode}__*.log")
    for path in stale:
        remove(path)


def clear_state(outputs: OutputFolders) -> None:
    remove(outputs.state)


def write_status(outputs: OutputFolders, exit_code: int | None) -> None:
    """Until the run has a verdict it reads as failed, which is what a killed run leaves."""
    state = "running" if exit_code is None else "failed" if exit_code else "success"
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    rc = "" if exit_code is None else exit_code
    write_atomically(
        outputs.out_root / "status.txt", f"status={state}\nrc={rc}\nupdated_at={now}\n"
    )
    write_atomically(outputs.out_root / "effective_rc.txt", f"{int(exit_code != 0)}\n")
