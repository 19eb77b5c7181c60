"""Where a run keeps its logs and its cases' files, inside its results folder."""

import hashlib
import re
from functools import lru_cache

from npuflow.suites.case import Stage

LOGS = "logs"
WORK = "work"
PREPARE_LOG = "prepare~.log"
"""The one file that a run writes before its journal."""
OUTPUT_VARIABLES = {"NPUFLOW_JUNIT": ".junit.xml", "NPUFLOW_METRICS": ".metrics.json"}
"""Each names a file beside the stage's log, with this ending in place of ".log"."""


def of_step(path: str, step: int) -> str:
    """Each command of a stage has output files of its own, so that none hides another's failure."""
    stem, dot, ending = path.rpartition(".")
    return f"{stem}.{step + 1}{dot}{ending}" if step else path


@lru_cache(maxsize=16)  # a stage asks several times
def file_name(case_id: str) -> str:
    """One short path component, whatever the case is called, and another for every case."""
    if re.fullmatch(r"\w[\w.-]{0,119}", case_id, re.ASCII):
        return case_id
    readable = re.sub(r"[^\w.-]+", "_", case_id, flags=re.ASCII)[-100:].strip("_.-")
    return f"{readable or 'case'}~{hashlib.sha256(case_id.encode()).hexdigest()[:10]}"


def log_name(case_id: str, stage: Stage, attempt: int) -> str:
    return f"{LOGS}/{file_name(case_id)}.{stage}{f'.{attempt}' if attempt > 1 else ''}.log"
