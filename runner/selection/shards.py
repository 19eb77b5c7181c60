"""Which cases a shard runs: its share by `--shard K/N`, or those that a fleet picked for it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from npuflow.history.estimates import fill_estimates
from npuflow.records.planned import Shard
from npuflow.records.record import Record
from npuflow.runner.options import RunOptions, parse_shard
from npuflow.runner.planning.plan import reported_timings
from npuflow.runner.setup import RunSetup
from npuflow.scheduling.sharding import split
from npuflow.scheduling.workload import Estimate, Pools, Workload
from npuflow.suites.case import Case
from npuflow.suites.errors import InputError
from npuflow.suites.messages import Notify
from npuflow.suites.selection import split_skipped

# Each host computes the split alone, so nothing of its own may enter: not its pools, nor history.
_ANY_HOST = Pools(jobs=2, cards=1, cpu_slots=2)
_UNTIMED = Estimate(1.0, 1.0, 1.0)


def shares(
    cases: Sequence[Case], timings: Mapping[str, Estimate], hosts: Sequence[Pools]
) -> list[list[Case]]:
    """Each host's cases. With no timings all weigh the same, and skipped ones weigh nothing."""
    _, skipped = split_skipped(cases)
    weighed = [replace(c, build=(), run=(), verify=()) if c.id in skipped else c for c in cases]
    estimates = fill_estimates(cases, timings) or {case.id: _UNTIMED for case in cases}
    numbers = split(Workload.of(weighed, estimates), hosts)
    return [[cases[number] for number in share] for share in numbers]


def picks_of(share: Collection[Case], cases: Sequence[Case]) -> int:
    """A bit for each case, in the order of their ids: names would overflow a run's parameters."""
    own = {case.id for case in share}
    return int("".join("01"[name in own] for name in sorted(case.id for case in cases)), 2)


def share_of(setup: RunSetup, options: RunOptions, notify: Notify) -> tuple[RunSetup, Shard | None]:
    """The setup with this shard's cases only, and what the merge must know of the rest."""
    if options.shard is None:
        return setup, None
    choice, cases = parse_shard(options.shard), setup.cases
    if choice.picks is None:
        hosts = [_ANY_HOST] * choice.of
        own = shares(cases, reported_timings(setup, options), hosts)[choice.number - 1]
    else:
        ids = sorted(case.id for case in cases)
        bits = dict(zip(ids, f"{choice.picks:0{len(ids)}b}", strict=False))
        own = [case for case in cases if bits[case.id] == "1"]
    if not own:
        notify(
            f"Shard {choice.number}/{choice.of} has no cases, as the suite splits into fewer "
            "parts. Cases joined by needs, after or group stay in one shard."
        )
    shard = Shard(choice.number, choice.of, tuple(case.id for case in cases))
    return replace(setup, cases=own, of_all_shards=cases), shard


def after_earlier(earlier: Record, options: RunOptions) -> RunOptions:
    """The options for picking up after a run. A shard's cases are not shared out a second time."""
    start = earlier.start
    if options.resume and start.merged_from is not None:
        raise InputError(
            f"{earlier.folder}: that is a merge of shards. Resume each unfinished shard in its "
            "own folder, and merge again."
        )
    if options.resume and options.budget and not start.budget:
        raise InputError(f"{earlier.folder}: that run had no --budget. Resume it without one.")
    if options.shard is None or not (start.shard or options.resume):
        return options
    asked = parse_shard(options.shard)
    if not start.shard or (start.shard.number, start.shard.count) != (asked.number, asked.of):
        was = f"shard {start.shard.number}/{start.shard.count}" if start.shard else "not a shard"
        raise InputError(
            f"{earlier.folder}: that run was {was}, and --shard asks for "
            f"{asked.number}/{asked.of}. Name that shard's folder with --results DIR."
        )
    return options.model_copy(update={"shard": None})
