"""Threads that work for a flow: they have its context, and do not outstay it."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

_T = TypeVar("_T")


def start_thread(work: Callable[..., object], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=copy_context().run, args=(work, *args), daemon=True)
    thread.start()
    return thread


def until_done(work: Callable[[], _T], stop: Callable[[], None]) -> _T:
    """Prefect raises a signal as an exception in the main thread, at any point. So `work` runs in
    another, and a signal calls `stop` and lets it finish."""
    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(copy_context().run, work)
        try:
            return working.result()
        finally:
            if not working.done():
                stop()
