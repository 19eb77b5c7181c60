import pytest

from npuflow.flows.deployed_flow import suite_run
from npuflow.flows.parameters import Parameters
from npuflow.suites.errors import InputError


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("filter", "softmax", ["softmax"]),
        ("filter", ["a", "", "b"], ["a", "b"]),
        ("exclude", 128, ["128"]),
        ("cards", 0, "0"),
        ("cards", [0, 1], "0,1"),
        ("jobs", 4, "4"),
        ("jobs", "", "auto"),
        ("ref", 1234567, "1234567"),
        ("ref", " ", None),
        ("max_failures", None, None),
    ],
)
def test_a_parameter_means_what_was_typed(name, given, meant):
    assert getattr(Parameters.read({"suite": "/s", name: given}), name) == meant


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"filtr": "a"}, 'Did you mean "filter"'),
        ({"resume": True}, 'no parameter "resume"'),
        ({"jobs": "many"}, "Parameter jobs: give a whole number"),
        ({"ref": 1.10}, "Quote it"),
        ({"suite": ""}, "Parameter suite"),
    ],
)
def test_a_bad_parameter_is_named(given, words):
    with pytest.raises(InputError, match=words):
        Parameters.read({"suite": "/s", **given})


def test_the_form_has_one_typed_and_described_field_a_parameter_and_the_everyday_ones_first():
    fields = suite_run.parameters.properties
    assert all(field["description"] and field["type"] for field in fields.values())
    first = sorted(fields, key=lambda name: fields[name]["position"])[:4]
    assert first == ["filter", "exact_filter", "exclude", "ref"]
