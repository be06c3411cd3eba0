"""The median distance of chosen pairs on the CPU, without a copy of their coordinates."""

import math

import numpy as np

from torchitl._core.jit import jit, jit_reordered
from torchitl.kernels.numba.arrays import Array


def median_distances(points: Array, first: Array, second: Array) -> Array:
    """For each set of (B, N, d) points, of the distances that are not 0; or 0 if all are."""
    squares, medians = np.empty((len(points), len(first))), np.zeros(len(points))
    _squared_distances(points, first, second, squares)
    squares.sort()
    _median_roots(squares, medians)
    return medians


@jit_reordered
def _squared_distances(points: Array, first: Array, second: Array, squares: Array) -> None:
    for s in range(len(points)):
        for pair in range(len(first)):
            i, j, total = first[pair], second[pair], 0.0
            for k in range(points.shape[2]):
                difference = np.float64(points[s, i, k] - points[s, j, k])
                total += difference * difference
            squares[s, pair] = total


@jit
def _median_roots(ordered: Array, medians: Array) -> None:
    sets, count = ordered.shape
    for s in range(sets):
        ties = 0
        while ties < count and ordered[s, ties] == 0:
            ties += 1
        if ties < count:
            low, high = ordered[s, (ties + count - 1) // 2], ordered[s, (ties + count) // 2]
            medians[s] = (math.sqrt(low) + math.sqrt(high)) / 2
