"""Which earlier runs a new one is compared with, and what a case's marks in them say."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from npuflow.history.runs import USUAL_DEFAULT_BRANCHES, Run, Viewpoint
from npuflow.history.samples import LATELY, RECENT
from npuflow.history.table import METRICS_BIT, OUTCOME_BITS, OUTCOMES, STAGE_BITS
from npuflow.records.outcomes import Outcome, Status

FLAKY_WINDOW = 100
"""How many runs the flaky rate covers."""

_OUTCOME_OF = [dict(enumerate(OUTCOMES)).get(mark & OUTCOME_BITS) for mark in range(256)]
# A case that was skipped, blocked or not reached says nothing of its code. An xfailed one does.
_STATUS_OF: list[Status | None] = [
    outcome.status if outcome and (outcome.status != "SKIP" or outcome is Outcome.XFAILED) else None
    for outcome in _OUTCOME_OF
]
_UNTRIED = (Outcome.SKIPPED, Outcome.BLOCKED)
_LETTERS = bytes(
    ord("K" if outcome is Outcome.FLAKY else (status or "-")[0])
    for outcome, status in zip(_OUTCOME_OF, _STATUS_OF, strict=True)
)


class Counts(NamedTuple):
    runs: int
    """In which the case passed or failed."""
    failures: int
    flaky: int


class Standing(NamedTuple):
    """A run is named by its place in the list of runs."""

    last_status: Status | None
    first_failure: int | None
    last_failure: int | None
    last_pass: int | None
    flaky_rate: float | None
    failed_recently: bool


class Comparison:
    """`runs` are newest first, and so are the marks that the methods take."""

    def __init__(self, runs: Sequence[Run], viewpoint: Viewpoint) -> None:
        self._runs = runs
        self.default_branch = default = viewpoint.default_branch or default_branch_of(runs)
        # Runs from before the history knew branches, and imported timings, count as the default's.
        branches = [run.branch or (None if run.commit else default) for run in runs]
        wanted = (viewpoint.branch, default) if viewpoint.branch else (default, None)
        related = [
            [index for index, branch in enumerate(branches) if branch == name]
            for name in dict.fromkeys(wanted)
        ]
        self.branch_runs = related[0] or related[-1]
        self._window = sorted(index for on in related for index in on)[:FLAKY_WINDOW]
        self._timed = [[i for i in on if runs[i].kind != "repeat"] for on in related]
        self._results = [
            [index for index in on if runs[index].builds_only == viewpoint.builds_only]
            for on in self._timed
        ]
        self._order = [i for on in self._results for i in self._by_weight(on, viewpoint)]
        self._committed = [i for i in self._order if runs[i].commit and not runs[i].dirty]
        by_code: dict[tuple[str, str], list[int]] = {}
        for index, run in enumerate(runs):
            if run.commit and not run.dirty and not run.builds_only:
                by_code.setdefault((run.commit, run.edits or ""), []).append(index)
        self._of_the_same_code = [indexes for indexes in by_code.values() if len(indexes) > 1]

    def _letters(self, marks: bytes) -> bytes:
        """P for a pass, F for a failure, and K for a pass on a retry.

        X is a failure that is flaky too, since a run of the same code passed. Each pass vouches for
        one failure, so that a machine that broke for good does not raise the rate every night.
        """
        letters = marks.translate(_LETTERS)
        if b"F" not in letters:
            return letters
        changed = bytearray(letters)
        for indexes in self._of_the_same_code:
            passes = sum(letters[index] in b"PK" for index in indexes)
            for index in [index for index in indexes if letters[index] in b"F"][:passes]:
                changed[index] = ord("X")
        return bytes(changed)

    def _by_weight(self, indexes: Sequence[int], viewpoint: Viewpoint) -> list[int]:
        """Someone's try by hand must not take the news out of the nightly's report."""
        runs = [self._runs[index] for index in indexes]
        tested = {run.commit for run in runs if run.kind == "full" and not run.dirty} - {None}

        def comes_second(index: int) -> bool:
            run = self._runs[index]
            if run.dirty and viewpoint.dirty:
                return run.kind != "full" and viewpoint.is_full
            if run.dirty or (tested and not run.commit):
                return True
            return run.kind != "full" and (viewpoint.is_full or run.commit in tested)

        return sorted(indexes, key=comes_second)

    def standing(self, marks: bytes) -> Standing:
        letters = self._letters(marks)
        latest = list(islice(filter(None, (_STATUS_OF[marks[i]] for i in self._order)), LATELY))
        status = latest[0] if latest else None
        if not status and any(_OUTCOME_OF[marks[i]] in _UNTRIED for i in self._order):
            status = "SKIP"
        first_failure = last_failure = last_pass = None
        in_a_row, reached = status == "FAIL", -1
        for index in self._committed:
            # Only back in time: what the default branch did after a branch began is not its past.
            if index < reached or not (then := _STATUS_OF[marks[index]]):
                continue
            if then == "PASS":
                last_pass = index
                break
            in_a_row, reached = in_a_row and then == "FAIL", index
            if in_a_row:
                first_failure = index
                last_failure = index if last_failure is None else last_failure
        recent = _counts(letters, self._window)
        rate = round(recent.flaky / recent.runs, 4) if recent.runs else None
        return Standing(status, first_failure, last_failure, last_pass, rate, "FAIL" in latest)

    def flaky_runs(self, marks: bytes) -> list[int]:
        """Those that count in the flaky rate."""
        letters = self._letters(marks)
        return [index for index in self._window if letters[index] in b"KX"]

    def counts(self, marks: bytes) -> Counts:
        """On the viewpoint's branch, or else on the default."""
        letters = self._letters(marks)
        by_branch = (_counts(letters, on) for on in self._results)
        return next((counts for counts in by_branch if counts.runs), Counts(0, 0, 0))

    def usual(self, marks: bytes, bit: int) -> list[int]:
        """The latest runs with this figure on the viewpoint's branch, or else on the default."""
        for on in self._timed:
            if found := list(islice((index for index in on if marks[index] & bit), RECENT)):
                return found
        return []

    def needed(self, marks: bytes) -> set[int]:
        """The runs without which less would be known of the case."""
        standing = self.standing(marks)
        ends = {i for i in (standing.first_failure, standing.last_pass) if i is not None}
        for bit in (*STAGE_BITS, METRICS_BIT):
            if anywhere := latest_with(marks, bit):
                ends.update(self.usual(marks, bit) or anywhere[:RECENT])
        return ends


def latest_with(marks: bytes, bit: int) -> list[int]:
    """The latest runs with this figure, on any branch."""
    return [match.start() for match in islice(_marks_with(bit).finditer(marks), LATELY)]


def is_pass(mark: int) -> bool:
    return _STATUS_OF[mark] == "PASS"


def default_branch_of(runs: Sequence[Run]) -> str | None:
    """For a checkout that cannot tell, such as a shallow clone in CI."""
    branches = {run.branch for run in runs}
    usual = (name for name in USUAL_DEFAULT_BRANCHES if name in branches)
    return next((run.default_branch for run in runs if run.default_branch), next(usual, None))


@cache
def _marks_with(bit: int) -> re.Pattern[bytes]:
    return re.compile(b"[%s]" % re.escape(bytes(mark for mark in range(256) if mark & bit)))


def _counts(letters: bytes, indexes: Iterable[int]) -> Counts:
    own = bytes(map(letters.__getitem__, indexes))
    passed, failed, retried, flipped = map(own.count, b"PFKX")
    return Counts(passed + failed + retried + flipped, failed + flipped, retried + flipped)
