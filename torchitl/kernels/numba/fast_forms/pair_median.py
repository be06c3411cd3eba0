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
    count = first.shape[-1]
    squares, medians = np.empty((len(sets), count)), np.zeros(len(sets))
    ends = (
        each.contiguous().numpy().view(np.uint64).reshape(-1, count) for each in (first, second)
    )
    _squared_distances(sets, *ends, squares)
    squares.sort()
    _median_roots(squares, medians)
    if np.count_nonzero((medians > 1e-140) & (medians < math.inf)) < len(medians):
        return None
    return torch.from_numpy(medians.astype(sets.dtype).reshape(*points.shape[:-2], 1)), None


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
def _median_roots(ordered: Array, medians: Array) -> None:
    sets, count = ordered.shape
    for s in range(sets):
        ties = 0
        while ties < count and ordered[s, ties] == 0:
            ties += 1
        if ties < count:
            low, high = ordered[s, (ties + count - 1) // 2], ordered[s, (ties + count) // 2]
            medians[s] = (math.sqrt(low) + math.sqrt(high)) / 2
