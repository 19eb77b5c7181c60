from pathlib import Path

import pytest

from npuflow.sources.ctest.definitions import definition_of
from npuflow.sources.ctest.listing import ListedTest
from npuflow.suites.case import Definition


@pytest.mark.parametrize(
    ("name", "pattern", "params"),
    [
        ("Sum.Adds", "Sum.Adds", {}),
        (
            "Wide/Sum.Adds/(16, fp32)",
            "Wide/Sum.Adds/3",
            {"instance": "Wide", "value": "(16, fp32)"},
        ),
        ("Sum.Adds<float>", "Sum/1.Adds", {"type": "float"}),
        ("My.Sum/half.Adds", "My/Sum/half.Adds", {"instance": "My", "type": "half"}),
    ],
)
def test_a_googletest_name_gives_the_function_and_its_parameters(name, pattern, params):
    properties = {"DEF_SOURCE_LINE": "/project/tests/sum.cc:12"}
    test = ListedTest(name, ("sum", f"--gtest_filter={pattern}"), properties, "")
    assert definition_of(test, Path("/project")) == Definition("tests/sum.cc", "Sum.Adds", params)


@pytest.mark.parametrize("words", [(), ("--gtest_filter=Sum.*",), ("--gtest_filter=A.b:A.c",)])
def test_a_command_that_runs_several_functions_has_no_definition(words):
    assert definition_of(ListedTest("sum", ("sum", *words), {}, ""), Path("/")) is None
