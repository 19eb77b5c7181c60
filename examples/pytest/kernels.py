"""Kernels in plain Python, so that the example runs without a card or a framework."""

import math


def softmax(row):
    largest = max(row)
    powers = [math.exp(value - largest) for value in row]
    total = sum(powers)
    return [power / total for power in powers]


def matmul(left, right):
    inner, columns = range(len(right)), range(len(right[0]))
    return [[sum(row[k] * right[k][j] for k in inner) for j in columns] for row in left]
