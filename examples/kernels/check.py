"""check.py KERNEL: work out in float64 what a driver should have saved, and compare."""

import os
import sys
from pathlib import Path

import numpy as np

WORK_DIR = Path(os.environ["NPUFLOW_WORK_DIR"])
ROWS, COLS, DEPTH = (int(os.environ.get(name, 0)) for name in ("rows", "cols", "depth"))
TOLERANCE = 2e-5
"""Of the largest expected value: room for float32 rounding, and little more."""


def load(name, *shape):
    return np.fromfile(WORK_DIR / f"{name}.f32", np.float32).reshape(shape).astype(np.float64)


def softmax_of(x):
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def matmul():
    return load("a", ROWS, DEPTH) @ load("b", DEPTH, COLS)


def softmax():
    return softmax_of(load("x", ROWS, COLS))


def layer_norm():
    x = load("x", ROWS, COLS)
    normal = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)
    return normal * load("gain", COLS) + load("bias", COLS)


def reduce_sum():
    return load("x", ROWS, COLS).sum(axis=1)


def attention():
    scores = load("queries", ROWS, DEPTH) @ load("keys", DEPTH, COLS) / np.sqrt(DEPTH)
    return softmax_of(scores) @ load("values", COLS, DEPTH)


REFERENCES = {f.__name__: f for f in (matmul, softmax, layer_norm, reduce_sum, attention)}


def main(kernel):
    expected = REFERENCES[kernel]()
    actual = load("out", *expected.shape)
    errors = np.abs(actual - expected) / np.abs(expected).max()
    wrong = ~(errors <= TOLERANCE)  # so that NaN is wrong too
    if wrong.any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        sys.exit(
            f"{kernel}: {wrong.sum()} of {wrong.size} values differ from NumPy's. "
            f"At {list(first)}, got {actual[first]:.7g} and expected {expected[first]:.7g}."
        )
    print(f"{kernel}: {errors.size} values match NumPy's; the largest error is {errors.max():.1e}.")


if __name__ == "__main__":
    main(sys.argv[1])
