"""A shard's results as one archive of bounded size: its journal, and the logs that explain it."""

import io
import os
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath

from npuflow.records.journal import JOURNAL_NAME, read_record
from npuflow.records.layout import LOGS
from npuflow.records.outcomes import Outcome
from npuflow.records.record import Record
from npuflow.suites.errors import InputError

TAIL_BYTES = 64 * 2**10
ALL_TAILS_BYTES = 8 * 2**20
MAX_UNPACKED_BYTES = 2**30

_CUT = b"[The start of this log stayed on its host.]\n"


def pack(record: Record) -> bytes:
    """The more logs there are to send, the shorter their tails."""
    logs = [
        stage.log
        for case in record.cases.values()
        if case.outcome not in (Outcome.PASSED, Outcome.SKIPPED)
        for stage in case.stages
    ]
    # Those of `prepare` and of the probes, which no event names.
    named = {stage.log for case in record.cases.values() for stage in case.stages}
    logs += {f"{LOGS}/{log.name}" for log in (record.folder / LOGS).glob("*.log")} - named
    tail_bytes = min(TAIL_BYTES, ALL_TAILS_BYTES // max(1, len(logs)))
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(JOURNAL_NAME, (record.folder / JOURNAL_NAME).read_bytes())
        for log in logs:
            with suppress(OSError):
                archive.writestr(log, _tail(record.folder / log, tail_bytes))
    return packed.getvalue()


def _tail(path: Path, limit_bytes: int) -> bytes:
    with path.open("rb") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - limit_bytes))
        tail = file.read(limit_bytes)
    return _CUT + tail if start else tail


def unpack(packed: bytes, folder: Path) -> Record:
    """`folder` becomes a results folder. Nothing is written outside it."""
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"its results are larger than {MAX_UNPACKED_BYTES >> 20} MiB")
            logs = (name for name in archive.namelist() if PurePosixPath(name).parent.name == LOGS)
            archive.extractall(folder, [JOURNAL_NAME, *logs])
    except (zipfile.BadZipFile, zlib.error, KeyError) as error:
        raise InputError(f"its results arrived damaged ({error})") from None
    return read_record(folder)
