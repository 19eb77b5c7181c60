"""A frozen value compares, hashes, prints and copies as a frozen dataclass does."""

import pickle
from dataclasses import dataclass, field, replace

import pytest

from npuflow.suites.frozen import frozen


@frozen()
class Ours:
    name: str
    note: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Theirs:
    name: str
    note: str = field(default="", compare=False)


@pytest.mark.parametrize("other", [("a", "x"), ("a", "y"), ("b", "x")])
def test_it_compares_hashes_and_prints_alike(other):
    assert (Ours("a", "x") == Ours(*other)) == (Theirs("a", "x") == Theirs(*other))
    assert hash(Ours(*other)) == hash(Theirs(*other))
    assert repr(Ours(*other)) == repr(Theirs(*other)).replace("Theirs", "Ours")
    assert Ours(*other) != Theirs(*other)


def test_it_can_be_copied_and_sent_to_another_process():
    assert pickle.loads(pickle.dumps(replace(Ours("a", "x"), name="b"))) == Ours("b")
