"""Keep names that are not ASCII working, whatever the caller's locale."""

import os
import sys
from collections.abc import Mapping


def python_command() -> list[str]:
    """Starts a Python that reads names as this one does, or as UTF-8 if this one cannot."""
    is_utf8 = sys.getfilesystemencoding() in ("ascii", "utf-8")
    return [sys.executable, "-X", "utf8"] if is_utf8 else [sys.executable]


def restart_if_ascii() -> None:
    """With LC_ALL=C and PYTHONUTF8=0, Python could open no path that is not ASCII.

    A flag changes that and a variable would too, but the cases would inherit the variable.
    """
    if sys.getfilesystemencoding() == "ascii" and not sys.flags.utf8_mode:
        os.execv(sys.executable, [*python_command(), *sys.orig_argv[1:]])


def encoded(text: str) -> bytes:
    """In the locale's encoding, or else in UTF-8, which has every character."""
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return text.encode(errors="surrogateescape")


def encoded_variables(environ: Mapping[str, str]) -> dict[bytes, bytes]:
    return {encoded(name): encoded(value) for name, value in environ.items()}
