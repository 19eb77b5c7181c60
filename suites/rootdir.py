"""Find the top of a pytest project, to which the ids of its tests are relative."""

import re
from contextlib import suppress
from pathlib import Path

_ANY_TEXT = rb""
# As pytest looks for them. To us, our own table is a configuration too.
_CONFIGURATIONS = {
    **dict.fromkeys(("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"), _ANY_TEXT),
    "pyproject.toml": rb"\btool\s*\.\s*(pytest|npuflow)\b",
    "tox.ini": rb"\[pytest\]",
    "setup.cfg": rb"\[tool:pytest\]",
}


def rootdir(folder: Path) -> Path | None:
    """This folder or one above it, in the same checkout. None if nothing marks a project."""
    places = [folder, *folder.parents]
    top = next((n for n, place in enumerate(places) if (place / ".git").exists()), len(places))
    del places[top + 1 :]
    for place in places:
        for name, section in _CONFIGURATIONS.items():
            with suppress(OSError):
                if re.search(section, (place / name).read_bytes()):
                    return place
    return next((place for place in places if (place / "pyproject.toml").is_file()), None)
