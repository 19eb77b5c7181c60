"""Which test a worker keeps its fixtures for."""

from dispatching import case

from npuflow.sources.pytest.backlog import Backlog


def test_the_last_test_of_a_batch_keeps_no_fixture_for_an_earlier_one():
    first, second = ([case(f"{file}{n}", sequence=file) for n in range(3)] for file in "ab")
    assert Backlog(first, lambda _: None).expected_after(first[-1], first) is None
    assert Backlog(first + second, lambda _: None).expected_after(first[-1], first) == second[0]
