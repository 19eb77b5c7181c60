"""Choose the ends of a bisect: those that the user gives, or else those that the history knows."""

from npuflow.history.database import HistoryError
from npuflow.history.overview import ids_named
from npuflow.history.runs import Viewpoint
from npuflow.history.samples import Past
from npuflow.history.store import History
from npuflow.history.suite_history import recorded_kinds
from npuflow.history.suite_identity import suite_key
from npuflow.runner.bisect.bisection import Range
from npuflow.runner.bisect.commits import first_parents, resolve
from npuflow.runner.bisect.target import BisectTarget
from npuflow.runner.git.state import GitState
from npuflow.runner.options import RunOptions
from npuflow.suites.errors import InputError
from npuflow.suites.messages import Notify


def range_of(
    target: BisectTarget,
    case: str,
    good: str | None,
    bad: str | None,
    options: RunOptions,
    warn: Notify,
) -> Range:
    """With no failure in the history, the bad end is the commit that is checked out."""
    top = target.top
    past = Past() if options.no_history or (good and bad) else _past(target, case, options, warn)
    if good is None and past.last_good is None:
        raise InputError(
            f'The history has no commit at which "{case}" passed on this branch. Name one with '
            "--good, or check the name with `npuflow history`."
        )
    named = "The history's commit"
    start = (
        resolve(top, past.last_good or "", named) if good is None else resolve(top, good, "--good")
    )
    if bad is None and past.failing_since:
        since = resolve(top, past.failing_since, named)
        if commits := first_parents(top, start, since):
            return Range(commits, good_is_recorded=good is None, bad_is_recorded=True)
        if good is None:
            raise InputError(
                f'"{case}" failed at {since[:12]}, which the commit of its last pass already had. '
                "So it is flaky, or the machine has changed. Check with `npuflow run --repeat 20`, "
                "or name the ends with --good and --bad."
            )
    end = resolve(top, "HEAD" if bad is None else bad, "--bad")
    if commits := first_parents(top, start, end):
        return Range(commits, good_is_recorded=good is None)
    if good is None and bad is None:
        flaky = f" It is flaky in {past.flaky_rate:.0%} of its runs." if past.flaky_rate else ""
        raise InputError(
            f'"{case}" passed at {start[:12]}, and no later commit is checked out.{flaky} '
            "Name the ends with --good and --bad."
        )
    raise InputError(
        f"The bad end, {end[:12]}, does not come after the good end, {start[:12]}. "
        "Name an earlier commit with --good."
    )


def _past(target: BisectTarget, case: str, options: RunOptions, warn: Notify) -> Past:
    """On the last kind of card where the case fails, or else on the last where it ran."""
    key = suite_key(target.name, target.path)
    head = GitState(target.top, options.branch).head
    try:
        kinds = recorded_kinds(target.name, target.path)
    except HistoryError as error:
        warn(str(error))
        return Past()
    viewpoint = Viewpoint(head.branch, head.default_branch)
    by_kind = (History(key, kind, warn).past(viewpoint) for kind in kinds)
    pasts = [known[name] for known in by_kind for name in ids_named(case, known)]
    return max(pasts, key=lambda past: past.last_status == "FAIL", default=Past())
