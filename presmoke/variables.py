"""Read the variables of `run_presmoke.sh`. A flag wins over its variable; an empty one is unset."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from npuflow.presmoke.options import PresmokeOptions
from npuflow.runner.results.folder import new_folder
from npuflow.sources.presmoke.options import CASES
from npuflow.sources.presmoke.source import DEFAULT_ARCH, SOURCE
from npuflow.suites.errors import InputError
from npuflow.suites.frozen import frozen
from npuflow.suites.quantities import split_ids

_VARIABLES = {
    "arch": ("ARCH", "PRESMOKE_ARCH"),
    "modes": ("MODES", "MODE"),
    "schedule": ("SCHEDULE",),
    "schedule_file": ("SCHEDULE_FILE",),
    "schedule_report": ("SCHEDULE_REPORT",),
    "jobs": ("JOBS",),
    "make_jobs": ("MAKE_JOBS",),
    "cpu_run_slots": ("CPU_RUN_SLOTS",),
    "npu_slots": ("NPU_SLOTS",),
    "timeout": ("TIMEOUT",),
    "cpu_run_timeout": ("CPU_RUN_TIMEOUT",),
    "report_format": ("REPORT_FORMAT",),
}
_TRUE = ("1", "true", "yes", "on")


@frozen()
class CardRequest:
    """Logical ids."""

    cards: list[str] | None
    """None for every visible card."""
    primary: str
    retry: list[str]


def variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def find_root() -> Path:
    if named := variable("PROJECT_ROOT", "PRESMOKE_PROJECT_ROOT"):
        candidates = [Path(named).resolve()]
    else:
        candidates = [Path.cwd(), *Path.cwd().parents]
    for folder in candidates:
        with suppress(OSError):
            if SOURCE.locate(folder):
                return folder
    raise InputError(
        f"{candidates[0]}: has no {CASES}. Run this in the checkout, or set PROJECT_ROOT to it."
    )


def new_out_root(root: Path, arch: str) -> Path:
    stem = f"presmoke_{arch.replace('/', '_')}_{datetime.now():%Y%m%d_%H%M%S}"
    return new_folder(root / "presmoke_reports", stem)


def folders_among(arguments: Sequence[str]) -> PresmokeOptions:
    """The output folders that a command line names, though it cannot be parsed as a whole."""
    words = [word for argument in arguments for word in argument.split("=", 1)]
    values = {flag: Path(value) for flag, value in pairwise(words) if value[:1] not in ("", "-")}
    return PresmokeOptions(results=values.get("--results"), log_dir=values.get("--log-dir"))


def card_request() -> CardRequest:
    named = variable("NPU_CARDS", "PRESMOKE_SHARED_CARDS")
    return CardRequest(
        cards=None if named is None or named.lower() == "auto" else split_ids(named),
        primary=variable("PRIMARY_CARD") or "0",
        retry=split_ids(variable("RETRY_CARDS")) or [],
    )


def with_variables(flags: PresmokeOptions) -> PresmokeOptions:
    given = flags.model_dump(exclude_unset=True)
    values = {name: text for name, names in _VARIABLES.items() if (text := variable(*names))}
    merged: dict[str, Any] = {"arch": DEFAULT_ARCH, **values, **given}
    merged["werror"] = flags.werror or _is_on("PRESMOKE_WERROR", default=False)
    merged["schedule"] = given.get("schedule") or _schedule(merged)
    filtered = any([*flags.filter, *flags.exclude])
    strict = _is_on("STRICT_SCHEDULE", default=True) and not any(flags.exact_filter)
    merged["strict_schedule"] = (
        merged["schedule"] == "fixed" and not filtered and (flags.strict_schedule or strict)
    )
    try:
        return PresmokeOptions.model_validate(merged)
    except ValidationError as error:
        name = next(filter(variable, _VARIABLES[str(error.errors()[0]["loc"][0])]))
        raise InputError(_bad_value(name, error)) from None


def complaint(error: Exception) -> str:
    """Why the command line was not accepted."""
    cause = error.__cause__
    if not isinstance(cause, ValidationError):
        return str(error)
    return _bad_value(f"--{cause.errors()[0]['loc'][0]}".replace("_", "-"), cause)


def _bad_value(name: str, error: ValidationError) -> str:
    fault = error.errors()[0]
    why = fault["msg"].removeprefix("Value error, ")
    return f"{name} is {fault['input']!r}: {why[0].lower()}{why[1:]}."


def refuse_beside_presmoke(root: Path) -> None:
    """presmoke's own runner does not know our lock on the checkout, so we look at its lock."""
    folder = Path(variable("LOCK_DIR") or root / ".presmoke_locks" / "run_presmoke.lock")
    with suppress(OSError, ValueError):
        pid = int((folder / "pid").read_text())
        # A wrapper of the caller's own may take that lock around us.
        if Path(f"/proc/{pid}").exists() and pid not in _our_lineage():
            raise InputError(
                f"{folder}: presmoke is running in this checkout, as process {pid}. "
                "Wait for it to end."
            )


def _our_lineage() -> set[int]:
    import psutil  # off the path to the first case

    return {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}


def _schedule(merged: Mapping[str, Any]) -> str:
    if merged.get("schedule_file"):
        return str(merged.get("schedule", "fixed"))
    # The trees keep schedule files for the NPU only.
    if merged.get("schedule") == "fixed" and merged.get("modes", "npu") != "npu":
        return "default"
    return str(merged.get("schedule", "auto"))


def _is_on(name: str, default: bool) -> bool:
    text = variable(name)
    return default if text is None else text.lower() in _TRUE
