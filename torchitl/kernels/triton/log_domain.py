"""Float64 differences in the log domain, for the few rows or columns that would underflow.

Only the card knows how many those are. So a set gets a fixed number of programs, which work out
among themselves how many of them share the columns of a block of rows.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels.pairs import MAX_EXPONENT
from torchitl.kernels.triton.job import Job, Sums, load_sigma
from torchitl.kernels.triton.launch import blocks, launch, power_of_two_from

_MAX_EXPONENT = tl.constexpr(MAX_EXPONENT)
_PROGRAMS = 512  # over all sets, unless their rows need more


class Tile(NamedTuple):
    rows: int
    columns: int
    chunk: int  # of coordinates


def _tile(dimensions: int) -> Tile:
    chunk = min(16, power_of_two_from(dimensions))
    return Tile(8, min(128, 256 // chunk), chunk)


def redo_rows(job: Job, sums: Sums, shift: Tensor, marked: Tensor) -> None:
    """Overwrite the sums and shifts of the marked rows."""
    _sum_listed(job, sums, shift, *_listed(marked))


def add_columns(job: Job, sums: Sums, marked: Tensor) -> None:
    """Add the terms of the marked columns, with their offsets."""
    _sum_listed(job, sums, None, *_listed(marked))


def _listed(marked: Tensor) -> tuple[Tensor, Tensor]:
    """Indices of which the marked come first, and how many those are."""
    indices = marked.contiguous().view(torch.uint8).argsort(stable=True, descending=True)
    return indices, marked.sum(-1, dtype=torch.int32)


def _sum_listed(
    job: Job, sums: Sums, shift: Tensor | None, listed: Tensor, lengths: Tensor
) -> None:
    """With a `shift` the list is one of rows, and without, of columns."""
    (sets, count, dimensions), partners = job.x.shape, job.y.shape[1]
    tile = _tile(dimensions)
    row_blocks = blocks(count, tile.rows)
    programs = max(row_blocks, min(_PROGRAMS // sets, row_blocks * blocks(partners, tile.columns)))
    parts = [
        None
        if each is None
        else each.new_empty((sets * programs * tile.rows, *each.shape[2:]), dtype=torch.float64)
        for each in (*sums, shift)
    ]
    sizes = {"D": dimensions, "WIDTHS": job.widths, "ROWS": tile.rows, "CHUNK": tile.chunk}
    launch(
        _sum_in_float64, (sets * programs,),
        job.x, job.y, *job.sigma_arguments, job.weights, job.offsets, listed, lengths, *parts,
        count, partners, programs,
        LEAVE_ONE_OUT=job.leave_one_out, COLUMNS=tile.columns, **sizes, num_warps=8, num_stages=2,
        enable_fp_fusion=False,  # the transposed pairs must round their exponents alike
    )  # fmt: skip
    launch(
        _merge_parts, (sets * row_blocks,), listed, lengths, *parts, *sums, shift, count, programs,
        **sizes,
    )  # fmt: skip


@triton.jit
def _rows_of_block(
    listed: tl.tensor,
    which: tl.tensor,
    block: tl.tensor,
    length: tl.tensor,
    count: tl.tensor,
    LISTS_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    rows = block * ROWS + tl.arange(0, ROWS)
    active = rows < length
    if LISTS_ROWS:
        rows = tl.load(listed + which * count + rows, active, 0).to(tl.int32)
    return rows, active


@triton.jit(do_not_specialize=["count", "partners", "programs"])
def _sum_in_float64(
    x: tl.tensor,
    y: tl.tensor,
    sigma: tl.tensor,
    fixed_sigma: tl.float64,
    weights: tl.tensor,
    offsets: tl.tensor,
    listed: tl.tensor,
    lengths: tl.tensor,
    zeroth: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    nearest_of_part: tl.tensor,
    count: tl.tensor,
    partners: tl.tensor,
    programs: tl.tensor,
    D: tl.constexpr,
    WIDTHS: tl.constexpr,
    LEAVE_ONE_OUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One part of the sums of a block of rows, relative to the nearest column of that part."""
    LISTS_ROWS: tl.constexpr = nearest_of_part is not None
    which, program = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
    length = tl.load(lengths + which)
    if length == 0:
        return
    row_count = length if LISTS_ROWS else count
    column_count = partners if LISTS_ROWS else length
    shares = programs // tl.cdiv(row_count, ROWS)
    if program // shares * ROWS >= row_count:
        return
    rows, active = _rows_of_block(
        listed, which, program // shares, row_count, count, LISTS_ROWS, ROWS
    )
    own = x + (which * count + rows) * D
    results = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    if sigma is not None:
        sigma += which * WIDTHS

    total, radial = tl.full((ROWS,), 0, tl.float64), tl.full((ROWS,), 0, tl.float64)
    nearest = tl.full((ROWS,), math.inf, tl.float64)
    begin = program % shares * COLUMNS
    # A part without columns still takes one step, which writes its zeros.
    for start in range(begin, tl.maximum(column_count, begin + 1), shares * COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        present = columns < column_count
        if not LISTS_ROWS:
            columns = tl.load(listed + which * partners + columns, present, 0).to(tl.int32)
        column_at = which * partners + columns
        theirs = y + column_at * D
        squared = _squared_gaps(own, theirs, sigma, fixed_sigma, active, present, D, WIDTHS, CHUNK)
        paired = present[None, :]
        if LEAVE_ONE_OUT:
            paired &= rows[:, None] != columns[None, :]
        if weights is not None:
            factors = tl.load(weights + column_at, present, 0.0).to(tl.float64)[None, :]
            paired &= factors != 0

        rescale = tl.full((ROWS,), 1, tl.float64)
        if LISTS_ROWS:
            closer = tl.minimum(nearest, tl.min(tl.where(paired, squared, math.inf), 1))
            rescale, nearest = tl.where(closer < nearest, tl.exp(closer - nearest), 1.0), closer
            exponents = nearest[:, None] - squared
        else:
            exponents = tl.load(offsets + column_at, present, 0.0)[None, :] - squared
        terms = tl.exp(tl.where(exponents > _MAX_EXPONENT, _MAX_EXPONENT, exponents))  # keeps NaN
        if weights is not None:
            terms *= factors
        terms = tl.where(paired, terms, 0.0)
        total = total * rescale + tl.sum(terms, 1)
        if second is not None and WIDTHS == 1:
            radial = radial * rescale + tl.sum(tl.where(terms != 0, terms * squared, 0.0), 1)

        if first is not None:
            # The moments of many dimensions fit no registers, so they are added up in memory.
            begun = tl.where(start > begin, active, False)
            for base in range(0, D, CHUNK):
                k = base + tl.arange(0, CHUNK)
                gaps = _gaps(own, theirs, sigma, fixed_sigma, active, present, k, D, WIDTHS)
                pulls = terms[:, :, None] * gaps
                _update(first + results * D, rescale, tl.sum(pulls, 1), active, begun, k, D)
                if second is not None and WIDTHS > 1:
                    moment = tl.sum(pulls * gaps, 1)
                    _update(second + results * D, rescale, moment, active, begun, k, D)
            tl.debug_barrier()

    tl.store(zeroth + results, total, active)
    if second is not None and WIDTHS == 1:
        tl.store(second + results, radial, active)
    if LISTS_ROWS:
        tl.store(nearest_of_part + results, nearest, active)


@triton.jit(do_not_specialize=["count", "programs"])
def _merge_parts(
    listed: tl.tensor,
    lengths: tl.tensor,
    zeroth_parts: tl.tensor,
    first_parts: tl.tensor,
    second_parts: tl.tensor,
    nearest_of_part: tl.tensor,
    zeroth: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    shift: tl.tensor,
    count: tl.tensor,
    programs: tl.tensor,
    D: tl.constexpr,
    WIDTHS: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    LISTS_ROWS: tl.constexpr = shift is not None
    row_blocks = tl.cdiv(count, ROWS)
    which, block = (tl.program_id(0) // row_blocks).to(tl.int64), tl.program_id(0) % row_blocks
    length = tl.load(lengths + which)
    row_count = length if LISTS_ROWS else count
    if (length == 0) | (block * ROWS >= row_count):
        return
    shares = programs // tl.cdiv(row_count, ROWS)
    rows, active = _rows_of_block(listed, which, block, row_count, count, LISTS_ROWS, ROWS)
    rows = which * count + rows
    parts = (which * programs + block * shares) * ROWS + tl.arange(0, ROWS)

    nearest = tl.full((ROWS,), math.inf, tl.float64)
    if LISTS_ROWS:
        for share in range(shares):
            own = tl.load(nearest_of_part + parts + share * ROWS, active, math.inf)
            nearest = tl.minimum(nearest, own)
        nearest = tl.where(nearest < math.inf, nearest, 0.0)
        tl.store(shift + rows, -nearest, active)
    _merge(zeroth_parts, nearest_of_part, zeroth, parts, shares, rows, active, nearest, 1, 1)
    if first is not None:
        _merge(first_parts, nearest_of_part, first, parts, shares, rows, active, nearest, D, CHUNK)
    if second is not None:
        _merge(
            second_parts, nearest_of_part, second, parts, shares, rows, active, nearest,
            WIDTHS, CHUNK,
        )  # fmt: skip


@triton.jit
def _merge(
    moment_parts: tl.tensor,
    nearest_of_part: tl.tensor,
    moment: tl.tensor,
    parts: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    active: tl.tensor,
    nearest: tl.tensor,
    D: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Shifted parts replace the moment, and others add to it."""
    for base in range(0, D, CHUNK):
        k = base + tl.arange(0, CHUNK)
        total = tl.full((rows.shape[0], CHUNK), 0, tl.float64)
        if nearest_of_part is None:
            total += _chunk(moment + rows * D, active, k, D)
        for share in range(shares):
            at = parts + share * rows.shape[0]
            part = _chunk(moment_parts + at * D, active, k, D)
            if nearest_of_part is not None:
                part *= tl.exp(nearest - tl.load(nearest_of_part + at, active, math.inf))[:, None]
            total += part
        tl.debug_barrier()  # several warps may have read the same entry
        tl.store(moment + rows[:, None] * D + k[None, :], total, active[:, None] & (k < D)[None, :])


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
    tl.debug_barrier()  # several warps may have read the same entry
    tl.store(moments[:, None] + k[None, :], updated, active[:, None] & (k < D)[None, :])


@triton.jit
def _gaps(
    own: tl.tensor,
    theirs: tl.tensor,
    sigma: tl.tensor,
    fixed_sigma: tl.tensor,
    active: tl.tensor,
    present: tl.tensor,
    k: tl.tensor,
    D: tl.constexpr,
    WIDTHS: tl.constexpr,
) -> tl.tensor:
    """t, as (row, column, coordinate)."""
    points = _chunk(own, active, k, D).to(tl.float64)
    partner = _chunk(theirs, present, k, D).to(tl.float64)
    widths = load_sigma(sigma, fixed_sigma, 0 if WIDTHS == 1 else (k % D)[None, None, :])
    return (points[:, None, :] - partner[None, :, :]) * (0.5 / widths)


@triton.jit
def _squared_gaps(
    own: tl.tensor,
    theirs: tl.tensor,
    sigma: tl.tensor,
    fixed_sigma: tl.tensor,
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
        k = base + tl.arange(0, CHUNK)
        gaps = _gaps(own, theirs, sigma, fixed_sigma, active, present, k, D, WIDTHS)
        squares = tl.fma(gaps, gaps, squares)
    for level in tl.static_range(1, CHUNK):
        if CHUNK >> level > 0:
            halves = tl.reshape(squares, (own.shape[0], theirs.shape[0], CHUNK >> level, 2))
            squares = tl.sum(halves, 3)
    return tl.reshape(squares, (own.shape[0], theirs.shape[0]))
