"""Which GoogleTest function a test runs, and with which parameters."""

import os
import re
from pathlib import Path

from npuflow.sources.ctest.listing import ListedTest
from npuflow.suites.case import Definition

_FILTER = "--gtest_filter="
_BY_VALUE = re.compile(r"(?:(?P<instance>\w+)/)?(?P<suite>\w+)\.(?P<test>\w+)/(?P<value>\w+)")
_BY_TYPE = re.compile(r"(?:(?P<instance>\w+)/)??(?P<suite>\w+)(?:/(?P<type>\w+))?\.(?P<test>\w+)")


def definition_of(test: ListedTest, suite_folder: Path) -> Definition | None:
    """GoogleTest numbers the parameters. CTest's name has them in words, where it can."""
    name = next((w.removeprefix(_FILTER) for w in test.command if w.startswith(_FILTER)), "")
    match = _BY_VALUE.fullmatch(name) or _BY_TYPE.fullmatch(name)
    if not match:
        return None
    params = {key: value for key, value in match.groupdict().items() if value}
    suite, function = params.pop("suite"), params.pop("test")
    if "value" in params:
        params["value"] = test.name.partition(f".{function}/")[2] or params["value"]
    elif "type" in params and (in_words := re.search("<(.+)>", test.name)):
        params["type"] = in_words[1]
    file = test.properties.get("DEF_SOURCE_LINE", "").rpartition(":")[0]
    file = os.path.relpath(file, suite_folder) if file.startswith("/") else ""
    return Definition(file, f"{suite}.{function}", params)
