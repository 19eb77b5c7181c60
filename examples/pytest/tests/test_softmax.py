import pytest
from kernels import softmax


@pytest.mark.parametrize("width", [1, 7, 128])
def test_a_row_adds_up_to_one(weights, width):
    assert sum(softmax(weights[0][:width])) == pytest.approx(1)


def test_large_values_do_not_overflow():
    assert softmax([1000.0, 1000.0]) == [0.5, 0.5]


@pytest.mark.xfail(raises=ValueError, reason="empty rows are not supported yet")
def test_an_empty_row_stays_empty():
    assert softmax([]) == []
