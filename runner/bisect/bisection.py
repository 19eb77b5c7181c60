"""Find the first bad commit of a case, between a good commit and a bad one."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from npuflow.runner.bisect.commits import Commit
from npuflow.runner.bisect.numbered_names import common_start
from npuflow.runner.bisect.search import Judgement, bounds, next_commits
from npuflow.runner.bisect.target import BisectTarget
from npuflow.runner.bisect.trial import Result, TrialFinding, TrialOptions
from npuflow.runner.bisect.trials import StoppedEarlyError, Trials
from npuflow.runner.options import RunOptions
from npuflow.suites.errors import InputError
from npuflow.suites.frozen import frozen
from npuflow.suites.messages import Notify
from npuflow.suites.options import ORDER, SELECTION
from npuflow.suites.quantities import split_ids
from npuflow.suites.text import counted, one_line

RUNS = 3
"""How often the case runs at each commit, on one build. All of them must agree."""

_NOT_FOR_ONE_CASE = {"dry_run", "live", "max_failures", "until_fail", "resume", "rerun_failed"}


class Range(NamedTuple):
    commits: Sequence[Commit]
    """From the good end to the bad end."""
    good_is_recorded: bool = False
    """Whether the history saw the case pass there. If not, the user says so."""
    bad_is_recorded: bool = False


@frozen()
class BisectAnswer:
    reason: str
    """Whole sentences."""
    candidates: Sequence[Commit] = ()
    """The commits that are still possible, oldest first."""
    first_bad: Commit | None = None
    flaky: bool = False
    report: Path | None = None
    """Of the run at the first bad commit."""
    builds: int = 0
    rounds: int = 0


def ignored_options(options: RunOptions) -> list[str]:
    """Those that are given, and mean nothing for one case at many commits."""
    fields = type(options).model_fields
    grouped = {n for n in fields if SELECTION in fields[n].metadata or ORDER in fields[n].metadata}
    idle = (grouped - {"stages", "branch", "no_history"}) | _NOT_FOR_ONE_CASE
    return [name for name, value in options if name in idle and value != fields[name].default]


class Bisection:
    """`say` hears of each commit that was tried. `suspects` are hashes that are tried early."""

    def __init__(
        self,
        target: BisectTarget,
        case: str,
        between: Range,
        options: RunOptions,
        say: Notify,
        *,
        suspects: Collection[str] = (),
        stopped: Callable[[], bool] = lambda: False,
    ) -> None:
        self._range, self._commits, self._say = between, between.commits, say
        self._last = len(self._commits) - 1
        kept = set(RunOptions.model_fields) - {*ignored_options(options), "repeat"}
        given = options.model_dump(include=kept, exclude_defaults=True)
        runs = max(2, options.repeat or RUNS)
        trials = partial(Trials, target, case, stopped=stopped)
        self._trials = trials(TrialOptions(**given, exact_filter=[case]), runs)
        self._case, self._neighbours = case, None
        if start := common_start(case):
            self._neighbours = trials(TrialOptions(**given, filter=[start]), 1)
        self._findings: dict[int, list[TrialFinding]] = {}
        self._cards = len(set(split_ids(options.cards) or ())) or 1
        guilty = [at for at, commit in enumerate(self._commits) if commit.hash in suspects]
        self._suspects = {at - step for at in guilty for step in (0, 1)}
        self._builds = self._rounds = 0

    def run(self) -> BisectAnswer:
        with self._trials.opened(self._say):
            tried = self._trials.commits()
            if earlier := [at for at, commit in enumerate(self._commits) if commit.hash in tried]:
                self._say(f"Continuing, with {counted(len(earlier), 'commit')} already tried.")
                self._learn(earlier)
            try:
                while not (answer := self._answer()):
                    self._try(self._next())
            except StoppedEarlyError:
                answer = self._narrowed("The bisect was stopped before it had an answer.")
            except InputError:
                self._trials.finish()
                raise
            else:
                self._trials.finish()
        return replace(answer, builds=self._builds, rounds=self._rounds)

    def _next(self) -> list[int]:
        """With nothing left to try, a build that failed only once is still to be confirmed."""
        verdicts = self._verdicts()
        width = max(self._cards, *(f.cards for own in self._findings.values() for f in own), 1)
        untried = next_commits(verdicts, self._last, width, self._suspects)
        return untried or [bounds(verdicts, self._last)[1]]

    def _try(self, chosen: Sequence[int]) -> None:
        self._rounds += 1
        self._builds += len(chosen)
        left = counted(len(self._narrowed("").candidates), "commit")
        names = ", ".join(self._commits[at].hash[:12] for at in sorted(chosen))
        self._say(f"Round {self._rounds}, {left} left: trying {names}")
        self._trials.run([self._commits[at].hash for at in chosen])
        self._learn(chosen)

    def _learn(self, tried: Sequence[int]) -> None:
        for at in tried:
            self._findings[at] = self._trials.findings(self._commits[at].hash)
        verdicts = self._verdicts()
        for at in sorted(tried):
            finding = self._findings[at][-1]
            word = "absent" if finding.result is Result.ABSENT else verdicts[at]
            is_other = finding.result is Result.FAILED and word is Judgement.SKIPPED
            other = ", but not as at the bad end" if is_other else ""
            self._say(f"  {word:<7} {self._commits[at]}: {finding.detail}{other}")

    def _verdicts(self) -> dict[int, Judgement]:
        if self._last not in self._findings:
            return dict.fromkeys(self._findings, Judgement.SKIPPED)
        sought = self._findings[self._last][0]
        present = [at for at, own in self._findings.items() if own[0].result is not Result.ABSENT]

        def verdict(at: int, finding: TrialFinding) -> Judgement:
            # No failure can be found before the case exists, so the search goes on after it.
            if finding.result is Result.ABSENT and at < min(present, default=self._last):
                return Judgement.GOOD
            return _judgement(finding, sought)

        seen = {at: {verdict(at, finding) for finding in own} for at, own in self._findings.items()}
        return {at: own.pop() if len(own) == 1 else Judgement.FLAKY for at, own in seen.items()}

    def _answer(self) -> BisectAnswer | None:
        if refusal := max((f.refusal for own in self._findings.values() for f in own), default=""):
            raise InputError(f"Not every commit's own code can be tested: {refusal}.")
        verdicts = self._verdicts()
        if flaky := [at for at, verdict in verdicts.items() if verdict is Judgement.FLAKY]:
            at = min(flaky)
            details = ", and then ".join(finding.detail for finding in self._findings[at])
            return self._flaky(f"At {self._commits[at].hash[:12]}, {details}.")
        if wrong := self._wrong_end(verdicts):
            return wrong
        good, bad = bounds(verdicts, self._last)
        if next_commits(verdicts, self._last, 1):
            return None
        first, *again = self._findings[bad]
        if first.broken and not again:
            return None
        name = self._commits[bad].hash[:12]
        if self._findings[good][0].result is Result.ABSENT:
            reason = f"The case is new at or before {name}, and has never passed under this name."
            return self._narrowed(f"{reason} There, {first.detail}.")
        if bad - good > 1:
            skipped = counted(bad - good - 1, "commit")
            reason = f"The {skipped} before {name} cannot be tested, or fail in another way."
            return self._narrowed(reason)
        if not first.broken and (old_name := self._old_name(good, bad)):
            reason = (
                f'Before {name}, "{one_line(old_name)}" failed in this way. That commit may only '
                f"have renumbered the tests. Bisect that name too, with --bad {name}~."
            )
            return replace(self._narrowed(reason), candidates=self._commits[1 : bad + 1])
        return self._narrowed(f"There, {first.detail}.", first_bad=self._commits[bad])

    def _old_name(self, good: int, bad: int) -> str | None:
        """A neighbour that fails in the same way at the good commit, and not at the bad one."""
        if not (trials := self._neighbours):
            return None
        sought = self._findings[bad][0].signatures

        def failing(at: int) -> set[str]:
            commit = self._commits[at].hash
            if not trials.findings(commit):
                self._say(f"Trying the tests beside it at {commit[:12]}, as names may have shifted")
                self._builds += 1
                trials.run([commit])
            failures = trials.findings(commit)[0].failures
            return {name for name in failures if sought.intersection(failures[name])} - {self._case}

        with trials.opened(self._say):
            moved = (before := failing(good)) and before - failing(bad)
            trials.finish()
        return min(moved, default=None)

    def _wrong_end(self, verdicts: dict[int, Judgement]) -> BisectAnswer | None:
        for at, wanted in ((self._last, Judgement.BAD), (0, Judgement.GOOD)):
            if at not in verdicts:
                return None
            if verdicts[at] is wanted:
                continue
            fact = f"At the {wanted} end, {self._commits[at].hash[:12]}, "
            fact += f"{self._findings[at][0].detail}."
            if verdicts[at] is Judgement.GOOD and self._range.bad_is_recorded:
                return self._flaky(f"{fact} It failed there before.")
            if verdicts[at] is Judgement.BAD and self._range.good_is_recorded:
                return BisectAnswer(
                    f"{fact} It passed there before, so the cause is outside these commits. Look "
                    "at the driver, the toolkit, the card, the files that git does not track, and "
                    "any package that is installed from your checkout."
                )
            should = "fails" if at else "passes"
            raise InputError(f"{fact} Name a commit where the case {should}, with --{wanted}.")
        return None

    def _flaky(self, evidence: str) -> BisectAnswer:
        """A pass of a flaky case proves nothing, so no commit is cleared."""
        failed = [at for at, verdict in self._verdicts().items() if at and verdict is Judgement.BAD]
        possible = self._commits[1 : min(failed, default=self._last) + 1]
        reason = f"The case is flaky, so no commit can be blamed. {evidence}"
        return BisectAnswer(reason, possible, flaky=True)

    def _narrowed(self, reason: str, first_bad: Commit | None = None) -> BisectAnswer:
        good, bad = bounds(self._verdicts(), self._last)
        report = self._trials.report(self._commits[bad].hash)
        if good in self._findings and self._findings[good][0].result is Result.ABSENT:
            good = 0  # it may have failed under another name, so no earlier commit is cleared
        return BisectAnswer(reason, self._commits[good + 1 : bad + 1], first_bad, report=report)


def _judgement(finding: TrialFinding, sought: TrialFinding) -> Judgement:
    """`sought` is what went wrong at the bad end: the case itself, or a build that it needs."""
    if finding.result in (Result.ABSENT, Result.SKIPPED):
        return Judgement.SKIPPED
    if finding.result is Result.PASSED or (sought.broken and not finding.broken):
        return Judgement.GOOD
    shares_a_signature = finding.signatures & sought.signatures or not sought.signatures
    if finding.broken != sought.broken or not shares_a_signature:
        return Judgement.SKIPPED
    return Judgement.FLAKY if finding.result is Result.MIXED else Judgement.BAD
