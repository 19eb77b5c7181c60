"""The Prefect concurrency limit of a card, as the holder of the card's lock takes it.

The lock excludes; the limit shows it in Prefect. So whoever holds the lock may repair the limit: a
killed holder's lease would block it for a minute, and a restarted server forgets leases but keeps
their count.
"""

import re
import socket
import threading
from uuid import UUID

import httpx

from npuflow.devices.locks import holders
from npuflow.runner.flow.messages import LEASE_S, UNKNOWN_LEASE
from npuflow.server.api import Api

# On SQLite, our own writes would collide with each other. A card keeps its turn until it has its
# answer, so that the runner hears from a slow server long before all cards are served.
_one_at_a_time = threading.RLock()


def limit_name(card_key: str) -> str:
    return re.sub(r"[^\w.-]", "-", f"npuflow-{socket.gethostname()}-{card_key}")


def free_stranded_limits(api: Api) -> None:
    """Free the limits of this host's cards that are counted as taken though nobody has the lock."""
    prefix = limit_name("")
    for limit in api.post("/v2/concurrency_limits/filter", json={}).json():
        name = limit["name"]
        if limit["active_slots"] and name.startswith(prefix) and not holders(name[len(prefix) :]):
            api.patch(f"/v2/concurrency_limits/{name}", json={"active_slots": 0})


class CardLimit:
    """One slot's share of the limit. Any method may raise `httpx.HTTPError`."""

    def __init__(self, api: Api, card_key: str, size: int, flow_run: UUID) -> None:
        self.name = limit_name(card_key)
        self.lease = ""
        """What we hold or may hold on the server, and have to give back."""
        self._api = api
        self._size = size
        self._holder = {"type": "flow_run", "id": str(flow_run)}

    def try_take(self) -> bool:
        """Create or resize the limit if need be, and take a slot of it unless it is full."""
        with _one_at_a_time:
            self.give_back()
            for _ in range(2):
                limits = self._increment()
                if limits and limits[0]["limit"] == self._size:
                    return True
                self.give_back()
                if not self._provide():
                    return False
            return False

    def renew(self) -> bool:
        """Return whether the server still knows our lease."""
        if self.lease == UNKNOWN_LEASE:
            return False
        path = f"/v2/concurrency_limits/leases/{self.lease}/renew"
        return self._post(path, {"lease_duration": LEASE_S}, but=(404, 410, 422)) is not None

    def give_back(self) -> None:
        if not self.lease:
            return
        with _one_at_a_time:
            if self.renew():
                self._post("/v2/concurrency_limits/decrement-with-lease", {"lease_id": self.lease})
            else:
                self._post("/v2/concurrency_limits/decrement", {"names": [self.name], "slots": 1})
        self.lease = ""

    def _increment(self) -> list[dict[str, object]]:
        request = {
            "names": [self.name],
            "slots": 1,
            "lease_duration": LEASE_S,
            "holder": self._holder,
        }
        self.lease = UNKNOWN_LEASE  # the server may grant a request whose answer we never get
        response = self._post(
            "/v2/concurrency_limits/increment-with-lease", request, but=(422, 423)
        )
        answer = response.json() if response else {"limits": []}
        self.lease = answer["lease_id"] if answer["limits"] else ""
        return list(answer["limits"])

    def _provide(self) -> bool:
        """Return whether the limit had to be created or resized."""
        path = f"/v2/concurrency_limits/{self.name}"
        if (found := self._call("GET", path, None, but=(404,))) is None:
            self._post(
                "/v2/concurrency_limits/", {"name": self.name, "limit": self._size}, but=(409,)
            )
            return True
        if found.json()["limit"] != self._size:
            self._call("PATCH", path, {"limit": self._size})
            return True
        return bool(found.json()["active_slots"] < self._size)

    def _post(self, path: str, body: object, but: tuple[int, ...] = ()) -> httpx.Response | None:
        return self._call("POST", path, body, but)

    def _call(
        self, method: str, path: str, body: object, but: tuple[int, ...] = ()
    ) -> httpx.Response | None:
        """None if the answer is one of the expected refusals in `but`."""
        try:
            with _one_at_a_time:
                return self._api.request(method, path, json=body)
        except httpx.HTTPStatusError as error:
            if error.response.status_code not in but:
                raise
        return None
