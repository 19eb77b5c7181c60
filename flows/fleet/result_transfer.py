"""Carry an archive from a shard to its fleet, as artifacts of the shard's flow run."""

import base64
from contextlib import suppress
from itertools import count
from typing import Any
from uuid import UUID

import httpx

from npuflow.server.api import Api
from npuflow.suites.errors import InputError

PART_CHARS = 2**19  # half of the body that a proxy such as nginx lets through by default

_TYPE = "npuflow-results"
_VERSION = 1


def send(api: Api, run: UUID, packed: bytes, folder: str) -> None:
    """It may be repeated after a failure. `folder` is where the whole results stay."""
    text = base64.b64encode(packed).decode()
    parts = [text[start : start + PART_CHARS] for start in range(0, len(text), PART_CHARS)]
    about = {"version": _VERSION, "parts": len(parts), "folder": folder}
    for number, part in enumerate(parts):
        artifact = {
            "type": _TYPE,
            "flow_run_id": str(run),
            "description": "Results on their way to the fleet, which then deletes them.",
            "data": about | {"part": number, "zip": part},
        }
        api.post("/artifacts/", json=artifact)


def receive(api: Api, run: UUID) -> tuple[bytes, str] | None:
    """The archive and the folder, if every part has come. Either way, the server is rid of them."""
    query = {"artifacts": {"flow_run_id": {"any_": [str(run)]}, "type": {"any_": [_TYPE]}}}
    artifacts: list[dict[str, Any]] = []
    for offset in count():
        page = query | {"sort": "ID_DESC", "offset": offset, "limit": 1}
        if not (found := api.post("/artifacts/filter", json=page).json()):
            break
        artifacts += found
    with suppress(httpx.HTTPError):
        for artifact in artifacts:
            api.delete(f"/artifacts/{artifact['id']}")
    return _joined([artifact["data"] for artifact in artifacts]) if artifacts else None


def _joined(parts: list[dict[str, Any]]) -> tuple[bytes, str] | None:
    if any(part["version"] != _VERSION for part in parts):
        raise InputError("it has another version of npuflow than the fleet")
    texts = {part["part"]: part["zip"] for part in parts}
    if len(texts) < parts[0]["parts"]:
        return None
    return base64.b64decode("".join(text for _, text in sorted(texts.items()))), parts[0]["folder"]
