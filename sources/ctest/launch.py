"""The program, the variables and the stand-alone command of a test, as CTest would find them."""

import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from npuflow.sources.ctest.listing import ListedTest
from npuflow.sources.ctest.visible_cards import Variables, with_variables
from npuflow.suites.frozen import frozen

_SEPARATORS = {"string": "", "path_list": ":", "cmake_list": ";"}
_USUAL_CONFIGS = ("Release", "Debug", "MinSizeRel", "RelWithDebInfo", "Deployment", "Development")


@frozen()
class Environment:
    values: Mapping[str, str]
    unset: Sequence[str]
    problem: str = ""


def environment_of(test: ListedTest, inherited: Mapping[str, str]) -> Environment:
    declared: dict[str, str | None] = {}
    for setting in test.values("ENVIRONMENT"):
        name, has_value, value = setting.partition("=")
        declared[name] = value if has_value else None
    changed = dict(declared)
    for change in test.values("ENVIRONMENT_MODIFICATION"):
        name, _, rest = change.partition("=")
        operation, has_value, value = rest.partition(":")
        kind, _, end = operation.rpartition("_")
        if has_value and operation == "reset":
            changed[name] = declared.get(name, inherited.get(name))
        elif has_value and operation in ("set", "unset"):
            changed[name] = value if operation == "set" else None
        elif has_value and kind in _SEPARATORS and end in ("append", "prepend"):
            before = changed.get(name, inherited.get(name))
            parts = [before, value] if before else [value]
            changed[name] = _SEPARATORS[kind].join(parts if end == "append" else parts[::-1])
        else:
            return Environment({}, (), f'ENVIRONMENT_MODIFICATION "{change}" is not valid')
    return Environment(
        {name: value for name, value in changed.items() if name and value is not None},
        [name for name, value in changed.items() if value is None and name in inherited],
    )


def find_program(test: ListedTest, config: str, search_path: str | None) -> str | None:
    """CTest looks in the test's folder and below it, and then on its own PATH, not the test's."""
    given = test.cwd / test.command[0]
    if given.is_file():
        return str(given)
    for folder in (config,) if config else _USUAL_CONFIGS:
        if (path := given.parent / folder / given.name).is_file():
            return str(path)
    search_path = test.search_path or search_path
    return None if "/" in test.command[0] else shutil.which(test.command[0], path=search_path)


def argv_of(test: ListedTest, program: str, variables: Variables) -> list[str]:
    """What starts the test, with no shell between that would hide a signal."""
    try:
        with Path(program).open("rb") as file:
            is_plain = not file.read(4).startswith((b"#!", b"\x7fELF"))
    except OSError:
        is_plain = False
    # CTest's execvp hands a script with no #! line to the shell.
    shell = ["/bin/sh"] if is_plain and shutil.which(program) else []
    return with_variables(variables, [*shell, program, *test.command[1:]])


def shell_command(test: ListedTest, program: str, unset: Sequence[str]) -> str:
    return shlex.join(with_variables(dict.fromkeys(unset), [program, *test.command[1:]]))
