"""What the history keeps of one run: a few facts, and a result for each case."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from statistics import median, median_low
from typing import NamedTuple

from npuflow.history.samples import Sample
from npuflow.records.edits import edits_digest
from npuflow.records.events import RunKind, RunStarted
from npuflow.records.outcomes import Ending, Outcome
from npuflow.records.record import CaseRecord, Record
from npuflow.suites.case import STAGES, Stage
from npuflow.suites.frozen import frozen

USUAL_DEFAULT_BRANCHES = ("main", "master", "trunk", "develop")

_DURATION = attrgetter("duration_s")


@frozen()
class Run:
    """An imported timing file, or a run from a history of version 1, has only the first two."""

    run_id: str
    at_epoch_s: float
    commit: str | None = None
    branch: str | None = None
    default_branch: str | None = None
    dirty: bool = False
    kind: RunKind = "full"
    builds_only: bool = False
    wall_s: float | None = None
    card_use: float | None = None
    """The share of the cards' time in which a case ran on them."""
    edits: str | None = None
    """A digest of its uncommitted edits, which include source files that git does not track."""
    setup_s: float | None = None
    """How long the user waited for its first stage."""
    unfinished: bool = False
    """Whether it stopped before every case had a result."""


class Viewpoint(NamedTuple):
    """Who asks about the past. By default it is a person, about the default branch."""

    branch: str | None = None
    default_branch: str | None = None
    is_full: bool = False
    dirty: bool = False
    builds_only: bool = False


def run_of(start: RunStarted, parts: Sequence[Record]) -> Run:
    """`parts` are the records of the run's shards, or its one record."""
    card_s = sum(part.now_s * len(part.start.cards) for part in parts)
    return Run(
        start.run_id,
        start.started_at.timestamp(),
        start.commit,
        start.branch,
        start.default_branch,
        dirty=any(part.start.dirty for part in parts),
        kind=parts[0].start.kind,
        setup_s=round(max(part.start.setup_s for part in parts), 3),
        unfinished=any(case.ended is None for part in parts for case in part.cases.values()),
        builds_only=parts[0].start.options.get("stages") == "build",
        wall_s=round(max(part.start.setup_s + part.now_s for part in parts), 3),
        card_use=round(sum(map(_busy_card_s, parts)) / card_s, 4) if card_s else None,
        edits=edits_digest(parts[0]),
    )


def _busy_card_s(record: Record) -> float:
    """Runs that share a card count once."""
    busy_s, until_s = 0.0, dict[str, float]()
    runs = [stage for case in record.cases.values() for stage in case.stages if stage.card]
    for stage in sorted(runs, key=lambda stage: stage.start_s):
        for card in stage.cards:
            start_s = max(stage.start_s, until_s.get(card, 0.0))
            if stage.end_s > start_s:
                busy_s, until_s[card] = busy_s + stage.end_s - start_s, stage.end_s
    return busy_s


def samples_of(record: Record) -> Iterator[tuple[str, Sample]]:
    """By case id. The repeats of a case give one sample together."""
    start = record.start
    run_id, at_epoch_s = start.run_id, start.started_at.timestamp()
    repeats: dict[str, list[Sample]] = {c.original_id: [] for c in start.cases if c.repeat_of}
    builds: dict[str, Sample] = {}
    for name, case in record.cases.items():
        if not (case.stages or case.ended):
            continue
        sample = _sample(run_id, at_epoch_s, case)
        if case.case.repeat_of:
            repeats.setdefault(case.case.original_id, []).append(sample)
        elif name in repeats:
            builds[name] = sample
        elif case.ended or any(seconds is not None for seconds in sample.seconds):
            yield name, sample
    for name, tries in repeats.items():
        if tries:
            yield name, _of_repeats(builds.get(name), tries)
        elif name in builds:
            yield name, builds[name]


def listed_families(record: Record) -> set[str]:
    """The pytest files and CTest targets whose tests could be listed. Otherwise each is a case."""
    return {
        case.family
        for case in record.start.cases
        if case.family and not case.repeat_of and not case.name.startswith(f"{case.family}[")
    }


def _sample(run_id: str, at_epoch_s: float, case: CaseRecord) -> Sample:
    """A stage teaches its first pass, since a retry finds the build half done."""
    seconds: list[float | None] = [None, None, None]
    peak_bytes, has_metrics, unsound_attempt = 0, False, 0
    for stage in reversed(case.stages):
        has_metrics = has_metrics or bool(stage.metrics)
        is_build = stage.stage is Stage.BUILD
        if stage.ending is not Ending.PASSED:
            # A run that exited 0 and then failed to verify may have hung until the driver gave up.
            unsound_attempt = stage.attempt
        elif is_build or stage.attempt != unsound_attempt:
            spent_s = sum(map(_DURATION, stage.steps)) or stage.duration_s
            seconds[STAGES.index(stage.stage)] = round(spent_s, 4)
            peak_bytes = stage.peak_bytes if is_build else peak_bytes
    metrics = case.metrics if has_metrics else None
    return Sample(run_id, at_epoch_s, case.outcome, seconds, peak_bytes, metrics)


def _of_repeats(build: Sample | None, tries: Sequence[Sample]) -> Sample:
    by_status = {Outcome(sample.outcome).status: sample.outcome for sample in tries}
    if by_status.keys() >= {"PASS", "FAIL"}:
        outcome: str = Outcome.FLAKY
    elif build and Outcome(build.outcome).status == "FAIL":
        outcome = build.outcome
    else:
        outcome = by_status.get("FAIL") or by_status.get("PASS") or tries[0].outcome
    together = merged([build, *tries] if build else tries)
    return together._replace(outcome=outcome)


def merged(samples: Sequence[Sample]) -> Sample:
    """The last of several tries, with the middle of each of their figures."""
    by_stage = zip(*(sample.seconds for sample in samples), strict=True)
    passes = ([seconds for seconds in stage if seconds is not None] for stage in by_stage)
    return samples[-1]._replace(
        seconds=[median_low(seconds) if seconds else None for seconds in passes],
        memory_bytes=max(sample.memory_bytes for sample in samples),
        metrics=usual_metrics([sample.metrics for sample in samples if sample.metrics]) or None,
    )


def usual_metrics(runs: Iterable[Mapping[str, float]]) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for metrics in runs:
        for name, value in metrics.items():
            values.setdefault(name, []).append(value)
    return {name: median(own) for name, own in values.items()}
