"""Imports point down the layers, never up and never in a circle."""

import ast
import tomllib
from collections import Counter
from functools import cache
from pathlib import Path

import networkx
import pytest

ROOT = Path(__file__).parents[1]
LAYERS = (
    *("cli", "deployments", "flows", "tasks", "server", "presmoke", "runner", "sources"),
    *("reports", "history", "records", "devices", "processes", "files", "scheduling", "suites"),
)
IMPURE = {"asyncio", "datetime", "os", "pathlib", "rich", "socket", "subprocess", "sys", "time"}


@cache
def nodes_by_module():
    """Imports inside functions count too, so this walks the whole of each file."""
    return {
        ".".join(("npuflow", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(
            ".__init__"
        ): list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        for layer in LAYERS
        for path in (ROOT / layer).rglob("*.py")
    }


def imports(folder=""):
    for module, nodes in nodes_by_module().items():
        for node in nodes if module.startswith(f"npuflow.{folder}") else ():
            if isinstance(node, ast.Import):
                yield from ((module, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent = [*module.split(".")[: -node.level], *filter(None, [node.module])]
                yield from ((module, ".".join([*parent, a.name]).split(".")) for a in node.names)


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_what_lies_below_it(layer):
    above = LAYERS[: LAYERS.index(layer)]
    banned = set() if "server" not in above else {"prefect"}
    found = list(imports(layer))
    assert found
    assert [
        (file, ".".join(name))
        for file, name in found
        if name[0] in banned or (name[0] == "npuflow" and name[1] in above)
    ] == []


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["scheduling", "runner.retries"])
def test_what_decides_has_no_io_and_no_clock(folder):
    found = list(imports(folder))
    assert found and [(module, name) for module, name in found if name[0] in IMPURE] == []


@pytest.mark.slow
def test_no_files_import_each_other_in_a_circle():
    modules, graph = nodes_by_module(), networkx.DiGraph()
    for module, name in imports():
        candidates = (".".join(name), ".".join(name[:-1]))
        graph.add_edges_from([(module, each) for each in candidates if each in modules][:1])
    assert graph.has_edge("npuflow.runner.run", "npuflow.runner.setup")
    assert [part for part in networkx.strongly_connected_components(graph) if len(part) > 1] == []


@pytest.mark.slow
def test_no_two_classes_have_one_name():
    nodes = (node for nodes in nodes_by_module().values() for node in nodes)
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_folder_of_code_is_packaged():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "packages"
    ]
    folders = {path.parent for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
    assert {".".join(("npuflow", *f.relative_to(ROOT).parts)) for f in folders} <= set(packages)
