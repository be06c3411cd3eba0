"""The matrix units' path for many dimensions: `|t|² = |x|² + |y|² - 2xy` on standardised points.

A TF32 number holds 11 bits. Each factor is therefore split into a high and a low one, and three
products give nearly float32's accuracy. That is enough only near the centre, and where the first
moment is no small difference of large terms, so every row is checked afterwards.
"""

import math
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels.gpu.job import Job, Sums
from torchitl.kernels.gpu.launch import blocks, column_span, launch, own_rows
from torchitl.kernels.order import robust_centre

_ROWS = 128
_COLUMNS = 64
_CHUNK = 16  # coordinates; 32 spill on sm_80
_REVIEW_ROWS = 32
_PROGRAMS = 256  # each fills a multiprocessor
_MAX_FLOAT32_SPAN = 2**16  # columns whose pull may be added up in float32

# An exponent is off by up to 5e-7 of the two squared norms, and a pull by as much of its size.
_MAX_NORM = tl.constexpr(8.0)
_MIN_SHARE = tl.constexpr(0.25)
_LOG2_E = tl.constexpr(math.log2(math.e))
_TF32_BITS = tl.constexpr(-1 << 13)  # of a float32
_HALF_STEP = tl.constexpr(1 << 12)


class Standardised(NamedTuple):
    """Points z = (x - centre) / 2σ. The float32 forms are padded to whole tiles and chunks."""

    points: Tensor  # (B, N, d) in float64
    norms: Tensor  # (B, N) in float64: |z|²
    halves: Tensor | None  # (B, 2, N, d): the high and the low TF32 part
    transposed: Tensor | None  # (B, 2, d, N), in the order in which matrix units sum
    levels: Tensor | None  # (B, N): log2 exp(-|z|²), and -inf in the padding

    @classmethod
    def of(cls, x: Tensor, centre: Tensor, sigma: Tensor, split: bool) -> Self:
        sets, count, dimensions = x.shape
        padded, depth = _ROWS * blocks(count, _ROWS), _CHUNK * blocks(dimensions, _CHUNK)
        found = cls(
            torch.empty_like(x, dtype=torch.float64),
            x.new_empty((sets, count), dtype=torch.float64),
            x.new_empty((sets, 2, padded, depth)) if split else None,
            x.new_empty((sets, 2, depth, padded)) if split else None,
            x.new_empty((sets, padded)) if split else None,
        )
        launch(
            _standardise, (sets * padded // _REVIEW_ROWS,), x, centre, sigma, *found, count, padded,
            D=dimensions, DEPTH=depth, WIDTHS=sigma.shape[2], ROWS=_REVIEW_ROWS, CHUNK=_CHUNK,
        )  # fmt: skip
        return found


def standardise(job: Job, split: bool) -> tuple[Standardised, Standardised]:
    """The rows and the columns, about one centre."""
    centre = robust_centre(job.y).contiguous()
    x = Standardised.of(job.x, centre, job.sigma, split)
    return x, x if job.symmetric else Standardised.of(job.y, centre, job.sigma, split)


def product_sums(job: Job, x: Standardised, y: Standardised, order: int) -> tuple[Sums, Tensor]:
    """Float64 sums up to order 1, without offsets, and marks on the rows that may be inexact."""
    assert x.halves is not None
    assert y.halves is not None
    sets, count, dimensions = job.x.shape
    partners = job.y.shape[1]
    row_programs = sets * blocks(count, _ROWS)
    span = column_span(partners, row_programs, _PROGRAMS, _ROWS)
    splits = blocks(partners, span)
    dtype = torch.float32 if splits > 1 and span <= _MAX_FLOAT32_SPAN else torch.float64
    parts = Sums.empty(job.x, order, dtype, splits)
    launch(
        _sum_products, (row_programs, splits),
        x.halves, x.levels, y.halves, y.transposed, y.levels, job.weights, *parts[:2],
        sets, count, partners, span, x.halves.shape[2], y.halves.shape[2],
        D=dimensions, DEPTH=x.halves.shape[3], SYMMETRIC=job.symmetric,
        ROWS=_ROWS, COLUMNS=_COLUMNS, CHUNK=_CHUNK, num_warps=8, num_stages=2,
    )  # fmt: skip
    sums, doubtful = parts.merged(torch.float64), torch.empty_like(x.norms, dtype=torch.int64)
    launch(
        _review, (sets * blocks(count, _REVIEW_ROWS),),
        x.points, x.norms, job.weights, *sums[:2], doubtful, count,
        D=dimensions, DIAGONAL=job.symmetric and not job.leave_one_out,
        ROWS=_REVIEW_ROWS, CHUNK=_CHUNK,
    )  # fmt: skip
    return sums, doubtful


@triton.jit
def _split(values: tl.tensor) -> tl.tuple:
    """The nearest TF32 number, and as much of the remainder as a second one holds."""
    bits = values.to(tl.int32, bitcast=True) + _HALF_STEP
    high = (bits & _TF32_BITS).to(tl.float32, bitcast=True)
    bits = (values - high).to(tl.int32, bitcast=True)
    return high, (bits & _TF32_BITS).to(tl.float32, bitcast=True)


@triton.jit
def _evens_first(tile: tl.tensor) -> tl.tensor:
    """Order each eight columns as 0 2 4 6 1 3 5 7. A thread holds columns 2i and 2i + 1 of a
    product, but i and i + 4 of a TF32 factor, so the one becomes the other with no shuffle."""
    pairs = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 8, 4, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2)), tile.shape)


@triton.jit
def _split_dot(high: tl.tensor, low: tl.tensor, factor: tl.tensor, plane: tl.tensor) -> tl.tensor:
    """The product with a split factor in memory. Matrix units truncate as they add, so the small
    parts go first, and the caller adds up the results with ordinary rounding."""
    product = tl.dot(high, tl.load(factor + plane), input_precision="tf32")
    other_high = tl.load(factor)
    product = tl.dot(low, other_high, product, input_precision="tf32")
    return tl.dot(high, other_high, product, input_precision="tf32")


@triton.jit(do_not_specialize=["count"])
def _standardise(
    x: tl.tensor,
    centre: tl.tensor,
    sigma: tl.tensor,
    points: tl.tensor,
    norms: tl.tensor,
    halves: tl.tensor,
    transposed: tl.tensor,
    levels: tl.tensor,
    count: tl.tensor,
    padded: tl.tensor,
    D: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTHS: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    which, rows = own_rows(padded, ROWS)
    inside, plane = rows < count, padded.to(tl.int64) * DEPTH
    squares = tl.full((ROWS, CHUNK), 0, tl.float64)
    for base in range(0, DEPTH, CHUNK):
        k = base + tl.arange(0, CHUNK)[None, :]
        at, valid = (which * count + rows[:, None]) * D + k, inside[:, None] & (k < D)
        z = tl.load(x + at, valid).to(tl.float64) - tl.load(centre + which * D + k, k < D)
        scales = 0.5 / tl.load(sigma + which * WIDTHS + k % WIDTHS).to(tl.float64)
        z = tl.where(valid, z * scales, 0.0)
        tl.store(points + at, z, valid)
        squares += z * z
        if halves is not None:
            parts = _split(z.to(tl.float32))
            for half in tl.static_range(2):
                corner = (2 * which + half) * plane
                tl.store(halves + corner + rows[:, None].to(tl.int64) * DEPTH + k, parts[half])
                across = _evens_first(tl.trans(parts[half]))
                at = corner + tl.trans(k).to(tl.int64) * padded + rows[None, :]
                tl.store(transposed + at, across)
    squared = tl.sum(squares, 1)
    tl.store(norms + which * count + rows, squared, inside)
    if levels is not None:
        tl.store(levels + which * padded + rows, tl.where(inside, squared * -_LOG2_E, -math.inf))


@triton.jit(do_not_specialize=["sets", "count", "partners"])
def _sum_products(
    x_halves: tl.tensor,
    x_levels: tl.tensor,
    y_halves: tl.tensor,
    y_transposed: tl.tensor,
    y_levels: tl.tensor,
    weights: tl.tensor,
    masses: tl.tensor,
    pulls: tl.tensor,
    sets: tl.tensor,
    count: tl.tensor,
    partners: tl.tensor,
    span: tl.tensor,
    x_padded: tl.tensor,
    y_padded: tl.tensor,
    D: tl.constexpr,
    DEPTH: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Write Σ c_ij and Σ c_ij z_j, both without the diagonal."""
    which, rows = own_rows(count, ROWS)
    levels = tl.load(x_levels + which * x_padded + rows)
    if tl.max(levels) < -_LOG2_E * (_MAX_NORM + 1):
        return  # the review would reject every row
    x_plane, y_plane = x_padded.to(tl.int64) * DEPTH, y_padded.to(tl.int64) * DEPTH
    steps, k = tl.arange(0, COLUMNS), tl.arange(0, CHUNK)
    # Addresses are a 64-bit corner plus 32-bit steps, which saves registers.
    top, local = tl.min(rows), tl.arange(0, ROWS)
    own = x_halves + (2 * which * x_padded + top) * DEPTH
    corner = (tl.program_id(1).to(tl.int64) * sets + which) * count + top
    inside = rows < count

    mass = tl.full((ROWS,), 0, tl.float64)
    begin = tl.program_id(1) * span
    for start in range(begin, tl.minimum(begin + span, partners), COLUMNS):
        columns = start + steps
        theirs = y_halves + (2 * which * y_padded + start) * DEPTH
        products = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for base in range(0, DEPTH, CHUNK):
            factor = theirs + base + (steps[None, :] * DEPTH + k[:, None])
            points = own + base + (local[:, None] * DEPTH + k[None, :])
            products += _split_dot(tl.load(points), tl.load(points + x_plane), factor, y_plane)
        both = levels[:, None] + tl.load(y_levels + which * y_padded + columns)[None, :]
        terms = tl.exp2(products * (2 * _LOG2_E) + both)
        if SYMMETRIC:
            terms = tl.where(rows[:, None] == columns[None, :], 0.0, terms)
        if weights is not None:
            terms *= tl.load(weights + which * partners + columns, columns < partners, 0.0)[None, :]
        mass += tl.sum(terms, 1)

        if pulls is not None:
            # The moments of many dimensions fit no registers, so they are added up in memory.
            high, low = _split(_evens_first(terms))
            for base in range(0, DEPTH, CHUNK):
                factor = y_transposed + ((2 * which * DEPTH + base) * y_padded + start)
                pull = _split_dot(
                    high, low, factor + (k[None, :] * y_padded + steps[:, None]), y_plane
                )
                at = pulls + (corner * D + base) + (local[:, None] * D + k[None, :])
                valid = inside[:, None] & (base + k < D)[None, :]
                tl.store(at, tl.where(start > begin, tl.load(at, valid), 0.0) + pull, valid)
            tl.debug_barrier()
    tl.store(masses + corner + local, mass, inside)


@triton.jit(do_not_specialize=["count"])
def _review(
    points: tl.tensor,
    norms: tl.tensor,
    weights: tl.tensor,
    zeroth: tl.tensor,
    first: tl.tensor,
    doubtful: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    DIAGONAL: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Turn masses and pulls into moments, in place. A rejected row gets a zeroth moment of 0."""
    which, rows = own_rows(count, ROWS)
    row_at, inside = which * count + rows, rows < count
    mass, squared = tl.load(zeroth + row_at, inside, 0.0), tl.load(norms + row_at, inside, 0.0)
    settled = (squared <= _MAX_NORM) & (tl.abs(mass) < math.inf)
    if first is not None:
        settled &= settle(points, first, None, row_at, inside, mass, squared, _MIN_SHARE, D, CHUNK)
    if DIAGONAL:
        mass += 1.0 if weights is None else tl.load(weights + row_at, inside, 0.0)
    tl.debug_barrier()
    tl.store(zeroth + row_at, tl.where(settled, mass, 0.0), inside)
    tl.store(doubtful + row_at, ~settled, inside)


@triton.jit
def settle(
    points: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    row_at: tl.tensor,
    active: tl.tensor,
    mass: tl.tensor,
    norms: tl.tensor,
    MIN_SHARE: tl.constexpr,
    D: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Turn Σ c_ij z_j and Σ c_ij z_j² into moments, in place, and say which rows keep a share of
    the terms that cancel. Ties and near ties fail here: they add to the terms, and pull nothing."""
    once_squared = tl.full((row_at.shape[0], CHUNK), 0, tl.float64)
    twice_squared = once_squared
    for base in range(0, D, CHUNK):
        k = base + tl.arange(0, CHUNK)[None, :]
        at, valid = row_at[:, None] * D + k, active[:, None] & (k < D)
        z, pull = tl.load(points + at, valid, 0.0), tl.load(first + at, valid, 0.0)
        once = mass[:, None] * z - pull
        tl.store(first + at, once, valid)
        once_squared += once * once
        if second is not None:
            twice = (once - pull) * z + tl.load(second + at, valid, 0.0)
            tl.store(second + at, twice, valid)
            twice_squared += twice * twice
    least = tl.abs(mass) * MIN_SHARE
    clear = tl.sqrt(tl.sum(once_squared, 1)) >= least * tl.sqrt(norms)
    if second is not None:
        clear &= tl.sqrt(tl.sum(twice_squared, 1)) >= least * norms
    return clear
