"""Check that a resumed run tests the code that its first part tested."""

from npuflow.records.edits import last_event_epoch_s
from npuflow.records.record import Record
from npuflow.runner.git.edits import changed_epoch_s
from npuflow.runner.git.state import GitState
from npuflow.suites.errors import InputError
from npuflow.suites.messages import Notify, quoted_list

_FIRST_VERSION_WITH_EDITS = 3


def outdated_passes(earlier: Record, git: GitState, notify: Notify) -> set[str]:
    """The cases that may have passed on other code. Raises InputError if the code is other."""
    start = earlier.start
    if start.commit != git.head.commit:
        raise _other_code(earlier, f"it tested {_commit(start.commit)}")
    if not start.commit:
        notify("The suite has no git commit, so npuflow cannot see whether its code has changed.")
        return set()
    if start.version < _FIRST_VERSION_WITH_EDITS and not earlier.edits:
        notify("An earlier npuflow began this run, so its uncommitted edits cannot be compared.")
        return set()
    passes = {
        name: case.ended.at_s
        for name, case in earlier.cases.items()
        if case.ended and case.stages and case.status != "FAIL"
    }
    if not earlier.edits:
        if passes:
            notify("The run stopped before its edits were recorded, so its passes are run again.")
        return set(passes)
    doubtful = _changed_by_the_run_or_a_user(earlier, git)
    if not doubtful:
        return set()
    # A case that had ended before a file changed has neither written that file nor tested it.
    changed_at_s = earlier.now_s + max(doubtful.values()) - last_event_epoch_s(earlier)
    outdated = {name for name, at_s in passes.items() if at_s < changed_at_s}
    if outdated:
        notify(
            f"{quoted_list(sorted(doubtful))} changed while the run was going, so the cases that "
            "had passed by then are run again."
        )
    return outdated


def _changed_by_the_run_or_a_user(earlier: Record, git: GitState) -> dict[str, float]:
    """The time of each such file. A file that only a user can have changed raises InputError."""
    found, now = earlier.edits[-1], git.edits.result()
    end_epoch_s = last_event_epoch_s(earlier)
    doubtful, edited = {}, []
    for name in sorted(found.files.keys() | now.keys()):
        before, after = found.files.get(name), now.get(name)
        if (before and before.digest) == (after and after.digest):
            continue
        epoch_s = after.changed_epoch_s if after else changed_epoch_s(git.top / name)
        was_there = before is not None and before.changed_epoch_s < found.since_epoch_s
        is_new = not was_there and not any(edit.tracked for edit in (before, after) if edit)
        if is_new and after is None:
            continue
        if found.since_epoch_s <= epoch_s <= end_epoch_s:
            if not is_new:  # builds make new files all the time
                doubtful[name] = epoch_s
        elif is_new and earlier.end is None:  # a killed run writes on after its last event
            doubtful[name] = epoch_s
        else:
            edited.append(name)
    if edited:
        raise _other_code(earlier, f"{quoted_list(edited)} changed after it stopped")
    return doubtful


def _commit(commit: str | None) -> str:
    return f"commit {commit[:12]}" if commit else "a folder outside git"


def _other_code(earlier: Record, how: str) -> InputError:
    return InputError(
        f"{earlier.folder}: that run's results belong to other code, since {how}. Undo the change, "
        "or start a new run. --rerun-failed runs only what has not passed."
    )
