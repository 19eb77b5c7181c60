"""Decide which failures are run again in a fresh process, at the price of an import each.

Most failures are wrong numbers, and leave their process healthy. So there must be a sign of damage:
the device's own error after an earlier failure, or the same error as another function had. A check
that fails again settles its kind of error.
"""

import re

from npuflow.sources.pytest.collected import Function
from npuflow.sources.pytest.pool import Worker
from npuflow.suites.case import Case

_OF_THE_DEVICE = re.compile(
    r"(?i)\b(cuda|hip|npu|acl|nccl|hccl)[ _]?(error|status)|cu(blas|dnn)_status|ai ?core"
    r"|illegal (memory|instruction)|device-side assert|device (is )?lost|launch fail"
)


class Rechecks:
    def __init__(self) -> None:
        self._settled: set[str] = set()
        self._symptoms: set[str] = set()
        self._spent: set[bool] = set()
        """Besides the device's errors, one check of an assertion and one of another exception may
        find nothing. This has whether each of those was an exception."""

    def culprit(
        self, worker: Worker, case: Case, function: Function, message: str, raised: bool
    ) -> Case | None:
        """Note a failure. If it is to be checked, return the test that may have caused it."""
        kind = _kind(message)
        latest = next(reversed(worker.failures.values()), None)
        first, its_function = worker.failures.setdefault(kind, (case, function))
        if not latest or kind in self._settled:
            return None
        if its_function == function and kind not in self._symptoms:
            is_new = first is case and is_of_the_device(message)
            return latest[0] if is_new and latest[1] != function else None
        if kind not in self._symptoms and not is_of_the_device(message):
            if raised in self._spent:
                return None
            self._spent.add(raised)
        culprit = latest[0] if first.id == case.id else first
        return None if culprit.id == case.id else culprit

    def checked(self, message: str, raised: bool, *, has_passed: bool) -> None:
        (self._symptoms if has_passed else self._settled).add(_kind(message))
        if has_passed:
            self._spent.discard(raised)


def is_of_the_device(message: str) -> bool:
    return bool(_OF_THE_DEVICE.search(message))


def _kind(message: str) -> str:
    """Other numbers make another error, unless the device has put them there."""
    if is_of_the_device(message):
        return re.sub(r"0x[0-9a-f]+|\d+", "0", message.partition("\n")[0])
    return re.sub(r"0x[0-9a-f]+", "0", message)
