"""How a case failed, in a form that stays the same from one commit to the next."""

import linecache
from pathlib import Path

from npuflow.records.record import CaseRecord, Record
from npuflow.records.signature import signature
from npuflow.reports.results import last_stage, log_path


def way_of_failing(record: Record, case: CaseRecord) -> str:
    stage = last_stage(case)
    if not stage or not stage.failed:
        return str(case.outcome)
    found = signature(stage, log_path(record, stage))
    # Two assertions of one test may read the same. Their lines move, so their text stands for them.
    file, _, line = found.place.rpartition(":")
    if not found.kind.endswith("AssertionError") or not line.isdecimal():
        return f"{stage.stage} {found}"
    suite = Path(record.start.suite_path)
    source = linecache.getline(str((suite if suite.is_dir() else suite.parent) / file), int(line))
    return f"{stage.stage} {found} {''.join(source.split())}"
