"""Answer a runner's requests for the cards' limits, and keep them through an outage."""

import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from uuid import UUID

import httpx

from npuflow.runner.flow.messages import (
    LEASE_S,
    UNKNOWN_LEASE,
    Acquire,
    LimitAnswer,
    LimitState,
    Release,
)
from npuflow.server.api import Api, is_refusal
from npuflow.server.limits import CardLimit

_RETRY_S = 0.5
_LOOK_S = 3.0  # for each slot of a card, so that more slots do not make more requests
_STRANDED_S = 1.5 * LEASE_S  # a full limit whose holder has no lock, and outlasts its lease
_RETURN_S = 20.0  # a restarted server is slow at first, but a worker kills a cancelled flow at 30 s


class LimitKeeper:
    """One thread a slot, which brings the server in line with the slot's latest request."""

    def __init__(self, api: Api, flow_run: UUID, send: Callable[[LimitAnswer], None]) -> None:
        self._api = api
        self._flow_run = flow_run
        self._send = send
        self._slots: dict[int, _LeaseHolder] = {}

    def handle(self, request: Acquire | Release) -> None:
        if isinstance(request, Acquire) and request.slot not in self._slots:
            limit = CardLimit(self._api, request.card, request.size, self._flow_run)
            self._slots[request.slot] = _LeaseHolder(limit, self._send)
        self._slots[request.slot].requests.put(request)

    def close(self) -> None:
        """Start to give back whatever is still held."""
        for slot in self._slots.values():
            slot.requests.put(None)

    def await_returned(self) -> None:
        """Call it before the client closes, or a slot stays taken until the card's next run."""
        give_up_at = time.monotonic() + _RETURN_S
        for slot in self._slots.values():
            slot.thread.join(max(0.0, give_up_at - time.monotonic()))


class _LeaseHolder:
    def __init__(self, limit: CardLimit, send: Callable[[LimitAnswer], None]) -> None:
        self.requests: SimpleQueue[Acquire | Release | None] = SimpleQueue()
        """None is the last."""
        self._limit = limit
        self._send = send
        self._held = False
        self._full_since: float | None = None
        self.thread = threading.Thread(target=self._serve, daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        request, wait_s = self._next(None), None
        while request or self._limit.lease:
            state: LimitState
            try:
                state = self._step(wanted=isinstance(request, Acquire))
            except httpx.HTTPError as error:
                if not request and is_refusal(error):
                    return
                state = "unreachable"
            if request:
                lease, name = self._limit.lease, self._limit.name
                self._send(LimitAnswer(request.slot, request.number, state, lease, name))
            elif state == "released":
                return
            look_s = min(_LOOK_S * self._limit.size, LEASE_S / 6)
            wait_s = {"held": look_s, "closed": 2 * _RETRY_S, "released": None}.get(state, _RETRY_S)
            try:
                request = self._next(wait_s)
            except Empty:
                continue

    def _next(self, wait_s: float | None) -> Acquire | Release | None:
        request = self.requests.get(timeout=wait_s)
        if isinstance(request, Acquire):
            self._limit.lease = self._limit.lease or request.left
        self._held, self._full_since = False, None
        return request

    def _step(self, wanted: bool) -> LimitState:
        if not wanted:
            self._limit.give_back()
            return "released"
        state = self._limit.keep() if self._held else self._limit.try_take()
        self._held = bool(self._limit.lease)
        if state != "full":
            self._full_since = None
            return state
        self._full_since = self._full_since or time.monotonic()
        if time.monotonic() - self._full_since > _STRANDED_S:
            self._limit.lease = UNKNOWN_LEASE
        return "full"
