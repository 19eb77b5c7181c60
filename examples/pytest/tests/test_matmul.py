import os

import pytest
from kernels import matmul


@pytest.mark.parametrize("size", [1, 16, pytest.param(128, marks=pytest.mark.slow)])
def test_the_identity_changes_nothing(weights, size):
    matrix = [row[:size] for row in weights[:size]]
    identity = [[float(i == j) for j in range(size)] for i in range(size)]
    assert matmul(matrix, identity) == matrix


@pytest.mark.npuflow(isolate=True, timeout="30s")
def test_a_process_wide_setting_changes_no_result():
    os.environ["KERNELS_DETERMINISTIC"] = "1"  # no other test sees this
    assert matmul([[2.0]], [[3.0]]) == [[6.0]]
