"""The Prefect concurrency limit of a card, as the holder of the card's lock takes it.

The lock excludes; the limit shows it in Prefect. So whoever holds the lock may repair the limit: a
killed holder's lease would block it for a minute, and a restarted server forgets leases but keeps
their count.
"""

import re
import socket
import threading
from uuid import UUID

from npuflow.devices.locks import holders
from npuflow.runner.flow.messages import LEASE_S, UNKNOWN_LEASE
from npuflow.server.api import Api

LIMITS = "/v2/concurrency_limits"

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
        self._size = size
        self._holder = {"type": "flow_run", "id": str(flow_run)}

    def try_take(self) -> bool:
        """Create or resize the limit if need be, and take a slot of it unless it is full."""
        with _one_at_a_time:
            self.give_back()
            if self._increment() == self._size:
                return True
            self.give_back()
            if not (found := self._api.call("GET", f"{LIMITS}/{self.name}", but=(404,))):
                create_limit(self._api, self._card_key, self._size)
            elif found.json()["limit"] != self._size:
                self._api.patch(f"{LIMITS}/{self.name}", json={"limit": self._size})
            return self._increment() is not None

    def renew(self) -> bool:
        """Return whether the server still knows our lease."""
        if self.lease == UNKNOWN_LEASE:
            return False
        path, longer = f"{LIMITS}/leases/{self.lease}/renew", {"lease_duration": LEASE_S}
        with _one_at_a_time:
            return bool(self._api.call("POST", path, longer, but=(404, 410, 422)))

    def give_back(self) -> None:
        if not self.lease:
            return
        with _one_at_a_time:
            if self.renew():
                self._api.post(f"{LIMITS}/decrement-with-lease", json={"lease_id": self.lease})
            else:
                self._api.post(f"{LIMITS}/decrement", json={"names": [self.name], "slots": 1})
        self.lease = ""

    def _increment(self) -> int | None:
        """The size of the limit, if we have got a slot of it."""
        slot = {"names": [self.name], "slots": 1, "lease_duration": LEASE_S, "holder": self._holder}
        self.lease = UNKNOWN_LEASE  # the server may grant a request whose answer we never get
        response = self._api.call("POST", f"{LIMITS}/increment-with-lease", slot, but=(422, 423))
        limits = response.json()["limits"] if response else []
        self.lease = response.json()["lease_id"] if limits else ""
        return int(limits[0]["limit"]) if limits else None
