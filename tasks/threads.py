"""Threads that work for a flow: they have its context, and do not outstay it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from typing import Any, TypeVar

_T = TypeVar("_T")


def start_thread(work: Callable[..., object], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=copy_context().run, args=(work, *args), daemon=True)
    thread.start()
    return thread


def in_thread(work: Callable[..., _T], *args: Any) -> Future[_T]:
    result: Future[_T] = Future()

    def run() -> None:
        try:
            result.set_result(work(*args))
        except Exception as error:
            result.set_exception(error)

    start_thread(run)
    return result


def until_done(work: Callable[[], _T], stop: Callable[[], None]) -> _T:
    """Prefect raises a signal as an exception in the main thread, at any point. So `work` runs in
    another, and a signal calls `stop` and lets it finish."""
    working = in_thread(work)
    try:
        return working.result()
    finally:
        stop()
        wait([working])
