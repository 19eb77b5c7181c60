"""Write out the combinations of a matrix, and name their cases."""

import itertools
from collections.abc import Iterator

from npuflow.sources.suite_file.model import EntryKeys
from npuflow.suites.messages import did_you_mean


def combinations(entry: EntryKeys) -> Iterator[dict[str, str]]:
    """Without those that `exclude` removes. An entry with no matrix has one, which is empty."""
    removed: dict[tuple[str, ...], set[tuple[str, ...]]] = {}
    for exclusion in entry.exclude:
        values = itertools.product(*map(set, exclusion.values()))
        removed.setdefault(tuple(exclusion), set()).update(values)
    for values_of_one in itertools.product(*entry.matrix.values()):
        combination = dict(zip(entry.matrix, values_of_one, strict=True))
        if not any(tuple(map(combination.get, keys)) in these for keys, these in removed.items()):
            yield combination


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
