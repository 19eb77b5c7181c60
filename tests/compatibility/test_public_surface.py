"""A program written against a release keeps working."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from npuflow.cli.main import make_app

SURFACES = [json.loads(path.read_text()) for path in Path(__file__).parent.glob("*/surface.json")]


def each(part):
    return [item for surface in SURFACES for item in surface[part].items()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "flags"), each("flags"), ids=[name for name, _ in each("flags")]
)
def test_a_command_keeps_its_flags(command, flags, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "250")
    make_app()([*command.split(), "--help"])
    assert set(flags) - set(capsys.readouterr().out.split()) == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entrypoint", "defaults"), each("parameters"), ids=[name for name, _ in each("parameters")]
)
def test_a_registered_deployment_finds_its_flow_and_its_parameters(entrypoint, defaults):
    from prefect.flows import load_flow_from_entrypoint

    form = load_flow_from_entrypoint(entrypoint).parameters.properties
    assert {name: form[name].get("default") for name in defaults} == defaults


def test_the_coarsening_library_keeps_its_names():
    library = import_module("npuflow.scheduling.coarsening")
    names = [name for surface in SURFACES for name in surface["coarsening"]]
    assert names
    assert [name for name in names if not hasattr(library, name)] == []
