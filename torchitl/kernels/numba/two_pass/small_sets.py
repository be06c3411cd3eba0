"""The two passes for small sets, which keep their whole matrix of squared distances.

Without tiles and without symmetry, each point's sums stay in its own lane, and are never added
across a register. On a few blocks of points that is most of the work, and a call has no set-up.

A matrix is (block of rows, column, lane), as if its rows were points that `packing` had packed.
Those of a batch follow each other on the first axis, by set and then by variable. y is the columns
if `cross`, a second variable if `joint`, and otherwise x again.
"""

import functools
import math

import numpy as np

from torchitl._core import thresholds
from torchitl._core.jit import jit, jit_helper, jit_reordered, not_unrolled
from torchitl._core.threads import thread_count
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.direct.strips import COORDINATES_PER_SUM, LOG2_E, finite, rate_of
from torchitl.kernels.numba.packing import filled_lanes, packed_zeros
from torchitl.kernels.numba.simd.lane_math import (
    add_squared_difference,
    exp2,
    fma,
    full_block,
    full_row,
    row_sum,
    sum_of_rows,
)
from torchitl.kernels.numba.simd.lane_memory import (
    SQUARE,
    add_transposed_square,
    aligned_zeros,
    load_block,
    load_column,
    load_row,
    store,
)
from torchitl.kernels.numba.simd.lanes import ROW_BYTES, ROWS, lanes_of
from torchitl.kernels.numba.two_pass.field_sweeps import pack_both

_NO_POINTS = {size: np.empty((0, 0, 0), f"f{size}") for size in (4, 8)}
_BLOCK = ROW_BYTES // 4
_NANOSECONDS_PER_COORDINATE = 0.02
_MIRROR_FROM = 8  # dimensions, from which it is quicker to copy a distance than to compute it


def are_small(sets: int, rows: int, columns: int, dimensions: int, saving: float = 1) -> bool:
    """`saving` is how many times the usual set-up the other path would take."""
    rows, columns = rows + -rows % _BLOCK, columns + -columns % _BLOCK
    return (
        rows <= thresholds.SMALL_MAX_POINTS >= columns
        and sets * rows * (columns - 2 * dimensions) <= saving * thresholds.SMALL_MAX_PAIRS
        and sets * rows * columns <= thresholds.SMALL_MAX_KEPT
        and thread_count(sets * rows * columns * dimensions * _NANOSECONDS_PER_COORDINATE) == 1
    )


class SmallSets:
    """As `Fields`, but with no gradient by the weights."""

    __slots__ = ("_arguments", "_squared", "joint", "weights", "x")

    def __init__(self, points: list[Array], sigmas: list[Array], weights: Array | None) -> None:
        self.x, y, self.joint = points[0], points[-1], len(sigmas) > 1
        if weights is None:
            weights = even_weights(len(y), y.shape[1], y.dtype)
        self.weights, cross = weights, len(points) > len(sigmas)
        self._arguments = self.x, y, sigmas[0], sigmas[-1], weights, self.joint, cross

    def forward(self, leave_one_out: bool) -> Array:
        sets, count, _ = self.x.shape
        fields = np.empty((sets, 3 if self.joint else 1, self.weights.shape[1], count))
        self._squared = _fill_fields(*self._arguments, leave_one_out, fields)
        return fields

    def shift_rows(self, fields: Array, least: float) -> Array:
        """Between two sets, take the rows whose field is below `least` relative to their largest
        term, in the fields and in the backward pass. Return those terms' exponents, (B, N)."""
        x, y, sigma, _, weights, *_ = self._arguments
        shifts = np.zeros(x.shape[:2])
        _shift_rows(x, y, sigma, weights, least, self._squared, fields, shifts)
        return shifts

    def backward(
        self, by_fields: Array, rows: range, by_y: bool, by_sigma: bool
    ) -> tuple[Array, Array, Array]:
        """Of x, only these rows are sure to get their gradient."""
        x, y = self.x, self._arguments[1]
        found = (
            np.zeros(x.shape, x.dtype) if rows else _NO_POINTS[x.itemsize],
            np.zeros(y.shape, x.dtype) if by_y else _NO_POINTS[x.itemsize],
            np.zeros((len(x), 2)),
        )
        _fill_gradients(*self._arguments, self._squared, by_fields, rows.start, rows.stop, *found)
        return found


@functools.lru_cache(maxsize=16)
def even_weights(sets: int, count: int, dtype: np.dtype) -> Array:
    """(B, 1, N), and not to be changed."""
    return np.full((sets, 1, count), 1 / count, dtype)


@jit
@not_unrolled
def _fill_fields(
    x: Array, y: Array, sigma_x: Array, sigma_y: Array, weights: Array, joint: bool, cross: bool,
    leave_one_out: bool, fields: Array,
) -> Array:  # fmt: skip
    """Return the matrices."""
    (sets, kinds, channels, count), columns, lanes = fields.shape, y.shape[1], lanes_of(x)
    blocks, padded = (count + lanes - 1) // lanes, (columns + lanes - 1) // lanes * lanes
    squared = aligned_zeros((sets * (1 + joint) * blocks, padded, lanes), x)
    kernels, shares = (
        aligned_zeros((kinds, padded, lanes), x),
        aligned_zeros((1, channels, padded), x),
    )
    sums, diagonal = aligned_zeros((1, 1, lanes), x), not (cross or leave_one_out)
    for s in range(sets):
        points, parts, nan_or_zero = pack_both(x, y, sigma_x, sigma_y, s, joint or cross)
        stretched, first = (sigma_x.shape[1] > 1, sigma_y.shape[1] > 1), s * (1 + joint) * blocks
        rates = rate_of(parts[0], stretched[0]), rate_of(parts[1], stretched[1])
        for v in range(1 + joint):
            at = first + v * blocks
            _measure(
                points[v], points[v + cross], columns, parts[v], stretched[v], cross, squared, at
            )
        for channel in range(channels):
            for j in range(columns):
                shares[0, channel, j] = weights[s, channel, j]
        for block in range(blocks):
            _exponentiate(squared, first + block, blocks, columns, rates, kernels)
            for slot in range(kinds * channels):
                kind, channel, total = slot // channels, slot % channels, full_block(x, 0)
                for j in range(0, columns, ROWS):
                    own = load_column(shares, (0, channel, j))
                    total = fma(load_block(kernels, (kind, j, 0)), own, total)
                store(sums, (0, 0, 0), sum_of_rows(total))
                for lane in range(filled_lanes(count, block, lanes)):
                    i = np.uint64(block * lanes + lane)
                    own_term = shares[0, channel, i] if diagonal else 0.0
                    fields[s, kind, channel, i] = sums[0, 0, lane] + nan_or_zero + own_term
    return squared


@jit
@not_unrolled
def _fill_gradients(
    x: Array, y: Array, sigma_x: Array, sigma_y: Array, weights: Array, joint: bool, cross: bool,
    squared: Array, by_fields: Array, start: int, stop: int,
    by_x: Array, by_y: Array, by_sigma: Array,
) -> None:  # fmt: skip
    """The matrices turn into the gradients by their exponents, which then pull on the points."""
    (sets, kinds, channels, count), padded, lanes = by_fields.shape, squared.shape[1], lanes_of(x)
    blocks, columns = (count + lanes - 1) // lanes, y.shape[1]
    kernels, shares = (
        aligned_zeros((kinds, padded, lanes), x),
        aligned_zeros((1, channels, padded), x),
    )
    by_rows = aligned_zeros((kinds, channels, blocks * lanes), x)
    for s in range(sets):
        points, parts, nan_or_zero = pack_both(x, y, sigma_x, sigma_y, s, joint or cross)
        sigmas, first = (sigma_x, sigma_y), s * (1 + joint) * blocks
        rates = rate_of(parts[0], sigma_x.shape[1] > 1), rate_of(parts[1], sigma_y.shape[1] > 1)
        for channel in range(channels):
            for j in range(columns):
                shares[0, channel, j] = weights[s, channel, j]
            for kind in range(kinds):
                for i in range(count):
                    by_rows[kind, channel, i] = by_fields[s, kind, channel, i]
        for block in range(blocks):
            _exponentiate(squared, first + block, blocks, columns, rates, kernels)
            _weigh(kernels, shares, by_rows, block, columns, cross)
            for v in range(1 + joint):
                at, radial = first + v * blocks + block, full_block(x, 0)
                for j in range(0, columns, ROWS):
                    terms = load_block(kernels, (v, j, 0))
                    if joint:
                        terms = terms + load_block(kernels, (2, j, 0))
                    radial = fma(terms, finite(load_block(squared, (at, j, 0))), radial)
                    store(squared, (at, j, 0), terms)
                # A symmetric matrix holds each pair twice.
                factor = (1 + cross) * rates[v] / sigmas[v][s, 0] + nan_or_zero
                by_sigma[s, v] += row_sum(sum_of_rows(radial)) * factor
        for v in range(2):
            result, terms, at = (by_x, by_y)[v], squared, first + v * blocks
            if v and cross and result.size:
                terms, at = packed_zeros(columns, blocks * lanes, lanes, x), 0
                for tile in range(blocks * len(terms)):
                    block, other = tile // len(terms), tile % len(terms)
                    _add_transposed(squared, first + block, other, terms, other, block)
            partner = 1 - v if cross else v
            low, high = (0, result.shape[1]) if v else (start, stop)
            for block in range(low // lanes, (high + lanes - 1) // lanes):
                pulls = _pull(terms, at + block, points[v], block, points[partner], (x, y)[partner])
                _unpack(pulls, parts[v], sigmas[v], nan_or_zero, s, block, result)


@jit_reordered
def _shift_rows(
    x: Array, y: Array, sigma: Array, weights: Array, least: float,
    squared: Array, fields: Array, shifts: Array,
) -> None:  # fmt: skip
    """Their distances are taken again in float64. Their excess over the least fits float32."""
    (sets, count, dimensions), columns, lanes = x.shape, y.shape[1], squared.shape[2]
    again, scales = np.empty(columns), np.empty(dimensions)
    for s in range(sets):
        for k in range(dimensions):
            scales[k] = 0.5 / sigma[s, k if sigma.shape[1] > 1 else 0]
        mantissa = math.frexp(sigma[s, 0])[0] if sigma.shape[1] == 1 else 1.0  # see `split_scale`
        for i in range(count):
            if not fields[s, 0, 0, i] < least:
                continue
            nearest, field, block = math.inf, 0.0, s * (len(squared) // sets) + i // lanes
            for j in range(columns):
                total = 0.0
                for k in range(dimensions):
                    t = (np.float64(x[s, i, k]) - y[s, j, k]) * scales[k]
                    total += t * t
                again[j], nearest = (
                    total,
                    total if weights[s, 0, j] and total < nearest else nearest,
                )
            for j in range(columns):
                excess = again[j] - nearest if weights[s, 0, j] else 0.0
                squared[block, j, i % lanes] = excess * mantissa * mantissa
                field += weights[s, 0, j] * math.exp(-excess) if excess < 700 else 0.0
            fields[s, 0, 0, i], shifts[s, i] = field, -nearest


@jit_helper
def _measure(
    rows: Array, columns: Array, count: int, parts: Array, stretched: bool, cross: bool,
    squared: Array, at: int,
) -> None:  # fmt: skip
    """Fill one matrix, whose diagonal is infinitely far away. Times `rate_of`, it holds |t|²."""
    blocks, dimensions, lanes = rows.shape
    mirrors = not cross and dimensions >= _MIRROR_FROM
    for block in range(blocks):
        end = (block + 1) * lanes if mirrors and block < blocks - 1 else count
        for start in range(0, dimensions, COORDINATES_PER_SUM):
            stop = start + COORDINATES_PER_SUM
            for j in range(0, end, ROWS):
                total, other, lane = full_block(rows, 0), j // lanes, j % lanes
                for k in range(start, stop if stop < dimensions else dimensions):
                    own, theirs = (
                        load_row(rows, (block, k, 0)),
                        load_column(columns, (other, k, lane)),
                    )
                    if stretched:
                        total = add_squared_difference(total, theirs, own, parts[0, 1, k])
                    else:
                        total = add_squared_difference(total, theirs, own, 1.0)
                store(squared, (at + block, j, 0), load_block(squared, (at + block, j, 0)) + total)
        for other in range(block if mirrors else 0):
            _add_transposed(squared, at + block, other, squared, at + other, block)
        for lane in range(0 if cross else lanes):
            squared[at + block, block * lanes + lane, lane] = np.inf


@jit_helper
def _add_transposed(
    source: Array, block: int, columns: int, target: Array, other: int, other_columns: int
) -> None:
    """From one block of rows and of columns to another."""
    lanes = lanes_of(source)
    step = SQUARE if lanes >= SQUARE else 1  # in 16-byte registers, a row has four float64 lanes
    for j in range(0, lanes, step):
        for lane in range(0, lanes, step):
            start, place = (
                (block, columns * lanes + j, lane),
                (other, other_columns * lanes + lane, j),
            )
            if step > 1:
                add_transposed_square(source, start, target, place)
            else:
                target[place] += source[start]


@jit_helper
def _exponentiate(
    squared: Array, at: int, blocks: int, columns: int, rates: tuple[float, float], kernels: Array
) -> None:
    """Fill one block of rows of each kernel. A second variable also brings their product."""
    for v in range(1 + (len(kernels) > 1)):
        for j in range(0, columns, ROWS):
            kernel = exp2(load_block(squared, (at + v * blocks, j, 0)) * (-rates[v] * LOG2_E))
            store(kernels, (v, j, 0), kernel)
            if v:
                store(kernels, (2, j, 0), kernel * load_block(kernels, (0, j, 0)))


@jit_helper
def _weigh(
    kernels: Array, shares: Array, by_rows: Array, block: int, columns: int, cross: bool
) -> None:
    """Multiply each kernel by the gradient by it. Within a set, a pair counts both ways."""
    i = block * lanes_of(kernels)
    for kind in range(len(kernels)):
        for j in range(0, columns, ROWS):
            total = full_block(kernels, 0)
            for channel in range(shares.shape[1]):
                of_rows = load_row(by_rows, (kind, channel, i))
                total = fma(load_column(shares, (0, channel, j)), of_rows, total)
                if not cross:
                    of_rows = load_row(shares, (0, channel, i))
                    total = fma(load_column(by_rows, (kind, channel, j)), of_rows, total)
            store(kernels, (kind, j, 0), total * load_block(kernels, (kind, j, 0)))


@jit_helper
def _pull(terms: Array, at: int, rows: Array, block: int, columns: Array, unpacked: Array) -> Array:
    """`Σ_j terms_ij (x_i - y_j)` for a block of rows, in four coordinates at a time."""
    dimensions, lanes = rows.shape[1], lanes_of(rows)
    pulls, last = aligned_zeros((1, dimensions, lanes), rows), dimensions - 1
    for a in range(0, dimensions, 4):
        b, c, d = _at_most(a + 1, last), _at_most(a + 2, last), _at_most(a + 3, last)
        x_a, x_b = load_row(rows, (block, a, 0)), load_row(rows, (block, b, 0))
        x_c, x_d = load_row(rows, (block, c, 0)), load_row(rows, (block, d, 0))
        of_a = of_b = of_c = of_d = full_row(rows, 0)
        for other in range(len(columns)):
            for lane in range(filled_lanes(unpacked.shape[1], other, lanes)):
                term = load_row(terms, (at, other * lanes + lane, 0))
                of_a = fma(term, x_a - columns[other, a, lane], of_a)
                of_b = fma(term, x_b - columns[other, b, lane], of_b)
                of_c = fma(term, x_c - columns[other, c, lane], of_c)
                of_d = fma(term, x_d - columns[other, d, lane], of_d)
        store(pulls, (0, a, 0), of_a)
        store(pulls, (0, b, 0), of_b)
        store(pulls, (0, c, 0), of_c)
        store(pulls, (0, d, 0), of_d)
    return pulls


@jit_helper
def _at_most(index: int, last: int) -> int:
    return index if index < last else last


@jit_helper
def _unpack(
    pulls: Array, parts: Array, sigma: Array, nan_or_zero: float, s: int, block: int, result: Array
) -> None:
    """From a block's pulls to its gradient."""
    dimensions, lanes = pulls.shape[1], lanes_of(pulls)
    factor, filled = 0.0, filled_lanes(result.shape[1], block, lanes)
    for k in range(dimensions):
        if k < sigma.shape[1]:
            factor = nan_or_zero - math.sqrt(parts[0, 1, k]) / sigma[s, k]
        store(pulls, (0, k, 0), load_row(pulls, (0, k, 0)) * factor)
    for first in range(0, filled, SQUARE):
        whole = dimensions // SQUARE * SQUARE if first + SQUARE <= filled else 0
        for k in range(0, whole, SQUARE):
            add_transposed_square(pulls, (0, k, first), result, (s, block * lanes + first, k))
        for lane in range(first, _at_most(first + SQUARE, filled)):
            for k in range(whole, dimensions):
                result[s, np.uint64(block * lanes + lane), np.uint64(k)] = pulls[
                    0, np.uint64(k), lane
                ]
