"""A fast form of `operations.pair_median`, which gathers no coordinates."""

import math

import numpy as np
import torch

from torchitl._core.jit import jit, jit_reordered
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.operations.pair_median import PairMedian


def pair_median(pairs: PairMedian, wanted: Wanted) -> Result | None:
    """It declines squares that leave the range of floats."""
    points, first, second = pairs
    if not points.numel():
        return None
    sets = points.contiguous().numpy().reshape(-1, *points.shape[-2:])  # a rule's own copy
    rows, columns = (
        each.contiguous().numpy().view(np.uint64).reshape(-1, first.shape[-1])
        for each in (first, second)
    )
    medians = median_distances(sets, rows, columns, 1e-140, math.inf)
    if medians is None:
        return None
    return torch.from_numpy(medians.astype(sets.dtype).reshape(*points.shape[:-2], 1)), None


def median_distances(
    sets: Array, first: Array, second: Array, low: float, high: float
) -> Array | None:
    """Of (B, N, d) points, as (B, 1); or None unless all lie between `low` and `high`."""
    squares, medians = np.empty((len(sets), first.shape[1])), np.empty((len(sets), 1))
    _squared_distances(sets, first, second, squares)
    squares.sort()
    return medians if _median_roots(squares, low, high, medians) else None


@jit_reordered
def _squared_distances(points: Array, first: Array, second: Array, squares: Array) -> None:
    """The indices are (B, pairs), or (1, pairs) for all sets."""
    for s in range(len(points)):
        own = s % len(first)
        for pair in range(first.shape[1]):
            i, j, total = first[own, pair], second[own, pair], 0.0
            for k in range(points.shape[2]):
                difference = np.float64(points[s, i, k] - points[s, j, k])
                total += difference * difference
            squares[s, pair] = total


@jit
def _median_roots(ordered: Array, low: float, high: float, medians: Array) -> bool:
    sets, count = ordered.shape
    for s in range(sets):
        ties = 0
        while ties < count - 1 and ordered[s, ties] == 0:
            ties += 1
        lower, upper = ordered[s, (ties + count - 1) // 2], ordered[s, (ties + count) // 2]
        medians[s, 0] = (math.sqrt(lower) + math.sqrt(upper)) / 2
        if not low < medians[s, 0] < high:
            return False
    return True
