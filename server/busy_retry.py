"""Repeat a request that SQLite turned away, so that Prefect's UI never sees the 503.

A transaction that began by reading fails at once if it then wants to write while another does. No
timeout covers that. Prefect's Python client tries again, and its UI does not.
"""

import asyncio
import random
from collections.abc import Iterator

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_TRIES = 40
_BUSY = 503


class RetryWhenBusy:
    """The failed transaction was rolled back, so the request is safe to repeat."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] in ("GET", "HEAD"):
            return await self._app(scope, receive, send)
        body = [await receive()]
        while body[-1].get("more_body"):
            body.append(await receive())
        for tries_left in reversed(range(_TRIES)):
            attempt = _RequestTry(iter(body), receive, send, may_fail=not tries_left)
            try:
                await self._app(dict(scope), attempt.receive, attempt.send)
            except Exception:  # Prefect answers first, and then raises the database's error
                if not attempt.was_busy:
                    raise
            if not attempt.was_busy:
                return None
            await asyncio.sleep(random.uniform(0.01, 0.15))
        return None


class _RequestTry:
    def __init__(
        self, body: Iterator[Message], receive: Receive, send: Send, may_fail: bool
    ) -> None:
        self.was_busy = False
        self._body, self._receive, self._send, self._may_fail = body, receive, send, may_fail

    async def receive(self) -> Message:
        return next(self._body, None) or await self._receive()

    async def send(self, message: Message) -> None:
        self.was_busy |= message.get("status") == _BUSY and not self._may_fail
        if not self.was_busy:
            await self._send(message)
