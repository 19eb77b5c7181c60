"""Read the tests of a JUnit file that a case wrote. The file is not trusted."""

import math
from contextlib import suppress
from dataclasses import replace
from xml.parsers import expat

from npuflow.records.outcomes import InnerTest, Status

MAX_BYTES = 32 * 2**20
MAX_TESTS = 100_000
_MAX_DEPTH = 100
_MESSAGE_CHARS = 2000
_NAME_CHARS = 1000

# GoogleTest and CTest say in an attribute what others say with an element.
_NOT_RUN = {"notrun", "disabled", "skipped", "suppressed"}
_FAILED = {"fail", "failed", "failure", "error"}


def read_junit(data: bytes) -> list[InnerTest]:
    """Raises ValueError, whose text says what is wrong with the file."""
    reader = _Reader()
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = reader.start, reader.end
    parser.CharacterDataHandler = reader.text
    parser.EntityDeclHandler = _refuse_entity
    try:
        parser.Parse(data, True)
    except (expat.ExpatError, LookupError) as error:
        raise ValueError(f"is not well-formed XML: {error}") from None
    if reader.unexplained and all(test.status != "FAIL" for test in reader.tests):
        reader.tests.append(reader.unexplained)
    if not reader.tests:
        raise ValueError("holds no test")
    return reader.tests


def _refuse_entity(*_: object) -> None:
    raise ValueError("declares an entity, and npuflow expands none")


def _number(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return max(number, 0.0)
    return 0.0


class _Reader:
    def __init__(self) -> None:
        self.tests: list[InnerTest] = []
        self.unexplained: InnerTest | None = None
        """A failure that a suite reports outside its tests, as a failed set-up does."""
        self._open: list[str] = []
        self._message_is_text = False

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2].lower()
        in_test = self._open[-1:] == ["testcase"]
        self._open.append(tag)
        if len(self._open) > _MAX_DEPTH:
            raise ValueError(f"is nested more than {_MAX_DEPTH} deep")
        message = attributes.get("message", "")[:_MESSAGE_CHARS]
        if tag == "testcase":
            self._add(attributes)
        elif tag in ("failure", "error", "skipped") and in_test:
            test = self.tests[-1]
            if test.status != "FAIL" or (tag != "skipped" and not test.message):
                status: Status = "SKIP" if tag == "skipped" else "FAIL"
                self.tests[-1] = replace(test, status=status, message=message)
                self._message_is_text = not message
        elif tag in ("failure", "error") or (
            tag.startswith("testsuite")
            and any(_number(attributes.get(count, "")) for count in ("failures", "errors"))
        ):
            name = attributes.get("name", "")[:_NAME_CHARS] or "the suite"
            message = message or "the file counts a failure that belongs to none of its tests"
            self.unexplained = InnerTest(name, "FAIL", message=message)

    def end(self, _: str) -> None:
        self._open.pop()
        self._message_is_text = False

    def text(self, data: str) -> None:
        if self._message_is_text:
            message = (self.tests[-1].message + data).lstrip()[:_MESSAGE_CHARS]
            self.tests[-1] = replace(self.tests[-1], message=message)

    def _add(self, attributes: dict[str, str]) -> None:
        if len(self.tests) == MAX_TESTS:
            raise ValueError(f"has over {MAX_TESTS:,} tests")
        owner, name = attributes.get("classname"), attributes.get("name") or "unnamed"
        name = f"{owner}.{name}" if owner and owner != name else name
        test = InnerTest(name[:_NAME_CHARS], "PASS", _number(attributes.get("time", "")))
        words = {attributes.get(key, "").lower() for key in ("status", "result")}
        if words & _FAILED:
            test = replace(test, status="FAIL")
        elif words & _NOT_RUN:
            test = replace(test, status="SKIP")
        self.tests.append(test)
