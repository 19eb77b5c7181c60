"""Imports point down the layers, never up."""

import ast
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = (
    *("cli", "deployments", "flows", "tasks", "server", "presmoke", "runner", "sources"),
    *("reports", "history", "records", "devices", "processes", "files", "scheduling", "suites"),
)
IMPURE = {"asyncio", "datetime", "os", "pathlib", "rich", "socket", "subprocess", "sys", "time"}


def imports(layer):
    for path in (ROOT / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path.name, f"{node.module}.{a.name}".split(".")) for a in node.names)


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_what_lies_below_it(layer):
    above = LAYERS[: LAYERS.index(layer)]
    banned = set() if "server" not in above else {"prefect"}
    banned |= IMPURE if layer == "scheduling" else set()
    found = list(imports(layer))
    assert found
    assert [
        (file, ".".join(name))
        for file, name in found
        if name[0] in banned or (name[0] == "npuflow" and name[1] in above)
    ] == []


def test_every_folder_of_code_is_packaged():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "packages"
    ]
    folders = {path.parent for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
    assert {".".join(("npuflow", *f.relative_to(ROOT).parts)) for f in folders} <= set(packages)
