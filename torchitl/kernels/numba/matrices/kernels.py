"""The Gram matrices of a stack of sets, each with the way from its gradient back to its set.

All take sets and widths, and decline what is not finite.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from torchitl._core.jit import jit, jit_reordered
from torchitl.kernels.numba.arrays import Array, Declined
from torchitl.kernels.numba.direct.strips import LOG2_E
from torchitl.kernels.numba.matrices.padded import (
    LANES,
    in_parts,
    inner_products,
    product,
    symmetrise,
    zeros,
)
from torchitl.kernels.numba.simd.lane_math import exp2, fma, full_row, row_sum
from torchitl.kernels.numba.simd.lane_memory import aligned_zeros, load_row, store
from torchitl.kernels.operations.matrix_entropies import MAX_SKEW, ROWS_CHECKED

_MIN_DIMENSIONS_FOR_PRODUCT = 16


class Grams(NamedTuple):
    entries: Array  # padded
    # From the symmetric gradient by the entries, which it may overwrite, it fills the gradient by
    # the set, and returns that by a width per coordinate.
    pullback: Callable[[Array, Array], Any]


def given(matrices: Array, widths: Array) -> Grams:
    """The symmetric part, at a scale at which products stay in range."""
    sets, count, _ = matrices.shape
    entries, scales = zeros(sets, count, count), np.empty((sets, count))
    if not _fill_halves(matrices, entries, scales):
        raise Declined
    symmetrise(entries)

    def pullback(slopes: Array, gradient: Array) -> None:
        _finish_gradients(slopes, entries, scales, gradient)

    return Grams(entries, pullback)


def linear(points: Array, widths: Array) -> Grams:
    """Of centred points, with a mean diagonal of 1."""
    sets, count, dimensions = points.shape
    z, norms = zeros(sets, count, dimensions), np.empty((sets, count))
    if not _centre(points, np.ones((sets, dimensions)), z, norms) < math.inf:
        raise Declined
    size = norms.sum(1, keepdims=True) / count
    size[size == 0] = 1
    entries = inner_products(z, count, dimensions)
    entries /= size[..., None]

    def pullback(slopes: Array, gradient: Array) -> None:
        _finish_gradients(product(slopes, z, count), z, (2 / size).repeat(dimensions, 1), gradient)

    return Grams(entries, pullback)


def gaussian(points: Array, widths: Array, spread: int, max_norm: float) -> Grams:
    """`exp(-|x_i - x_j|² / spread σ²)`."""
    sets, count, dimensions = points.shape
    scales = np.divide(1, widths, out=np.empty((sets, dimensions)))
    if dimensions >= _MIN_DIMENSIONS_FOR_PRODUCT:
        found = _by_product(points, scales, spread, max_norm)
        if found:
            return found
    columns, kernel = zeros(sets, dimensions, count), zeros(sets, count, count)
    columns[:, :dimensions, :count] = points.mT
    in_parts(_fill_products, 2 * points.size * count, columns, scales, count, kernel)
    if not _exponentiate(kernel, np.zeros((sets, count)), -LOG2_E / spread):
        raise Declined
    symmetrise(kernel)

    def pullback(slopes: Array, gradient: Array) -> Array:
        _to_pulls(kernel, count, 4 / spread, slopes)
        by_widths = np.zeros((sets, dimensions))
        in_parts(
            _fill_gradients, 4 * points.size * count, columns, scales, slopes, gradient, by_widths
        )
        return by_widths

    return Grams(kernel, pullback)


def _by_product(points: Array, scales: Array, spread: int, max_norm: float) -> Grams | None:
    """An entry is off by 1e-16 |z|² of itself. So a point far from the mean must stand alone."""
    sets, count, dimensions = points.shape
    z, norms = zeros(sets, count, dimensions), np.empty((sets, count))
    largest = _centre(points, scales, z, norms)
    if not largest <= 1e3 * max_norm:
        return None
    kernel = inner_products(z, count, dimensions, upper=True)
    _exponentiate(kernel, norms, -LOG2_E / spread)
    symmetrise(kernel)
    if largest > max_norm and ((kernel[:, :count].sum(2) - 1) * norms).max() > max_norm:
        return None

    def pullback(slopes: Array, gradient: Array) -> Array:
        _to_pulls(kernel, count, 4 / spread, slopes)
        return _finish_gradients(product(slopes, z, count), z, scales, gradient)

    return Grams(kernel, pullback)


@jit
def _fill_halves(matrices: Array, halves: Array, scales: Array) -> bool:
    """False if a diagonal is not positive, or a matrix is plainly not symmetric."""
    sets, count, _ = matrices.shape
    for s in range(sets):
        largest = 0.0
        for i in range(count):
            largest = matrices[s, i, i] if matrices[s, i, i] > largest else largest
        if not 1e-300 < largest < math.inf:
            return False
        for i in range(count):
            scales[s, i] = 1 / largest
            for j in range(count):
                halves[s, i, j] = matrices[s, i, j] * (0.5 / largest)
            for j in range(count if i < ROWS_CHECKED else 0):
                if abs(matrices[s, i, j] - matrices[s, j, i]) > MAX_SKEW * largest:
                    return False
    return True


@jit_reordered
def _centre(points: Array, scales: Array, z: Array, norms: Array) -> float:
    """Fill z with the scaled points less their mean. Return the largest squared norm, or NaN."""
    sets, count, dimensions = points.shape
    largest = total = 0.0
    for s in range(sets):
        mean = aligned_zeros((dimensions,), z)
        for i in range(count):
            for k in range(dimensions):  # this leaves a constant feature at exactly 0
                mean[k] += np.float64(points[s, i, k]) - np.float64(points[s, 0, k])
        for k in range(dimensions):
            mean[k] = points[s, 0, k] + mean[k] / count
        for i in range(count):
            norm = 0.0
            for k in range(dimensions):
                z[s, i, k] = (points[s, i, k] - mean[k]) * scales[s, k]
                norm += z[s, i, k] ** 2
            norms[s, i], largest, total = norm, max(largest, norm), total + norm
    return largest if total < math.inf else math.nan


@jit
def _fill_products(
    columns: Array, scales: Array, count: int, products: Array, part: int, parts: int
) -> None:
    """`-|z_i - z_j|² / 2` above the diagonal, which stands for `z_i z_j` with norms of 0."""
    for s in range(len(columns)):
        for i in range(part, count, parts):
            for j in range(i // LANES * LANES, count, LANES):
                total = full_row(columns, 0)
                for k in range(scales.shape[1]):
                    t = (load_row(columns, (s, k, j)) - columns[s, k, np.uintp(i)]) * scales[s, k]
                    total = fma(t, t, total)
                store(products, (s, i, j), total * -0.5)


@jit
def _exponentiate(products: Array, norms: Array, factor: float) -> bool:
    """Into the kernel's upper triangle, with half of the diagonal. False unless all are finite."""
    sets, count = norms.shape
    rows, zero_if_finite = aligned_zeros((2, products.shape[1]), norms), full_row(norms, 0)
    for s in range(sets):
        for i in range(count):
            rows[0, i], rows[1, i] = norms[s, i], 1
        for i in range(count):
            rows[1, i] = 0  # it is 1 at the samples after i
            for j in range(i // LANES * LANES, count, LANES):
                squares = fma(
                    load_row(products, (s, i, j)), -2, load_row(rows, (0, j)) + norms[s, i]
                )
                zero_if_finite = zero_if_finite + squares * 0
                store(products, (s, i, j), exp2(squares * factor) * load_row(rows, (1, j)))
            products[s, i, i] = 0.5
    return row_sum(zero_if_finite) == 0


@jit
def _to_pulls(kernel: Array, count: int, factor: float, slopes: Array) -> None:
    """Each row then sums to 0, so its product with the points is `Σ_j pull_ij (z_j - z_i)`."""
    for s in range(len(kernel)):
        for i in range(count):
            slopes[s, i, i], total = 0, full_row(kernel, 0)
            for j in range(0, count, LANES):
                pulls = load_row(slopes, (s, i, j)) * load_row(kernel, (s, i, j)) * factor
                store(slopes, (s, i, j), pulls)
                total = total + pulls
            slopes[s, i, i] = -row_sum(total)


@jit
def _fill_gradients(
    columns: Array, scales: Array, pulls: Array, by_points: Array, by_widths: Array,
    part: int, parts: int,
) -> None:  # fmt: skip
    sets, count, dimensions = by_points.shape
    for s in range(sets):
        for i in range(count):
            for k in range(part, dimensions, parts):
                first = second = full_row(columns, 0)
                own, scale = columns[s, k, i], scales[s, k]
                for j in range(0, count, LANES):
                    t = (load_row(columns, (s, k, j)) - own) * scale
                    pull = load_row(pulls, (s, i, j)) * t
                    first, second = first + pull, fma(pull, t, second)
                by_points[s, i, k] = row_sum(first) * scale
                by_widths[s, k] += row_sum(second) * scale / 2


@jit_reordered
def _finish_gradients(by_z: Array, z: Array, scales: Array, by_points: Array) -> Array:
    """Fill the gradients by the points, and return those by the widths."""
    sets, count, dimensions = by_points.shape
    by_widths = aligned_zeros((sets, dimensions), z)
    for s in range(sets):
        for i in range(count):
            for k in range(dimensions):
                slope = by_z[s, i, k] * scales[s, k]
                by_points[s, i, k] = slope
                by_widths[s, k] -= slope * z[s, i, k]
    return by_widths
