"""Tell whether a hook gives the same result in a controller that has run no test.

It does if it reads only the reports, the options and files. It may not if it reads what the tests
can have left in their own process: a global, an attribute of `config`, or a framework's state.
Whatever this module does not understand counts as the latter.
"""

from __future__ import annotations

import builtins
import dis
import inspect
import re
from functools import lru_cache
from pathlib import PurePath
from types import CodeType, ModuleType
from typing import Any, Iterator

_STATELESS_MODULES = {
    *("_pytest", "builtins", "collections", "csv", "datetime", "fnmatch", "genericpath", "glob"),
    *("itertools", "json", "logging", "math", "operator", "os", "pathlib", "platform", "posix"),
    *("posixpath", "pytest", "re", "shutil", "statistics", "sys", "textwrap", "time", "xml"),
}
_KNOWN_TO_A_CONTROLLER = {
    "session": {
        *("config", "exitstatus", "testsfailed", "testscollected", "shouldfail", "shouldstop"),
        *("startpath", "path"),
    },
    "config": {
        *("getoption", "getvalue", "getini", "option", "rootpath", "rootdir", "inipath", "args"),
        *("invocation_params", "pluginmanager", "workerinput", "get_terminal_writer", "cache"),
        *("get_verbosity", "cwd_relative_nodeid"),
    },
    "self": {"config"},
}
_OF_THIS_PROCESS = {
    *("stash", "modules", "getpid", "getattr", "vars", "globals", "eval", "exec", "__import__"),
    *("get_plugins", "process_time", "times"),
}
_MADE_IN_EACH_PROCESS = re.compile(r"mk[ds]?temp|Temporary(File|Directory)|getpid|uuid|now\(")


@lru_cache(maxsize=None)
def source_of(code_owner: Any) -> str:
    try:
        return inspect.getsource(code_owner)
    except Exception:  # it raises errors of many kinds
        return ""


def instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions_of(constant)


def is_portable(function: Any, callers: tuple[Any, ...] = ()) -> bool:
    function = getattr(function, "__func__", function)
    if function in callers:
        return True
    if not inspect.isfunction(function) or function.__closure__:
        return False
    if not (source := source_of(inspect.getmodule(function))):
        return False
    owner = ""
    for step in instructions_of(function.__code__):
        name = step.argval
        if "FAST" in step.opname and isinstance(name, tuple):  # Python 3.13 joins two steps
            name = name[-1]
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            is_fine = _is_portable_attribute(owner, name, source)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            is_fine = _is_portable_global(function, name, source, callers)
        elif step.opname == "IMPORT_NAME":
            is_fine = name.partition(".")[0] in _STATELESS_MODULES
        else:
            is_fine = step.opname != "STORE_GLOBAL"
        if not is_fine:
            return False
        owner = name if isinstance(name, str) else ""
    return True


def _is_portable_attribute(owner: str, name: str, source: str) -> bool:
    if owner in _KNOWN_TO_A_CONTROLLER:
        return name in _KNOWN_TO_A_CONTROLLER[owner]
    if name in ("config", "nodeid", "outcome", "_tw"):
        return True
    is_stored = re.search(rf"\.{name}\s*(:[^=\n]*)?[-+|]?=[^=]", source)
    return not (is_stored or name.startswith("_") or name in _OF_THIS_PROCESS)


def _is_portable_global(function: Any, name: str, source: str, callers: tuple[Any, ...]) -> bool:
    if name.startswith("@"):  # pytest's rewriting of `assert` adds these
        return True
    if name in _OF_THIS_PROCESS or re.search(rf"\bglobal\b.*\b{name}\b", source):
        return False
    if name not in function.__globals__:
        return hasattr(builtins, name)
    value = function.__globals__[name]
    if isinstance(value, (str, PurePath)):
        return not _MADE_IN_EACH_PROCESS.search(source)
    if isinstance(value, (int, float, tuple, frozenset, re.Pattern)):
        return bool(value)  # a counter or a flag starts at zero, and a test may change it
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _STATELESS_MODULES
    if not (inspect.isroutine(value) or inspect.isclass(value)):
        return False
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    return package in _STATELESS_MODULES or is_portable(value, (*callers, function))
