import pytest
from prefect.utilities.names import generate_slug

from npuflow.flows.deployed_flow import suite_run
from npuflow.flows.parameters import Parameters
from npuflow.flows.run_names import is_random_name
from npuflow.suites.errors import InputError


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("filter", "softmax", ["softmax"]),
        ("filter", ["a", "", "b"], ["a", "b"]),
        ("filter", "softmax\n", ["softmax"]),
        ("exact_filter", ["a\r\nb \n"], ["a", "b"]),
        ("changed_since", " origin/main\n", "origin/main"),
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
        ({"changed_since": 1.10}, "Quote it"),
        ({"filter": {"a": 1}}, "is not text"),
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


def test_a_name_that_the_server_makes_up_is_told_from_a_typed_one():
    assert all(is_random_name(generate_slug(2)) for _ in range(300))
    assert not any(map(is_random_name, ("fix-softmax", "my-test", "release 1.2", "nightly", "")))
