"""The Prefect concurrency limit of a card, as the holder of the card's lock takes it.

The lock excludes; the limit shows it in Prefect. So whoever holds the lock may repair the limit: a
killed holder's lease would block it for a minute, and a restarted server forgets leases but keeps
their count.
"""

import re
import socket
import threading
import time
from typing import Any, Literal
from uuid import UUID

import httpx

from npuflow.devices.locks import holders
from npuflow.runner.flow.messages import LEASE_S, UNKNOWN_LEASE
from npuflow.server.api import Api

LIMITS = "/v2/concurrency_limits"

Taken = Literal["held", "full", "closed"]

_RESTART_S = 4.0  # no server forgets a lease sooner than this, since it takes longer to restart

# On SQLite, our own writes would collide with each other. A card keeps its turn until it has its
# answer, so that the runner hears from a slow server long before all cards are served.
_one_at_a_time = threading.RLock()


def limit_name(card_key: str) -> str:
    return re.sub(r"[^\w.-]", "-", f"npuflow-{socket.gethostname()}-{card_key}")


def create_limit(api: Api, card_key: str, size: int) -> None:
    """One that exists stays as it is: only its card's holder may resize it."""
    api.call("POST", f"{LIMITS}/", {"name": limit_name(card_key), "limit": size}, but=(409,))


def free_stranded_limits(api: Api) -> None:
    """Free the limits of this host's cards that are counted as taken though nobody has the lock."""
    prefix = limit_name("")
    for limit in api.post(f"{LIMITS}/filter", json={}).json():
        name = limit["name"]
        if limit["active_slots"] and name.startswith(prefix) and not holders(name[len(prefix) :]):
            api.patch(f"{LIMITS}/{name}", json={"active_slots": 0})


class CardLimit:
    """One slot's share of the limit. Any method may raise `httpx.HTTPError`."""

    def __init__(self, api: Api, card_key: str, size: int, flow_run: UUID) -> None:
        self.name = limit_name(card_key)
        self.lease = ""
        """What we hold or may hold on the server, and have to give back."""
        self._api = api
        self._card_key = card_key
        self.size = size
        self._holder = {"type": "flow_run", "id": str(flow_run)}
        self._is_counted = False
        self._known_until_s = 0.0

    def try_take(self) -> Taken:
        """Create or resize the limit if need be, and take a slot of it.

        A limit of 0 has closed the card. An inactive limit lets everyone in, as in Prefect.
        """
        with _one_at_a_time:
            self.give_back()
            if (granted := self._increment()) and self._is_right(granted):
                return "held"
            self.give_back()
            if not (found := self._read()):
                create_limit(self._api, self._card_key, self.size)
            elif _is_closed(found):
                return "closed"
            elif not self._is_right(found):
                self._api.patch(f"{LIMITS}/{self.name}", json={"limit": self.size})
            return "held" if self._increment() else "full"

    def keep(self) -> Taken:
        """Renew our lease, and take notice of what someone has done to the limit."""
        with _one_at_a_time:
            found = self._read()
            is_counted = found and self._is_counted and found["active_slots"]
            if not found or (found["active"] and not is_counted) or not self._renew():
                return self.try_take()
            self._is_counted &= found["active"]
            return "closed" if _is_closed(found) else "held"

    def give_back(self) -> None:
        if not self.lease:
            return
        with _one_at_a_time:
            is_known = time.monotonic() < self._known_until_s or self._renew()
            if not (is_known and self._end_lease()):
                self._api.post(f"{LIMITS}/decrement", json={"names": [self.name], "slots": 1})
        self.lease, self._known_until_s = "", 0.0

    def _end_lease(self) -> bool:
        """False under a limit of 0, by which the server would divide."""
        try:
            self._api.post(f"{LIMITS}/decrement-with-lease", json={"lease_id": self.lease})
        except httpx.HTTPStatusError:
            if not (found := self._read()) or not _is_closed(found):
                raise
            return False
        return True

    def _is_right(self, limit: dict[str, Any]) -> bool:
        return limit["limit"] == self.size or not limit.get("active", True)

    def _read(self) -> dict[str, Any] | None:
        response = self._api.call("GET", f"{LIMITS}/{self.name}", but=(404,))
        found: dict[str, Any] | None = response.json() if response else None
        if found and found["active_slots"] and not found["active"]:
            # It takes no slot back, and so would be full once it is active again.
            self._api.patch(f"{LIMITS}/{self.name}", json={"active_slots": 0})
        return found

    def _renew(self) -> bool:
        """Return whether the server still knows our lease."""
        if self.lease == UNKNOWN_LEASE:
            return False
        path, longer = f"{LIMITS}/leases/{self.lease}/renew", {"lease_duration": LEASE_S}
        is_known = bool(self._api.call("POST", path, longer, but=(404, 410, 422)))
        self._known_until_s = time.monotonic() + _RESTART_S if is_known else 0.0
        return is_known

    def _increment(self) -> dict[str, Any] | None:
        """The limit, if we have got a slot of it."""
        slot = {"names": [self.name], "slots": 1, "lease_duration": LEASE_S, "holder": self._holder}
        self.lease = UNKNOWN_LEASE  # the server may grant a request whose answer we never get
        response = self._api.call("POST", f"{LIMITS}/increment-with-lease", slot, but=(422, 423))
        if not response or not response.json()["limits"]:
            self.lease = ""
            return None
        limit: dict[str, Any] = response.json()["limits"][0]
        self.lease, self._is_counted = response.json()["lease_id"], limit.get("active", True)
        self._known_until_s = time.monotonic() + _RESTART_S
        return limit


def _is_closed(limit: dict[str, Any]) -> bool:
    return bool(limit["active"]) and limit["limit"] == 0
