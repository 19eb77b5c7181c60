"""Write out the combinations of a matrix, and name their cases."""

import itertools
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from npuflow.sources.suite_file.field_types import printable_value
from npuflow.sources.suite_file.model import EntryKeys
from npuflow.suites.limits import MAX_CASES
from npuflow.suites.messages import did_you_mean


def combinations(entry: EntryKeys) -> Iterator[dict[str, str]]:
    """Without those that `exclude` removes. An entry with no matrix has one, which is empty."""
    if not entry.matrix:
        yield {}
        return
    removed: dict[tuple[str, ...], set[tuple[str, ...]]] = {}
    for exclusion in entry.exclude:
        values = itertools.product(*map(set, exclusion.values()))
        removed.setdefault(tuple(exclusion), set()).update(values)
    for values_of_one in itertools.product(*entry.matrix.values()):
        combination = dict(zip(entry.matrix, values_of_one, strict=True))
        if not any(tuple(map(combination.get, keys)) in these for keys, these in removed.items()):
            yield combination


def matching_files(patterns: Sequence[str], folder: Path) -> tuple[str, ...]:
    """Sorted, and relative to `folder`. A pattern that matches no file raises ValueError."""
    names: set[str] = set()
    for pattern in patterns:
        found = list(itertools.islice(_files(pattern, folder), MAX_CASES + 1))
        if not found:
            raise ValueError(f'"{pattern}" matches no file in {folder}. Correct it, or remove it.')
        names.update(found)
    for name in names:
        try:
            printable_value(name)
        except ValueError as error:
            raise ValueError(f"the name of the file {name!a} {error}") from None
    # A command would take such a name for an option.
    return tuple(f"./{name}" if name.startswith("-") else name for name in sorted(names))


def _files(pattern: str, folder: Path) -> Iterator[str]:
    """As in bash, `**` follows no link, and a hidden name must be asked for with its dot."""
    root, parts = Path(pattern).root, Path(pattern.lstrip("/")).parts
    if any("**" in part and part != "**" for part in parts):
        raise ValueError(f'in "{pattern}", "**" must stand between slashes, as in "a/**/*.py".')
    dotted = [part for part in parts if part.startswith(".")]
    parts += ("*",) if parts[-1:] == ("**",) else ()
    for path in (folder / root).glob("/".join(parts)) if parts else ():
        name = path if root else path.relative_to(folder)
        hidden = (part for part in name.parts if part.startswith("."))
        is_shown = all(any(fnmatchcase(part, asked) for asked in dotted) for part in hidden)
        # A broken link is a script too. Its case fails, and nobody overlooks it.
        if is_shown and not os.path.isdir(path):  # noqa: PTH112 - Path's raises if it is unreadable
            yield str(name)


def case_name(entry: EntryKeys, combination: dict[str, str]) -> str:
    values = ",".join(f"{key}={value}" for key, value in combination.items())
    return f"{entry.name}[{values}]" if values else entry.name


def exclusion_faults(entry: EntryKeys) -> Iterator[tuple[int, str]]:
    """The position and the fault of each exclusion that can match nothing, as a typo does."""
    axes = {key: set(values) for key, values in entry.matrix.items()}
    for position, exclusion in enumerate(entry.exclude):
        for key, values in exclusion.items():
            if key not in axes:
                fix = did_you_mean(key, axes) or "To skip a whole case, write skip: REASON."
                yield position, f'excludes by "{key}", which is not in its matrix. {fix}'
            elif unknown := [value for value in values if value not in axes[key]]:
                fix = did_you_mean(unknown[0], axes[key]) or "Write it as the matrix does."
                yield position, f'excludes {key}="{unknown[0]}", which its matrix lacks. {fix}'
