"""The XML of a JUnit file, ours or presmoke's."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from npuflow.suites.text import printable

_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def add(parent: Element, tag: str, text: str = "", /, **attributes: str) -> Element:
    child = SubElement(parent, tag, {key: printable(value) for key, value in attributes.items()})
    child.text = printable(text)
    return child


def presmoke_names(name: str, arch: str, mode: str) -> tuple[str, dict[str, str]]:
    """The name of the case's testsuite, and the attributes that name its testcase."""
    parent, _, leaf = name.rpartition("/")
    names = {"classname": parent.replace("/", ".") or "presmoke", "name": f"{leaf} [{mode}]"}
    return f"presmoke.{arch}.{mode}", names


def failure_text(reason: str, rc: int | None, failing_step: str | None) -> str:
    return f"reason={reason}\nrc={rc}\nfailing_step={failing_step}\n"


def serialized(root: Element) -> str:
    """The file's text, once each suite has been given its totals."""
    for suite in root:
        tags = Counter(child.tag for case in suite for child in case)
        suite.set("tests", str(len(suite)))
        for attribute, tag in _COUNTED.items():
            suite.set(attribute, str(tags[tag]))
        suite.set("time", f"{sum(float(case.attrib['time']) for case in suite):.3f}")
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'
