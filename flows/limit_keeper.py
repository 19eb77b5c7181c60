"""Answer the runner's requests for the cards' limits, and keep them through an outage."""

import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient

from npuflow.processes.channel import Message
from npuflow.runner.leases import LEASE_S, UNKNOWN_LEASE
from npuflow.server.api import is_refusal
from npuflow.server.limits import CardLimit
from npuflow.tasks.threads import start_thread

_RETRY_S = 0.5
_RENEW_S = LEASE_S / 6
_STRANDED_S = 1.5 * LEASE_S  # a full limit whose holder has no lock, and outlasts its lease
_RETURN_S = 20.0  # a restarted server is slow at first, but a worker kills a cancelled flow at 30 s


class LimitKeeper:
    """One thread a slot, which brings the server in line with the slot's latest request."""

    def __init__(
        self, client: SyncPrefectClient, flow_run: UUID, send: Callable[[Message], None]
    ) -> None:
        self._client = client
        self._flow_run = flow_run
        self._send = send
        self._slots: dict[int, _SlotGrant] = {}

    def handle(self, request: Message) -> None:
        if request["slot"] not in self._slots:
            limit = CardLimit(self._client, request["card"], request["size"], self._flow_run)
            self._slots[request["slot"]] = _SlotGrant(limit, self._send)
        self._slots[request["slot"]].requests.put(request)

    def close(self) -> None:
        """Start to give back whatever is still held."""
        for slot in self._slots.values():
            slot.requests.put({"type": "close"})

    def await_returned(self) -> None:
        """Call it before the client closes, or a slot stays taken until the card's next run."""
        give_up_at = time.monotonic() + _RETURN_S
        for slot in self._slots.values():
            slot.thread.join(max(0.0, give_up_at - time.monotonic()))


class _SlotGrant:
    def __init__(self, limit: CardLimit, send: Callable[[Message], None]) -> None:
        self.requests: SimpleQueue[Message] = SimpleQueue()
        self._limit = limit
        self._send = send
        self._held = False
        self._full_since: float | None = None
        self.thread = start_thread(self._serve)

    def _serve(self) -> None:
        request: Message = {}
        wait_s = None
        while request.get("type") != "close" or self._limit.lease:
            try:
                request = self.requests.get(timeout=wait_s)
                self._limit.lease = self._limit.lease or request.get("left", "")
                self._held, self._full_since = False, None
            except Empty:
                pass
            try:
                answer = self._step(request["type"] == "acquire")
            except httpx.HTTPError as error:
                if request["type"] == "close" and is_refusal(error):
                    return
                answer = "unreachable"
            wait_s = {"held": _RENEW_S, "released": None}.get(answer, _RETRY_S)
            if "slot" in request:
                asked = {"slot": request["slot"], "number": request["number"]}
                self._send({"type": answer, "lease": self._limit.lease, **asked})

    def _step(self, wanted: bool) -> str:
        if not wanted:
            self._limit.give_back()
            return "released"
        self._held = (self._held and self._limit.renew()) or self._limit.try_take()
        if self._held:
            self._full_since = None
            return "held"
        if self._full_since is None:
            self._full_since = time.monotonic()
            message = f"Waiting for the Prefect limit {self._limit.name}, which is full."
            self._send({"type": "notice", "message": message})
        elif time.monotonic() - self._full_since > _STRANDED_S:
            self._limit.lease = UNKNOWN_LEASE
        return "full"
