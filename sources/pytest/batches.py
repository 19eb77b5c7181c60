"""Have a worker run a batch of quick tests, and hand on the one that is not a quiet pass."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from npuflow.sources.executor import QuietPass
from npuflow.sources.pytest.pool import Worker
from npuflow.sources.pytest.process import Message

_BATCH_S = 0.1
_GRACE_S = 0.05


@dataclass(slots=True)
class SentBatch:
    """worker/batch.py is the other end."""

    worker: Worker
    output: bytearray = field(default_factory=bytearray)
    """A quiet pass has none, so it is that of the test at which the batch stops."""
    since_s: float = 0.0
    """When that test started."""
    _number: int = 0
    _offset: int = 0

    async def run(self, orders: Sequence[Message]) -> bool:
        """Return whether the batch has ended with no test under way or unreported."""
        process = self.worker.process
        self.since_s, process.log = time.monotonic(), self.output.extend
        process.passes_file.unlink(missing_ok=True)
        request = {"orders": orders, "until_s": self.since_s + _BATCH_S}
        self._number = process.request({"do": "run_batch", **request})
        await process.until_answered(self._number, self.since_s + _BATCH_S + _GRACE_S)
        return process.peek(self._number) == {}

    def take_passes(self) -> tuple[list[QuietPass], list[bytes]]:
        """Those since the last call, each with its record."""
        file = self.worker.process.passes_file
        data = file.read_bytes() if file.exists() else b""
        lines = data[self._offset : data.rfind(b"\n") + 1].splitlines(keepends=True)
        self._offset += sum(map(len, lines))
        rows = [line.split(b" ", 3) for line in lines]
        passes = [QuietPass(float(row[0]), float(row[1]), int(row[2])) for row in rows]
        if passes:
            self.since_s = passes[-1].start_s + passes[-1].duration_s
        return passes, [row[3] for row in rows]

    async def last_reply(self, limit_s: float | None) -> Message | None:
        """That of the test after the passes that were taken. It is empty if none has started."""
        reply = await self.worker.process.reply(self._number, limit_s)
        for each, record in zip(*self.take_passes(), strict=True):
            facts = {"events": json.loads(record)["events"]}
            facts["device_memory_bytes"] = each.device_memory_bytes
            return {"status": "passed", "message": "", **facts}
        return reply
