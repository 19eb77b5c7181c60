"""The password of `npuflow up`. Whoever reaches its server can run commands as its owner."""

import os
import secrets
import shlex
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from npuflow.server.folder import made_server_folder, server_folder
from npuflow.server.settings import PASSWORD
from npuflow.suites.errors import InputError, MachineError


class Password(NamedTuple):
    text: str
    file: Path | None
    """None if the user has chosen it."""

    @property
    def for_a_shell(self) -> str:
        """What to print in its place, since the output of `up` often goes to a log."""
        return f'"$(cat {shlex.quote(str(self.file))})"' if self.file else "USER:PASSWORD"


def server_password() -> Password:
    """The user's comes from the environment, since any user can read a command line."""
    for name in ("PREFECT_SERVER_API_AUTH_STRING", PASSWORD):
        if text := os.environ.get(name):
            return Password(_checked(text, name), None)
    try:
        file = made_server_folder() / "password"
        return Password(_checked(_stored(file) or _store_new(file), str(file)), file)
    except OSError as error:
        raise MachineError(
            f"The Prefect server cannot use {server_folder()}: {error.strerror}. Set NPUFLOW_HOME."
        ) from None


def _checked(text: str, place: str) -> str:
    """Prefect's server fails on every request if its password is not ASCII."""
    if not (text.isascii() and text.isprintable()):
        raise InputError(f"{place}: Prefect takes only ASCII letters, digits and signs here.")
    return text


def _stored(file: Path) -> str:
    """A password that someone else could have read or written is no secret."""
    with suppress(FileNotFoundError):
        found = file.lstat()
        if found.st_uid == os.getuid() and not found.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            return file.read_text(encoding="utf-8-sig", errors="replace").strip()
    return ""


def _store_new(file: Path) -> str:
    text = f"npuflow:{secrets.token_hex(16)}"
    with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as new:  # mode 600
        print(text, file=new)
    Path(new.name).replace(file)
    return text
