"""Give an attempt's logs the names and places that they have in presmoke."""

import shutil
from contextlib import suppress
from pathlib import Path

from npuflow.presmoke.output.attempts import PresmokeAttempt
from npuflow.reports.document import Document
from npuflow.reports.results import log_path


def place_logs(attempt: PresmokeAttempt, flat: str, folder: Path) -> Document:
    """The attempt's row, with the new paths."""
    row = attempt.row
    if not attempt.stages:
        return row
    stem = f"{flat}__{row['mode']}"
    (folder / "stages").mkdir(parents=True, exist_ok=True)
    stage_logs = [folder / "stages" / f"{stem}__{stage.stage}.log" for stage in attempt.stages]
    for stage, path in zip(attempt.stages, stage_logs, strict=True):
        _link(log_path(attempt.record, stage), path)
    case_log = folder / f"{stem}.log"
    _join(attempt, stage_logs, case_log)
    return row | {"log_file": str(case_log), "stage_log_files": list(map(str, stage_logs))}


def _link(source: Path, target: Path) -> None:
    """A copy where the file system has no hard links, and an empty file for a log that is gone."""
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        with target.open("xb") as copy, suppress(FileNotFoundError), source.open("rb") as log:
            shutil.copyfileobj(log, copy)


def step_fields(step: Document) -> str:
    return (
        f"duration_s={step['duration_s']:.3f} wait_s={step['wait_s']:.3f} "
        f"npu_slot={int(step['npu_slot'])}"
    )


def _join(attempt: PresmokeAttempt, stage_logs: list[Path], target: Path) -> None:
    row = attempt.row
    target.unlink(missing_ok=True)
    with target.open("xb") as out:

        def say(text: str) -> None:
            out.write(f"{text}\n".encode(errors="replace"))

        say(f"example={row['example']}\narch={row['arch']}\nmode={row['mode']}")
        for stage, path in zip(attempt.stages, stage_logs, strict=True):
            steps = [step for step in row["steps"] if step["stage"] == stage.stage]
            say("" if stage.card is None else f"\n[NPU card={stage.card}]")
            with path.open("rb") as log:
                shutil.copyfileobj(log, out)
            say("".join(f"\n[STEP] rc={step['rc']} {step_fields(step)}" for step in steps))
