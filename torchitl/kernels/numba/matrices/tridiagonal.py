"""Householder's reduction of a symmetric matrix to `Q T Qᵀ` with T tridiagonal, and the way back.

Unlike LAPACK's, it takes one pass over the matrix for each reflection, and none for a column that
is only rounding. So a matrix of low rank, or one near the identity, takes quadratic time.
"""

import math
from typing import NamedTuple

import numpy as np

from torchitl._core.jit import jit, jit_helper
from torchitl.kernels.numba.arrays import Array, Declined
from torchitl.kernels.numba.matrices.padded import (
    LANES,
    NOT_SUBNORMAL,
    in_parts,
    symmetrise,
    zeros,
)
from torchitl.kernels.numba.simd.lane_math import fma, full_block, full_row, row_sum
from torchitl.kernels.numba.simd.lane_memory import (
    SQUARE,
    add_column_products,
    add_transposed_square,
    aligned_zeros,
    load_block,
    load_column,
    load_row,
    store,
)
from torchitl.kernels.numba.simd.lanes import ROWS

_EPS = float(np.finfo(np.float64).eps)
# The rows of the reduction's vectors. The matrix still lacks the last reflection, `-v wᵀ - w vᵀ`.
# The next is `I - u uᵀ`, and y is the matrix times u. `LIVE` is 1 at the indices still to reduce.
_V, _W, _U, _Y, _LIVE = range(5)


class Tridiagonal(NamedTuple):
    """Of matrices that were divided by their traces."""

    bands: Array  # (B, 2, N): the diagonal, and the entries to its right
    traces: Array  # (B,)
    norms: Array  # (B,)
    reflections: Array  # padded, with each u as a row
    starts: Array  # (B, N): the first index that each reflection touches, and 0 after the last

    @classmethod
    def of(cls, stack: Array, count: int, rounding: float) -> "Tridiagonal":
        """`rounding` is the entries' relative error. It declines any that is not finite."""
        sets = len(stack)
        found = cls(
            np.zeros((sets, 2, count)),
            np.empty(sets),
            np.empty(sets),
            zeros(sets, count, count),
            np.zeros((sets, count), np.intp),
        )
        if not _reduce(stack, rounding, *found):
            raise Declined
        return found

    def turn_back(self, upper: Array) -> None:
        """Replace each upper triangle U with `Q (U + Uᵀ) Qᵀ`."""
        groups, overlaps = _grouped(self.reflections, self.starts)
        work, halfway = groups.size * upper.shape[1], self.reflections
        in_parts(_reflect, work, groups, overlaps, self.starts, upper, True, halfway)
        in_parts(_reflect, work, groups, overlaps, self.starts, halfway, False, upper)
        symmetrise(upper)


@jit
def _reduce(
    stack: Array, rounding: float,
    bands: Array, traces: Array, norms: Array, a: Array, starts: Array,
) -> bool:  # fmt: skip
    count, size = starts.shape[1], a.shape[1]
    for s in range(len(stack)):
        trace = on_diagonal = 0.0
        for i in range(count):
            trace += stack[s, i, i]
        z, squares = aligned_zeros((5, size), a), full_row(a, 0)
        for i in range(count):
            z[_LIVE, i], on_diagonal = 1, on_diagonal + (stack[s, i, i] / trace) ** 2
            for j in range(i // LANES * LANES, size, LANES):
                row = fma(load_row(stack, (s, i, j)), 1 / trace, NOT_SUBNORMAL)
                store(a, (s, i, j), row)
                squares = fma(row * (1.0 + (j > i)), row, squares)
        traces[s], norms[s] = trace, math.sqrt(row_sum(squares))
        if not (trace > 0 and 0 < norms[s] < math.inf):
            return False
        noise = rounding**2 * (norms[s] ** 2 - on_diagonal) / count
        negligible, done = max(noise, (_EPS * norms[s]) ** 2), 0
        for k in range(count):
            left, v, w = k // LANES * LANES, z[_V, k], z[_W, k]
            bands[s, 0, k], z[_LIVE, k], squares = a[s, k, k] - 2 * v * w, 0, full_row(a, 0)
            for j in range(left, size, LANES):
                row = fma(load_row(z, (_V, j)), -w, load_row(a, (s, k, j)))
                row = fma(load_row(z, (_W, j)), -v, row) * load_row(z, (_LIVE, j))
                store(z, (_U, j), row)
                store(z, (_Y, j), full_row(a, 0))
                squares = fma(row, row, squares)
            if row_sum(squares) <= negligible:
                continue
            first = z[_U, k + 1]
            length = math.copysign(math.sqrt(row_sum(squares)), first)
            bands[s, 1, k], z[_U, k + 1] = -length, first + length
            _update_and_multiply(a, s, k, count, z)
            # u is not yet of length √2, as the pass need not wait for a root and a division.
            scale, along = 1 / math.sqrt(length * (first + length)), full_row(a, 0)
            for j in range(left, size, LANES):
                along = fma(load_row(z, (_U, j)), load_row(z, (_Y, j)), along)
            half = -row_sum(along) * scale * scale / 2
            for j in range(left, size, LANES):
                u, y = load_row(z, (_U, j)) * scale, load_row(z, (_Y, j)) * scale
                store(z, (_V, j), u)
                store(z, (_W, j), fma(u, half, y * load_row(z, (_LIVE, j))))
                store(a, (s, done, j), u)
            starts[s, done], done = k + 1, done + 1
    return True


@jit_helper
def _update_and_multiply(a: Array, s: int, k: int, count: int, z: Array) -> None:
    """On the rows after k, four at a time. Tiles on the diagonal hold both of their triangles."""
    top = (k + 1) // 4 * 4
    strips = (count - top + 3) // 4
    for strip in range(strips):
        # Turning round starts each pass on the rows that are still in the cache.
        i = np.uintp(top + 4 * (strip if k % 2 else strips - 1 - strip))
        i0, i1, i2, i3 = i, i + np.uintp(1), i + np.uintp(2), i + np.uintp(3)
        v0, v1, v2, v3 = z[_V, i0], z[_V, i1], z[_V, i2], z[_V, i3]
        w0, w1, w2, w3 = z[_W, i0], z[_W, i1], z[_W, i2], z[_W, i3]
        u0, u1, u2, u3 = z[_U, i0], z[_U, i1], z[_U, i2], z[_U, i3]
        y0 = y1 = y2 = y3 = full_row(a, 0)
        left = np.intp(i) // LANES * LANES
        for j in range(left, a.shape[1], LANES):
            v, w, u = load_row(z, (_V, j)) * -1, load_row(z, (_W, j)) * -1, load_row(z, (_U, j))
            a0 = fma(v, w0, fma(w, v0, load_row(a, (s, i0, j))))
            store(a, (s, i0, j), a0)
            y0, y = fma(a0, u, y0), fma(a0, u0, load_row(z, (_Y, j)))
            a1 = fma(v, w1, fma(w, v1, load_row(a, (s, i1, j))))
            store(a, (s, i1, j), a1)
            y1, y = fma(a1, u, y1), fma(a1, u1, y)
            a2 = fma(v, w2, fma(w, v2, load_row(a, (s, i2, j))))
            store(a, (s, i2, j), a2)
            y2, y = fma(a2, u, y2), fma(a2, u2, y)
            a3 = fma(v, w3, fma(w, v3, load_row(a, (s, i3, j))))
            store(a, (s, i3, j), a3)
            y3, y = fma(a3, u, y3), fma(a3, u3, y)
            if j > left:
                store(z, (_Y, j), y)
        z[_Y, i0] += row_sum(y0)
        z[_Y, i1] += row_sum(y1)
        z[_Y, i2] += row_sum(y2)
        z[_Y, i3] += row_sum(y3)


@jit
def _grouped(reflections: Array, starts: Array) -> tuple[Array, Array]:
    """The vectors in groups, (B, group, N, `ROWS`), and the inner products within each group."""
    sets, count = starts.shape
    most = 0
    for s in range(sets):
        while most < count and starts[s, most]:
            most += 1
    groups = aligned_zeros((sets, -(-most // ROWS), count, ROWS), reflections)
    overlaps = aligned_zeros((sets, groups.shape[1], ROWS, ROWS), groups)
    for s in range(sets):
        for m in range(most):
            start = starts[s, m]
            if start:
                for i in range(start, count):
                    groups[s, m // ROWS, i, m % ROWS] = reflections[s, m, i]
                for other in range(m // ROWS * ROWS, m):
                    total = full_row(groups, 0)
                    for j in range(start // LANES * LANES, reflections.shape[1], LANES):
                        own = load_row(reflections, (s, m, j))
                        total = fma(own, load_row(reflections, (s, other, j)), total)
                    overlaps[s, m // ROWS, other % ROWS, m % ROWS] = row_sum(total)
    return groups, overlaps


@jit
def _reflect(
    groups: Array, overlaps: Array, starts: Array,
    source: Array, is_upper: bool, target: Array, part: int, parts: int,
) -> None:  # fmt: skip
    """Fill the target with `(Q source)ᵀ`, by panels of columns that stay in the cache."""
    (sets, count), size, width = starts.shape, source.shape[1], max(LANES, SQUARE)
    panel, steps = aligned_zeros((size, width), source), aligned_zeros((ROWS, LANES), source)
    for s in range(sets):
        for left in range(part * width, size, parts * width):
            for j in range(0, width, LANES):
                for i in range(count):
                    store(panel, (i, j), load_row(source, (s, i, left + j)))
                for group in range(groups.shape[1] - 1, -1, -1):
                    start = starts[s, group * ROWS]
                    if not start or (is_upper and start >= left + width):
                        continue
                    along = full_block(source, 0)
                    for i in range(start, count):
                        vectors = load_column(groups, (s, group, i, 0))
                        along = fma(vectors, load_row(panel, (i, j)), along)
                    store(steps, (0, 0), along)
                    for m in range(ROWS - 1, -1, -1):  # each sees what the later ones have added
                        step = load_row(steps, (m, 0))
                        for later in range(ROWS - 1, m, -1):
                            overlap = overlaps[s, group, m, later]
                            step = fma(load_row(steps, (later, 0)), overlap, step)
                        store(steps, (m, 0), step * -1)
                    along = load_block(steps, (0, 0))
                    for i in range(start, count):
                        vectors = load_column(groups, (s, group, i, 0))
                        add_column_products(panel, (i, j), vectors, along)
            for j in range(width):
                for i in range(0, size, LANES):
                    store(target, (s, left + j, i), full_row(source, 0))
            for j in range(0, width, SQUARE):
                for i in range(0, size, SQUARE):
                    add_transposed_square(panel, (i, j), target, (s, left + j, i))
