"""Adding up weights, and sorting values together with them."""

import numpy as np

from torchitl._core.jit import jit, jit_helper, jit_reordered
from torchitl.kernels.numba.arrays import Array


@jit_reordered
def total_weight(weights: Array) -> float:
    """NaN if one is negative."""
    total = 0.0
    for i in range(len(weights)):
        total += weights[i] if weights[i] >= 0 else np.nan
    return total


def sorted_with_weights(values: Array, weights: Array) -> tuple[Array, Array]:
    """Each row in ascending order, and its weights in that order."""
    if values.itemsize == 8:
        order = values.argsort()
        return np.take_along_axis(values, order, 1), np.take_along_axis(weights, order, 1)
    # Sorting a value and its weight as one integer takes a third of the time of `argsort`.
    pairs = np.empty(values.shape, np.int64)
    _pack(values, weights, pairs)
    pairs.sort()
    values, weights = np.empty_like(values), np.empty_like(weights)
    _unpack(pairs, values, weights)
    return values, weights


@jit
def _pack(values: Array, weights: Array, pairs: Array) -> None:
    for k in range(len(pairs)):
        for i in range(pairs.shape[1]):
            key = _in_order(np.float32(values[k, i]).view(np.int32))
            pairs[k, i] = key << 32 | np.int64(np.float32(weights[k, i]).view(np.uint32))


@jit
def _unpack(pairs: Array, values: Array, weights: Array) -> None:
    for k in range(len(pairs)):
        for i in range(pairs.shape[1]):
            values[k, i] = np.int32(_in_order(pairs[k, i] >> 32)).view(np.float32)
            weights[k, i] = np.int32(pairs[k, i]).view(np.float32)


@jit_helper
def _in_order(bits: int) -> int:
    """Between a float32's bits and an integer that sorts as it does, in either direction."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
