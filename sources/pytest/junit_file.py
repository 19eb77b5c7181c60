"""The file that pytest's `--junitxml` asks for: npuflow's own, with the tests' properties."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

from npuflow.files.junit_elements import add, serialized


def copy_junit(ours: Path, wanted: Path, properties: Mapping[str, Sequence[Sequence[str]]]) -> None:
    """`properties` has the names and values that each case recorded, by its id."""
    content = ours.read_bytes()
    if properties:
        root = ElementTree.fromstring(content)
        for case in list(root.iter("testcase")):
            if pairs := properties.get(case.attrib["name"]):
                case.insert(0, parent := ElementTree.Element("properties"))
                for name, value in pairs:
                    add(parent, "property", name=name, value=value)
        content = serialized(root).encode()
    wanted.parent.mkdir(parents=True, exist_ok=True)
    wanted.write_bytes(content)
