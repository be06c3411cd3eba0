"""The matrix units' path for many dimensions: `|t|² = |x|² + |y|² - 2xy` on standardised points.

A TF32 number holds 11 bits. Each factor is therefore split into a high and a low one, and three
products give nearly float32's accuracy. That is enough only near the centre, and where the first
moment is no small difference of large terms, so every row is checked afterwards.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels.triton.job import Job, Sums
from torchitl.kernels.triton.launch import LOG2_E, blocks, column_span, launch, own_rows
from torchitl.kernels.triton.standardised import (
    TILE_DEPTH,
    TILE_ROWS,
    Standardised,
    evens_first,
    pulls_to_moments,
    split_tf32,
)

_COLUMNS = 64
_REVIEW_ROWS = 32
_PROGRAMS = 256  # each fills a multiprocessor
_MAX_FLOAT32_SPAN = 2**16  # columns whose pull may be added up in float32

# An exponent is off by up to 5e-7 of the two squared norms, and a pull by as much of its size.
_MAX_NORM = tl.constexpr(8.0)
_MIN_SHARE = tl.constexpr(0.25)


def product_sums(job: Job, x: Standardised, y: Standardised, order: int) -> tuple[Sums, Tensor]:
    """Float64 sums up to order 1, without offsets, and marks on the rows that may be inexact."""
    assert x.halves is not None
    assert y.halves is not None
    sets, count, dimensions = job.x.shape
    partners = job.y.shape[1]
    row_programs = sets * blocks(count, TILE_ROWS)
    span = column_span(partners, row_programs, _PROGRAMS, TILE_ROWS)
    splits = blocks(partners, span)
    dtype = torch.float32 if splits > 1 and span <= _MAX_FLOAT32_SPAN else torch.float64
    parts = Sums.empty(job.x, order, dtype, splits)
    launch(
        _sum_products, (row_programs, splits),
        x.halves, x.levels, y.halves, y.transposed, y.levels, job.weights, *parts[:2],
        sets, count, partners, span, x.halves.shape[2], y.halves.shape[2],
        D=dimensions, DEPTH=x.halves.shape[3], SYMMETRIC=job.symmetric,
        ROWS=TILE_ROWS, COLUMNS=_COLUMNS, CHUNK=TILE_DEPTH, num_warps=8, num_stages=2,
    )  # fmt: skip
    sums, doubtful = parts.merged(torch.float64), torch.empty_like(x.norms, dtype=torch.int64)
    launch(
        _review, (sets * blocks(count, _REVIEW_ROWS),),
        x.points, x.norms, job.weights, *sums[:2], doubtful, count,
        D=dimensions, DIAGONAL=job.symmetric and not job.leave_one_out,
        ROWS=_REVIEW_ROWS, CHUNK=TILE_DEPTH,
    )  # fmt: skip
    return sums, doubtful


@triton.jit
def _split_dot(high: tl.tensor, low: tl.tensor, factor: tl.tensor, plane: tl.tensor) -> tl.tensor:
    """The product with a split factor in memory. Matrix units truncate as they add, so the small
    parts go first, and the caller adds up the results with ordinary rounding."""
    product = tl.dot(high, tl.load(factor + plane), input_precision="tf32")
    other_high = tl.load(factor)
    product = tl.dot(low, other_high, product, input_precision="tf32")
    return tl.dot(high, other_high, product, input_precision="tf32")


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
    if tl.max(levels) < -LOG2_E * (_MAX_NORM + 1):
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
        terms = tl.exp2(products * (2 * LOG2_E) + both)
        if SYMMETRIC:
            terms = tl.where(rows[:, None] == columns[None, :], 0.0, terms)
        if weights is not None:
            terms *= tl.load(weights + which * partners + columns, columns < partners, 0.0)[None, :]
        mass += tl.sum(terms, 1)

        if pulls is not None:
            # The moments of many dimensions fit no registers, so they are added up in memory.
            high, low = split_tf32(evens_first(terms))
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
        settled &= pulls_to_moments(
            points, first, None, row_at, inside, mass, squared, _MIN_SHARE, D, CHUNK
        )
    if DIAGONAL:
        mass += 1.0 if weights is None else tl.load(weights + row_at, inside, 0.0)
    tl.debug_barrier()
    tl.store(zeroth + row_at, tl.where(settled, mass, 0.0), inside)
    tl.store(doubtful + row_at, ~settled, inside)
