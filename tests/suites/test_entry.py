from pathlib import Path

import pytest

from npuflow.suites.case import Case
from npuflow.suites.entry import Entry, Override, with_tests
from npuflow.suites.errors import InputError

TEMPLATE = Case("unit", Path(), tags=("nightly",), env={"A": "1"}, run_timeout=5)


def test_a_test_wins_over_its_entry_and_an_override_wins_over_both():
    overrides = (
        Override("multi/*", None, {"cards": 2}),
        Override(None, "slow", {"run_timeout": 60, "env": {"B": "2"}}),
        Override("a.py::test[fp16]", None, {"skip": "exact"}),
    )
    entry = Entry("pytest", None, TEMPLATE, overrides=overrides, prefix="unit/")
    wide = entry.case("multi/a.py::test", tags=("slow",), cards=4, run_timeout=9)
    assert (wide.name, wide.cards, wide.run_timeout) == ("unit/multi/a.py::test", 2, 60)
    assert (wide.tags, wide.env) == (("nightly", "slow"), {"A": "1", "B": "2"})
    plain = entry.case("a.py::test[fp16]", run_timeout=9)
    assert (plain.cards, plain.run_timeout, plain.skip) == (1, 9, "exact")


def test_an_edge_to_an_entry_means_all_of_its_tests():
    entry = Entry("pytest", None, TEMPLATE, prefix="unit/")
    tests = {"unit": [entry.case("a"), entry.case("b")]}
    *_, last = with_tests([TEMPLATE, Case("last", Path(), needs=("unit",))], tests)
    assert last.needs == ("unit/a", "unit/b")
    with pytest.raises(InputError, match='name "unit/a"'):
        with_tests([TEMPLATE, Case("unit/a", Path())], tests)
