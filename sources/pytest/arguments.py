"""What must be known of pytest's arguments before any session starts."""

import configparser
import os
import re
import shlex
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from npuflow.devices.cpus import usable_cpus

_FOR_A_TERMINAL = re.compile(
    r"-[fhV]|--(pdb|trace|looponfail|co|collect-?only|setup-?(only|plan)|fixtures(-per-test)?"
    r"|funcargs|markers|cache-show(=.*)?|help|version)"
)
_CONFIGURATIONS = (
    *("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"),
    *("pyproject.toml", "tox.ini", "setup.cfg"),
)


def needs_terminal(arguments: Sequence[str]) -> bool:
    """Whether pytest would talk to the user, or run no test."""
    return any(map(_FOR_A_TERMINAL.fullmatch, arguments))


def workers_asked(arguments: Sequence[str], cwd: Path, environ: Mapping[str, str]) -> int | None:
    """The N of xdist's `-n`. It only sizes the run, so pytest is left to refuse what is wrong."""
    words = list(arguments)
    with suppress(ValueError):
        words = [*shlex.split(environ.get("PYTEST_ADDOPTS", "")), *words]
        words = [*_addopts(words, cwd), *words]
    asked = _last_value(words, r"-[qvsxl]*n|--numprocesses") or ""
    if asked in ("auto", "logical"):
        cores = asked == "auto" and psutil.cpu_count(logical=False)
        own = environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS", "")
        asked = own if own.isdecimal() else str(min(cores or usable_cpus(), usable_cpus()))
    if not asked.isdecimal():
        return None
    most = _last_value(words, "--maxprocesses") or ""
    return (min(int(asked), int(most)) if most.isdecimal() else int(asked)) or None


def _last_value(words: Sequence[str], flag: str) -> str | None:
    """A short flag may have its value in the same word."""
    pattern = rf"\0(?:{flag})[\0=]?([^\0]*)"
    values: list[str] = re.findall(pattern, "\0" + "\0".join(words))
    return values[-1] if values else None


def _addopts(words: Sequence[str], cwd: Path) -> list[str]:
    if given := re.findall(r"(?m)^(?:-o|--override-ini=)?addopts=(.*)", "\n".join(words)):
        return shlex.split(given[-1])
    paths = (cwd / word.partition("::")[0] for word in words if word and word[0] != "-")
    start = next((path for path in paths if os.path.exists(path)), cwd).absolute()  # noqa: PTH110
    files = [folder / name for folder in (start, *start.parents) for name in _CONFIGURATIONS]
    if named := _last_value(words, "-c|--config-file"):
        files = [cwd / named]
    for file in files:
        with suppress(OSError, ValueError, AttributeError, configparser.Error):
            if (section := _section(file)) is not None:
                value = section.get("addopts", "")
                return shlex.split(value) if isinstance(value, str) else list(map(str, value))
    return []


def _section(file: Path) -> Mapping[str, Any] | None:
    text = file.read_text(encoding="utf-8-sig")
    own: Mapping[str, Any] | None = {} if "pytest" in file.name else None
    if file.suffix == ".toml":
        document = tomllib.loads(text)
        section = document.get("pytest") or document.get("tool", {}).get("pytest")
        return section.get("ini_options", section) if section else own
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)
    name = "tool:pytest" if file.suffix == ".cfg" else "pytest"
    return parser[name] if parser.has_section(name) else own
