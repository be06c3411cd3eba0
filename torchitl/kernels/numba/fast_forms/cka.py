"""The alignment of two kernel matrices, in float64."""

import functools
import math

import numpy as np
import torch

from torchitl._core.inputs import result_dtype
from torchitl._core.jit import jit, jit_helper
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.matrices.kernels import gaussian, linear
from torchitl.kernels.numba.matrices.measure import of_matrices, of_spaces, size_of
from torchitl.kernels.numba.matrices.padded import (
    LANES,
    zeros,
)
from torchitl.kernels.numba.matrices.tiled_alignment import tiled_alignment
from torchitl.kernels.numba.simd.lane_math import fma, full_row, row_sum
from torchitl.kernels.numba.simd.lane_memory import aligned_zeros, load_row, store
from torchitl.kernels.operations.gram import MAX_NORM_FOR_PRODUCT
from torchitl.kernels.operations.hsic import CKA, LEAST_HSIC
from torchitl.kernels.operations.public import OfMatrices

# Sums and tiles take over from whole matrices at this many pairs for each dimension, and in all.
_MAX_PAIRS_PER_DIMENSION, _MAX_PAIRS = 2**17, 2**23
_MIN_TILED_DIMENSIONS = 128


def cka(arguments: CKA | OfMatrices, wanted: Wanted) -> Result | None:
    """It declines many narrow samples, and weights that are learned or come with another option."""
    x, y, sigma, _, weights, unbiased = arguments[:6]
    (count, m), n, dtype = size_of(x), size_of(y)[1], result_dtype(x, y)
    if count <= 3 * unbiased or (
        weights is not None and (unbiased or sigma is None or "weights" in wanted)
    ):
        return None
    if count * count > min(_MAX_PAIRS, _MAX_PAIRS_PER_DIMENSION * max(m, n)):
        if sigma is None or weights is not None or max(m, n) < _MIN_TILED_DIMENSIONS:
            return None
        limit = MAX_NORM_FOR_PRODUCT[dtype]
        return of_spaces(arguments, wanted, lambda s: tiled_alignment(s, unbiased, limit), dtype)

    def measure(
        kernels: list[Array], needs: list[bool], shares: Array | None
    ) -> tuple[Array, list[Array]]:
        values = np.empty(len(kernels[0]))
        slopes = [zeros(len(values), count, count) if need else kernels[0][:0] for need in needs]
        shares = np.ones((len(values), count)) if shares is None else shares.astype(np.float64)
        _align(*kernels, shares, unbiased, LEAST_HSIC[torch.float64], values, *slopes)
        return values, slopes

    if sigma is not None:
        kernel = functools.partial(gaussian, spread=4, max_norm=MAX_NORM_FOR_PRODUCT[dtype])
        return of_matrices(arguments, wanted, kernel, measure, dtype)
    # Squares of float64 may leave the range. With many samples, the d x d matrices are the smaller.
    if dtype == torch.float64 or count > max(256, m + n):
        return None
    return of_matrices(arguments, wanted, linear, measure, dtype)


@jit
def _align(
    of_x: Array, of_y: Array, weights: Array, unbiased: bool, least: float,
    values: Array, by_x: Array, by_y: Array,
) -> None:  # fmt: skip
    """Either HSIC is an inner product of centred matrices (Székely and Rizzo), so CKA is a cosine.

    Centring is a projection, which leaves the gradients by the centred matrices as they are. The
    unbiased form overwrites the diagonals, such that they are 0 once centred.
    """
    # The row means of either matrix less half of its mean, and the padded weights.
    means, own = aligned_zeros((3, of_x.shape[1]), of_x), np.int64(unbiased)
    sets, count = weights.shape
    for s in range(sets):
        mass = 0.0
        for i in range(count):
            means[2, i], mass = weights[s, i], mass + weights[s, i]
        for side in range(2):
            kernel, total = of_y if side else of_x, 0.0
            for i in range(count):
                kernel[s, i, i], row = kernel[s, i, i] * (1 - own), full_row(of_x, 0)
                for j in range(0, count, LANES):
                    row = fma(load_row(kernel, (s, i, j)), load_row(means, (2, j)), row)
                means[side, i] = row_sum(row) / (mass - 2 * own)
                total += means[side, i] * means[2, i]
            for i in range(count):
                means[side, i] -= total / (mass - own) / 2
                kernel[s, i, i] += 2 * means[side, i] * own
        ab = aa = bb = full_row(of_x, 0)
        for i in range(count):
            for j in range(0, count, LANES):
                a, b, w = _centred(of_x, of_y, means, s, i, j)
                ab, aa, bb = fma(a * w, b, ab), fma(a * w, a, aa), fma(b * w, b, bb)
        cross, of_a, of_b = row_sum(ab), row_sum(aa), row_sum(bb)
        floor, values[s] = least * mass * (mass - 3 * own), 0
        if of_a <= floor or of_b <= floor:
            continue
        scale = 1 / math.sqrt(of_a * of_b)
        values[s] = min(max(cross * scale, -1.0), 1.0)
        for i in range(count if len(by_x) + len(by_y) else 0):
            for j in range(0, count, LANES):
                a, b, w = _centred(of_x, of_y, means, s, i, j)
                if len(by_x):
                    store(by_x, (s, i, j), fma(a, -cross / of_a, b) * (w * scale))
                if len(by_y):
                    store(by_y, (s, i, j), fma(b, -cross / of_b, a) * (w * scale))


@jit_helper
def _centred(of_x: Array, of_y: Array, means: Array, s: int, i: int, j: int) -> tuple[Array, ...]:
    """One row of lanes of either matrix, and of the pairs' weights."""
    a = load_row(of_x, (s, i, j)) - load_row(means, (0, j)) - means[0, i]
    b = load_row(of_y, (s, i, j)) - load_row(means, (1, j)) - means[1, i]
    return a, b, load_row(means, (2, j)) * means[2, i]
