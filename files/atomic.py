"""Replace a file in one step, so that no reader ever finds it half written."""

import os
from collections.abc import Iterable
from pathlib import Path


def write_atomically(path: Path, text: str | Iterable[str], executable: bool = False) -> None:
    """If anything fails, the old file stays, and nothing else is left behind."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("x", encoding="utf-8", errors="replace", newline="") as file:
            file.writelines([text] if isinstance(text, str) else text)
        if executable:
            draft.chmod(0o755)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
