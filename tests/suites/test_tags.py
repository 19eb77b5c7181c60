import pytest

from npuflow.suites.errors import InputError
from npuflow.suites.tags import parse_tags

CASES = [set(), {"comm"}, {"slow"}, {"comm", "slow"}, {"two words"}]


@pytest.mark.parametrize(
    ("text", "chosen"),
    [
        ("comm", [1, 3]),
        ("comm and not slow", [1]),
        ("comm AND NOT slow\n", [1]),
        ("not comm or slow", [0, 2, 3, 4]),
        ("not(comm or slow)", [0, 4]),
        ("slow or comm and not slow", [1, 2, 3]),
        ("'two words'", [4]),
    ],
)
def test_an_expression_chooses_as_pytest_marks_do(text, chosen):
    matches = parse_tags(text).matches
    assert [number for number, tags in enumerate(CASES) if matches(tags)] == chosen


@pytest.mark.parametrize("text", ["comm slow", "comm and", "(comm", "or comm", " ", "(" * 501])
def test_a_broken_expression_is_refused_with_an_example(text):
    with pytest.raises(InputError, match="comm and not slow"):
        parse_tags(text)
