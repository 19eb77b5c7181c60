import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuflow.scheduling.coarsening.dag import Dag
from npuflow.scheduling.coarsening.maps import contract, contraction_map, expansion_map


@given(st.lists(st.integers(0, 5)))
def test_the_two_maps_are_each_others_inverse(labels):
    coarse = [sorted(set(labels)).index(label) for label in labels]
    assert contraction_map(expansion_map(coarse, len(coarse)), len(coarse)) == coarse


@pytest.mark.parametrize(
    ("coarse", "complaint"), [([0, 2], "no gaps"), ([-1, 0], "from 0"), ([0], "1 entries for 2")]
)
def test_a_bad_contraction_map_is_refused(coarse, complaint):
    with pytest.raises(ValueError, match=complaint):
        expansion_map(coarse, 2)


def test_coarse_vertices_are_numbered_topologically_then_by_least_member():
    dag = Dag([1, 2, 4, 8], [0] * 4, [[], [], [0], []])
    coarse, quotient = contract(dag, [[3, 1]])
    assert coarse == [2, 0, 1, 0]
    assert quotient == Dag([10, 4, 1], [0] * 3, [[], [2], []])
