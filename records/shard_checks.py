"""Whether some runs are the shards of one run, and what of that run they leave without a result."""

from collections import Counter
from collections.abc import Sequence

from npuflow.records.edits import differing_files
from npuflow.records.events import RunStarted, Stop
from npuflow.records.planned import Shard
from npuflow.records.record import Record
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.messages import quoted_list

_SAME_SPLIT = "Give every shard the same filters and the same --schedule-report, or none."


def shard_of(record: Record) -> Shard:
    if record.start.shard is None:
        raise InputError(
            f"{record.folder}: this run is not a shard. Merge only runs of --shard K/N; after "
            "--rerun-failed, run the whole shard again."
        )
    return record.start.shard


def difference(start: RunStarted, other: RunStarted) -> str | None:
    """How the first shard differs from the other in what it tested, if it does."""
    assert start.shard and other.shard
    if problem := start.commit_problem or other.commit_problem:
        return f"nothing shows that they tested the same commit, since {problem}"
    if start.commit != other.commit:
        return f"it tested {_commit(start)}, not {_commit(other)}"
    if start.fingerprint != other.fingerprint:
        return "its suite defines the cases differently"
    if start.shard.count != other.shard.count:
        return f"it is one of {start.shard.count} shards, not of {other.shard.count}"
    if apart := set(start.shard.suite_cases) ^ set(other.shard.suite_cases):
        return f"only one of them selected {quoted_list(sorted(apart))}"
    return None


def _commit(start: RunStarted) -> str:
    return f"commit {start.commit[:12]}" if start.commit else "a folder outside git"


def check_shards(records: Sequence[Record]) -> None:
    """Refuse what cannot be added up. A shard that is missing or unfinished can: it is red."""
    first = records[0]
    by_number: dict[int, Record] = {}
    for record in records:
        shard = shard_of(record)
        if record.start.dry_run:
            raise InputError(
                f"{record.folder}: this shard was a dry run. Run it without --dry-run."
            )
        if problem := record.start.commit_problem:
            raise InputError(
                f"{record.folder}: this shard's commit is unknown, so it may have tested other "
                f"code than the rest. Fix the cause and run it again: {problem}"
            )
        if differs := difference(record.start, first.start):
            raise InputError(
                f"{record.folder} does not belong with {first.folder}: {differs}. Run every shard "
                "on the same commit, with the same N and filters."
            )
        if shard.number in by_number:
            raise InputError(
                f"{by_number[shard.number].folder} and {record.folder} are both shard "
                f"{shard.number}/{shard.count}. Name only the one that counts."
            )
        by_number[shard.number] = record
    whole = shard_of(first)
    times = Counter(case for record in records for case in record.planned_ids)
    if twice := [case for case, count in times.items() if count > 1]:
        raise InputError(f"More than one shard ran {quoted_list(twice)}. {_SAME_SPLIT}")
    if strays := times.keys() - set(whole.suite_cases):
        raise InputError(
            f"A shard ran {quoted_list(sorted(strays))}, which none selected. {_SAME_SPLIT}"
        )
    left = [case for case in whole.suite_cases if case not in times]
    left_out = sum(record.start.budget.left_out for record in records if record.start.budget)
    if len(records) == whole.count and len(left) > left_out:
        raise InputError(f"No shard ran {quoted_list(left)}. {_SAME_SPLIT}")


def other_edits(records: Sequence[Record]) -> str | None:
    """How the shards' uncommitted edits differ, if they do."""
    if not (files := differing_files(records)):
        return None
    return (
        f"they tested other uncommitted edits of {quoted_list(files)}. Give every shard the same "
        "files, and have git ignore those that a build makes"
    )


def unknown_edits(records: Sequence[Record]) -> list[str]:
    """A notice, if nothing shows that the shards tested the same code."""
    if all(record.edits for record in records):
        return []
    if not records[0].start.commit:
        return ["The suite has no git commit, so npuflow cannot see whether the code was the same."]
    return ["A shard has no record of its uncommitted edits, so those cannot be compared."]


def shortfall(records: Sequence[Record], count: int) -> Stop | None:
    """Why the merge of these, out of `count` shards, is not a whole run."""
    by_number = {shard_of(record).number: record for record in records}
    reasons = []
    if missing := [str(number) for number in range(1, count + 1) if number not in by_number]:
        which = f"shards {', '.join(missing)}" if len(missing) > 1 else f"shard {missing[0]}"
        reasons.append(f"{which} of {count} left no results")
    for number, record in sorted(by_number.items()):
        if record.stop:
            reasons.append(f"shard {number} on {record.start.host}: {record.stop.reason}")
    if differs := other_edits(records):
        reasons.append(differs)
    if not reasons:
        return None
    suite_failed = any(record.failures or record.exit_code == 1 for record in records)
    return Stop("; ".join(reasons), 1 if suite_failed else MachineError.exit_code)
