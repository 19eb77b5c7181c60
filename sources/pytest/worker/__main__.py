"""Start a session: `python __main__.py SETTINGS_FILE`. The tests see `python -m pytest`."""

import importlib
import importlib.util
import os
import signal
import sys
from pathlib import Path

_PACKAGE = "_npuflow_worker"
_USAGE_ERROR = 4


def main() -> int:
    _go_on_in_a_child()
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = str(Path.cwd())
    if problem := _problem():
        print(f"{sys.executable} {problem}, or name another Python.", file=sys.stderr)
        return _USAGE_ERROR
    spec = importlib.util.spec_from_file_location(_PACKAGE, Path(__file__).with_name("__init__.py"))
    assert spec
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    status: int = importlib.import_module(f"{_PACKAGE}.startup").serve(sys.argv[1])
    return status


def _go_on_in_a_child() -> None:
    """We were started as a session's leader, which may not call `setpgrp` or `setsid`."""
    if child := os.fork():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        status = os.waitpid(child, 0)[1]
        os._exit(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status))


def _problem() -> str:
    if not importlib.util.find_spec("pytest"):
        return "has no pytest. Install pytest 7 or later there"
    import pytest

    if not hasattr(pytest, "version_tuple"):  # new in 7.0
        return f"has pytest {pytest.__version__}. Install pytest 7 or later there"
    return ""


if __name__ == "__main__":
    sys.exit(main())
