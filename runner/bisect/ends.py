"""Choose the ends of a bisect: those that the user gives, or else those that the history knows."""

from pathlib import Path

from npuflow.history.database import HistoryError
from npuflow.history.overview import ids_named
from npuflow.history.runs import Viewpoint
from npuflow.history.samples import Past
from npuflow.history.store import History
from npuflow.runner.bisect.bisection import Range
from npuflow.runner.bisect.commits import first_parents, resolve
from npuflow.runner.git.state import GitState
from npuflow.runner.options import RunOptions
from npuflow.suites.errors import InputError
from npuflow.suites.messages import Notify
from npuflow.suites.suite import Suite


def range_of(
    suite: Suite,
    top: Path,
    case: str,
    good: str | None,
    bad: str | None,
    options: RunOptions,
    warn: Notify,
) -> Range:
    """With no failure in the history, the bad end is the commit that is checked out."""
    is_needed = not options.no_history and not (good and bad)
    past = _past(suite, top, case, options, warn) if is_needed else Past()
    if good is None and past.last_good is None:
        raise InputError(
            f'The history has no commit at which "{case}" passed on this branch. Name one with '
            "--good, or check the name with `npuflow history`."
        )
    named = "The history's commit"
    start = (
        resolve(top, past.last_good or "", named) if good is None else resolve(top, good, "--good")
    )
    # The latest failure is the one to explain. The first in the row may have been another.
    if bad is None and past.last_bad:
        since = resolve(top, past.last_bad, named)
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


def _past(suite: Suite, top: Path, case: str, options: RunOptions, warn: Notify) -> Past:
    """On the last kind of card where the case fails, or else on the last where it ran."""
    head = GitState(top, options.branch).head
    try:
        kinds = History.of(suite, None, warn).kinds()
    except HistoryError as error:
        warn(str(error))
        return Past()
    viewpoint = Viewpoint(head.branch, head.default_branch)
    by_kind = (History.of(suite, kind, warn).past(viewpoint) for kind in kinds)
    pasts = [known[name] for known in by_kind for name in ids_named(case, known)]
    return max(pasts, key=lambda past: past.last_status == "FAIL", default=Past())
