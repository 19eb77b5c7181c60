"""Refuse an override that matches no test of the whole suite, however few this run collects."""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from npuflow.sources.pytest.collected import Collected, CollectedTest
from npuflow.sources.pytest.process import Message
from npuflow.suites.entry import Entry, Override
from npuflow.suites.errors import InputError


def refuse_unmatched(entry: Entry, collected: Collected, tests: Sequence[CollectedTest]) -> None:
    if not entry.overrides:
        return
    listed: list[tuple[str, str, Message]] = [
        (t.path, t.node_id, {"marks": t.marks, "needs": t.needs}) for t in tests
    ]
    unmatched = list(entry.overrides)
    for _, node_id, marks in (*listed, *collected.found["deselected"]):
        own = (marks.get("needs") or {}).get("tags", ())
        tags = [*entry.template.tags, *marks.get("marks", ())]
        tags += [own] if isinstance(own, str) else own
        for override in entry.overrides:
            if override.applies_to(node_id, tags):
                tags += override.changes.get("tags", ())
                unmatched = [each for each in unmatched if each is not override]
        if not unmatched:
            return
    whole = {path for path, _, _ in (*listed, *collected.found["deselected"])}
    whole -= {test.path for test in tests if not test.is_collected}
    whole = set() if collected.options.is_narrowed else whole
    root = Path(collected.options.root)
    unseen = [p for p in _test_files(root, collected.options.file_patterns) if str(p) not in whole]
    for override in unmatched:
        if not any(_may_match(override, path, root) for path in unseen):
            keys = (("match", override.match), ("tag", override.tag))
            what = " and ".join(f'{key}: "{value}"' for key, value in keys if value)
            raise InputError(
                f'Entry "{entry.name}": the override with {what} matches no test. An id looks '
                f'like "{tests[-1].node_id}". Correct the override, or remove it.'
            )


def _may_match(override: Override, path: Path, root: Path) -> bool:
    """Of a file whose tests are not known."""
    start = re.split(r"[*?[]", override.match or "")[0]
    file = f"{path.relative_to(root)}::"
    return file.startswith(start) or start.startswith(file)


def _test_files(root: Path, patterns: Sequence[str]) -> Iterator[Path]:
    for folder, inner, names in os.walk(root):
        is_environment = "pyvenv.cfg" in names or "conda-meta" in inner
        inner[:] = [name for name in inner if not (is_environment or name.startswith("."))]
        for name in names:
            if any(fnmatch(name, pattern.rpartition("/")[2]) for pattern in patterns):
                yield Path(folder, name)
