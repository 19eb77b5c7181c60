"""Tell from their journals whether runs tested the same uncommitted edits."""

import hashlib
from collections.abc import Sequence

from npuflow.records.events import Edit
from npuflow.records.record import Record


def edits_digest(record: Record) -> str | None:
    """Of the edits that the run began with: "" if there were none, and None if it is not known."""
    if not record.edits:
        return None
    found = record.edits[0]
    before = [
        (name, edit.digest)
        for name, edit in found.files.items()
        if edit.changed_epoch_s < found.since_epoch_s
    ]
    return hashlib.sha256(repr(sorted(before)).encode()).hexdigest()[:16] if before else ""


def last_event_epoch_s(record: Record) -> float:
    """For a record that has edits."""
    found = record.edits[-1]
    return found.at_epoch_s + record.now_s - found.at_s


def differing_files(shards: Sequence[Record]) -> list[str]:
    """What one shard had and another did not. Shards whose edits are not known have no say."""
    known = [shard for shard in shards if shard.edits]

    def is_output(shard: Record, edit: Edit | None) -> bool:
        """Shards that take turns in one checkout find the files that the earlier ones wrote."""
        return edit is not None and any(
            other.start.host == shard.start.host
            and other.edits[0].since_epoch_s <= edit.changed_epoch_s <= last_event_epoch_s(other)
            for other in known
        )

    def differs(name: str) -> bool:
        edits = ((shard, shard.edits[0].files.get(name)) for shard in known)
        return (
            len({edit and edit.digest for shard, edit in edits if not is_output(shard, edit)}) > 1
        )

    return sorted(filter(differs, {name for shard in known for name in shard.edits[0].files}))
