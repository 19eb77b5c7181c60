"""Tests that their tool names by position. A new parameter gives each later one another's name."""

import re

# As in pytest's test_add[shape2] or test_add[2], and in GoogleTest's Sizes/Add.Works/2.
_POSITION = re.compile(r"(?<=[^\W\d])\d+(?=[-\]])|(?<=\[)\d+(?=\]$)|(?<=/)\d+$")


def common_start(name: str) -> str | None:
    """What all names that this test may have had begin with. None if its name has no position."""
    parameters = name.find("[", name.find("::")) if "::" in name else name.rfind("/")
    found = _POSITION.search(name, parameters) if parameters >= 0 else None
    return name[: found.start()] if found else None


def differ_in_position(name: str, other: str) -> bool:
    return name != other and _POSITION.sub("", name) == _POSITION.sub("", other)
