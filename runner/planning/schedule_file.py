"""Schedule files: the build order, one name a line, as presmoke reads and writes them.

`#` starts a comment. A name that would not survive that is written in double quotes, as in JSON.
"""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from npuflow.sources.suite_file.document import read_bytes
from npuflow.suites.case import Case
from npuflow.suites.errors import InputError
from npuflow.suites.messages import quoted_list

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_QUOTED = re.compile(r'("(?:[^"\\]|\\.)*")\s*(?:#.*)?')


def read_schedule(path: Path) -> list[str]:
    """The names as listed, repeats included."""
    if not os.path.lexists(path):
        fix = "`npuflow plan --export-schedule FILE` writes one."
        raise InputError(f"{path}: no such schedule file. {fix}")
    text = read_bytes(path).decode("utf-8-sig", errors="surrogateescape")
    if _NOT_TEXT.search(text):
        raise InputError(f"{path}: the schedule file is not UTF-8 text. Save it as UTF-8.")
    lines = enumerate(re.split(r"\r\n?|\n", text), start=1)
    return [name for number, line in lines if (name := _name(line.strip(), path, number))]


def check_schedule(
    path: Path, listed: Sequence[str], planned: Collection[str], also_known: Collection[str]
) -> None:
    """Refuse a file that does not list each planned case. It may list those `also_known`.

    Both of those have a name once for each of its modes, and the file may have it as often.
    """
    counts = Counter(listed)
    known = Counter(planned) | Counter(also_known)
    faults = {
        "missing": [name for name in dict.fromkeys(planned) if name not in counts],
        "stale (not in the suite)": [name for name in counts if name not in known],
        "repeated": [name for name, count in counts.items() if count > (known[name] or 1)],
    }
    if lines := [f"  {fault}: {quoted_list(names)}" for fault, names in faults.items() if names]:
        fix = (
            "Fix it, write a new one with --export-schedule, or drop --strict-schedule. "
            "`npuflow presmoke` is strict without that flag too, unless STRICT_SCHEDULE=0."
        )
        raise InputError(
            "\n".join([f"{path}: the schedule does not match the suite.", *lines, fix])
        )


def listed_ids(listed: Sequence[str], cases: Iterable[Case]) -> list[str]:
    """Each line stands for the next mode of its case, and a name's last line for all the rest."""
    ids: dict[str, list[str]] = defaultdict(list)
    for case in cases:
        ids[case.name].append(case.id)
    lines_left = Counter(listed)
    order: list[str] = []
    for name in listed:
        lines_left[name] -= 1
        count = 1 if lines_left[name] else len(ids[name])
        order += ids[name][:count]
        del ids[name][:count]
    return order


def write_schedule(path: Path, names: Iterable[str]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{_line(name)}\n" for name in names), encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path}: cannot write the schedule file: {error.strerror}.") from None


def _name(line: str, path: Path, number: int) -> str:
    if not (quoted := _QUOTED.fullmatch(line)):
        return line.partition("#")[0].rstrip()
    try:
        return str(json.loads(quoted[1], strict=False))
    except ValueError:
        raise InputError(
            f"{path}:{number}: a quoted name has a stray backslash. Write it as \\\\."
        ) from None


def _line(name: str) -> str:
    if not name.isprintable():
        return json.dumps(name)
    plain = name == name.strip() and "#" not in name and not name.startswith('"')
    return name if plain else json.dumps(name, ensure_ascii=False)
