"""Enough of PyTorch for one pretend card: a caching allocator, and kernels that only take time."""

import os
from contextlib import contextmanager

import ledger


class OutOfMemoryError(RuntimeError):
    pass


class _Cuda:
    def __init__(self):
        self._card = None
        self._reserved = self._peak = 0

    @contextmanager
    def tensor(self, size):
        """Its memory stays reserved afterwards."""
        if self._card is None:
            self._card = int(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0])
        if not ledger.hold(self._card, max(size, self._reserved)):
            raise OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self._reserved = max(size, self._reserved)
        self._peak = max(self._peak, self._reserved)
        yield

    def kernel(self, seconds):
        ledger.run_kernel(self._card, seconds)

    def empty_cache(self):
        if self._reserved:
            self._reserved = 0
            ledger.hold(self._card, 0)

    def reset_peak_memory_stats(self, device=None):
        self._peak = self._reserved

    def memory_reserved(self, device=None):
        return self._reserved

    def max_memory_reserved(self, device=None):
        return self._peak

    def is_initialized(self):
        return self._card is not None

    def device_count(self):
        return len([card for card in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if card])

    def synchronize(self, device=None):
        pass


cuda = _Cuda()
