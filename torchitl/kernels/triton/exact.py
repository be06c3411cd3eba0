"""The float64 path, in any dimension: it redoes the rows that a faster path leaves in doubt.

It alone works in the log domain, with a running shift per row or with offsets per column.
Distances come from matrix products of standardised points, or, last of all, from differences.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels.pairs import MAX_EXPONENT
from torchitl.kernels.torch.products import MAX_SQUARED_NORM
from torchitl.kernels.triton.job import Job, Sums
from torchitl.kernels.triton.launch import blocks, launch, own_rows, power_of_two_from
from torchitl.kernels.triton.standardised import Standardised, pulls_to_moments

_MAX_EXPONENT = tl.constexpr(MAX_EXPONENT)
# The rounding of a float64 product over the tolerance of the result, by the result's dtype.
_MIN_SHARE = {torch.float32: 1e-9, torch.float64: 1e-4}


class Tile(NamedTuple):
    rows: int
    columns: int
    chunk: int  # of coordinates


def _tile(dimensions: int, products: bool) -> Tile:
    if products:
        return Tile(32, 32, 16)
    chunk = min(16, power_of_two_from(dimensions))
    return Tile(8, min(128, 256 // chunk), chunk)


def redo_rows(
    job: Job,
    sums: Sums,
    shift: Tensor | None,
    doubtful: Tensor | None,
    standardised: tuple[Standardised, Standardised] | None = None,
) -> None:
    """Overwrite the float64 sums, and any `shift`, of the `doubtful` rows, or of all.

    Given standardised points it uses products, and clears the marks of the rows that they settle.
    The marks are then int64: Triton 3.6 cannot compile a float64 product that depends on a
    narrower load.
    """
    _launch(job, sums, shift, doubtful, standardised)


def add_columns(job: Job, sums: Sums, marked: Tensor) -> None:
    """Add the terms of the marked columns to the float64 sums."""
    listed = marked.view(torch.uint8).argsort(stable=True, descending=True)
    _launch(job, sums, listed=listed, lengths=marked.sum(-1, dtype=torch.int32))


def _launch(
    job: Job,
    sums: Sums,
    shift: Tensor | None = None,
    doubtful: Tensor | None = None,
    standardised: tuple[Standardised, Standardised] | None = None,
    listed: Tensor | None = None,  # (B, M): the columns to add come first
    lengths: Tensor | None = None,  # (B,): how many those are
) -> None:
    sets, count, dimensions = job.x.shape
    tile = _tile(dimensions, standardised is not None)
    geometry: tuple[Tensor | None, ...] = (job.x, job.y, job.sigma, None, None)
    if standardised is not None:
        x, y = standardised
        geometry = (x.points, y.points, None, x.norms, y.norms)
        job = job._replace(weights=None if job.weights is None else job.weights.double())
    launch(
        _sum_in_float64, (sets * blocks(count, tile.rows),),
        *geometry, job.weights, job.offsets, listed, lengths, doubtful, *sums, shift,
        count, job.y.shape[1],
        D=dimensions, WIDTHS=job.sigma.shape[2],
        SYMMETRIC=job.symmetric, LEAVE_ONE_OUT=job.leave_one_out,
        MAX_NORM=MAX_SQUARED_NORM[job.x.dtype], MIN_SHARE=_MIN_SHARE[job.x.dtype],
        ROWS=tile.rows, COLUMNS=tile.columns, CHUNK=tile.chunk, num_warps=8, num_stages=2,
        enable_fp_fusion=False,  # the transposed pairs must round their exponents alike
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "partners"])
def _sum_in_float64(
    x: tl.tensor,
    y: tl.tensor,
    sigma: tl.tensor,
    x_norms: tl.tensor,
    y_norms: tl.tensor,
    weights: tl.tensor,
    offsets: tl.tensor,
    listed: tl.tensor,
    lengths: tl.tensor,
    doubtful: tl.tensor,
    zeroth: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    shift: tl.tensor,
    count: tl.tensor,
    partners: tl.tensor,
    D: tl.constexpr,
    WIDTHS: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    LEAVE_ONE_OUT: tl.constexpr,
    MAX_NORM: tl.constexpr,
    MIN_SHARE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    PRODUCTS: tl.constexpr = x_norms is not None
    ADDING: tl.constexpr = listed is not None
    which, rows = own_rows(count, ROWS)
    row_at, active = which * count + rows, rows < count
    if doubtful is not None:
        active &= tl.load(doubtful + row_at, active, 0) != 0
    length = tl.load(lengths + which) if ADDING else partners
    if (length == 0) | (tl.max(active.to(tl.int32)) == 0):
        return

    total = tl.load(zeroth + row_at, active & ADDING, 0.0)
    nearest = tl.full((ROWS,), math.inf, tl.float64)
    reference = tl.full((ROWS,), 0, tl.float64)
    if PRODUCTS:
        norms = tl.load(x_norms + row_at, active, 0.0)
        others = tl.full((ROWS,), 0, tl.float64)  # the total without the diagonal
        largest_offsets = tl.full((COLUMNS,), 0, tl.float64)
    else:
        sigma += which * WIDTHS

    for start in range(0, length, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        present = columns < length
        if ADDING:
            columns = tl.load(listed + which * partners + columns, present, 0).to(tl.int32)
        column_at = which * partners + columns
        own, theirs = x + row_at * D, y + column_at * D
        diagonal = rows[:, None] == columns[None, :]
        if PRODUCTS:
            squared = norms[:, None] + tl.load(y_norms + column_at, present, 0.0)[None, :]
            squared -= 2 * _products(own, theirs, active, present, D, CHUNK)
            if SYMMETRIC:
                squared = tl.where(diagonal, 0.0, squared)
        else:
            squared = _squared_gaps(own, theirs, sigma, active, present, D, WIDTHS, CHUNK)
        squared = tl.where(present[None, :], squared, math.inf)
        if LEAVE_ONE_OUT:
            squared = tl.where(diagonal, math.inf, squared)

        exponents, rescale = -squared, tl.full((ROWS,), 1, tl.float64)
        if weights is not None:
            shares = tl.load(weights + column_at, present, 0.0).to(tl.float64)[None, :]
        if shift is not None:
            counted = squared if weights is None else tl.where(shares != 0, squared, math.inf)
            closer = tl.minimum(nearest, tl.min(counted, 1))
            reference = tl.where(closer < math.inf, closer, 0.0)
            rescale, nearest = tl.exp(reference - nearest), closer
            exponents += reference[:, None]
        if offsets is not None:
            column_offsets = tl.load(offsets + column_at, present, 0.0)
            exponents += column_offsets[None, :]
            if PRODUCTS:
                largest_offsets = tl.maximum(largest_offsets, column_offsets)
        terms = tl.exp(tl.where(exponents > _MAX_EXPONENT, _MAX_EXPONENT, exponents))  # keeps NaN
        if weights is not None:
            terms *= shares
        total = total * rescale + tl.sum(terms, 1)
        if PRODUCTS:
            if SYMMETRIC:
                terms = tl.where(diagonal, 0.0, terms)
            others = others * rescale + tl.sum(terms, 1)

        if first is not None:
            # The moments of many dimensions fit no registers, so they are added up in memory.
            begun = active & ((start > 0) | ADDING)
            for base in range(0, D, CHUNK):
                k = base + tl.arange(0, CHUNK)
                if PRODUCTS:
                    partner = _chunk(theirs, present, k, D)
                    once = tl.dot(terms, partner)
                    if second is not None:
                        twice = tl.dot(terms, partner * partner)
                else:
                    gaps = _gaps(own, theirs, sigma, active, present, k, D, WIDTHS)
                    once = tl.sum(terms[:, :, None] * gaps, 1)
                    if second is not None:
                        twice = tl.sum(terms[:, :, None] * gaps * gaps, 1)
                _update(first + row_at * D, rescale, once, active, begun, k, D)
                if second is not None:
                    _update(second + row_at * D, rescale, twice, active, begun, k, D)
            tl.debug_barrier()

    tl.store(zeroth + row_at, total, active)
    if shift is not None:
        tl.store(shift + row_at, -reference, active)
    if PRODUCTS:
        settled = norms + reference + tl.max(largest_offsets) <= MAX_NORM
        settled &= total == total  # not NaN
        if first is not None:
            settled &= pulls_to_moments(
                x, first, second, row_at, active, others, norms, MIN_SHARE, D, CHUNK
            )
        tl.debug_barrier()
        tl.store(doubtful + row_at, ~settled, active)


@triton.jit
def _chunk(points: tl.tensor, valid: tl.tensor, k: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return tl.load(points[:, None] + k[None, :], valid[:, None] & (k < D)[None, :], 0.0)


@triton.jit
def _update(
    moments: tl.tensor,
    rescale: tl.tensor,
    part: tl.tensor,
    active: tl.tensor,
    begun: tl.tensor,
    k: tl.tensor,
    D: tl.constexpr,
) -> None:
    updated = _chunk(moments, begun, k, D) * rescale[:, None] + part
    tl.store(moments[:, None] + k[None, :], updated, active[:, None] & (k < D)[None, :])


@triton.jit
def _products(
    own: tl.tensor,
    theirs: tl.tensor,
    active: tl.tensor,
    present: tl.tensor,
    D: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    products = tl.full((own.shape[0], theirs.shape[0]), 0, tl.float64)
    for base in range(0, D, CHUNK):
        k = base + tl.arange(0, CHUNK)
        points, partner = _chunk(own, active, k, D), _chunk(theirs, present, k, D)
        products = tl.dot(points, tl.trans(partner), products, out_dtype=tl.float64)
    return products


@triton.jit
def _gaps(
    own: tl.tensor,
    theirs: tl.tensor,
    sigma: tl.tensor,
    active: tl.tensor,
    present: tl.tensor,
    k: tl.tensor,
    D: tl.constexpr,
    WIDTHS: tl.constexpr,
) -> tl.tensor:
    """t, as (row, column, coordinate)."""
    points = _chunk(own, active, k, D).to(tl.float64)
    partner = _chunk(theirs, present, k, D).to(tl.float64)
    widths = tl.load(sigma) if WIDTHS == 1 else tl.load(sigma + k, k < D, 1.0)[None, None, :]
    return (points[:, None, :] - partner[None, :, :]) * (0.5 / widths.to(tl.float64))


@triton.jit
def _squared_gaps(
    own: tl.tensor,
    theirs: tl.tensor,
    sigma: tl.tensor,
    active: tl.tensor,
    present: tl.tensor,
    D: tl.constexpr,
    WIDTHS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """|t|², in an order of additions that no layout can change: a shift may be as large as 1e24,
    and must cancel in the transposed pairs to the last bit."""
    squares = tl.full((own.shape[0], theirs.shape[0], CHUNK), 0, tl.float64)
    for base in range(0, D, CHUNK):
        gaps = _gaps(own, theirs, sigma, active, present, base + tl.arange(0, CHUNK), D, WIDTHS)
        squares = tl.fma(gaps, gaps, squares)
    for level in tl.static_range(1, CHUNK):
        if CHUNK >> level > 0:
            halves = tl.reshape(squares, (own.shape[0], theirs.shape[0], CHUNK >> level, 2))
            squares = tl.sum(halves, 3)
    return tl.reshape(squares, (own.shape[0], theirs.shape[0]))
