"""The path for few dimensions: differences, terms and moments never leave the registers.

A program is one warp. Each thread owns a few rows and meets every column, so the inner loop has
no shuffle, no shared memory and no barrier. A pair costs 3d + 3 instructions, one an exponential.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels.triton.job import Job, Sums, load_sigma, split_scale
from torchitl.kernels.triton.launch import (
    LEAST_EXPONENT,
    LOG2_E,
    blocks,
    column_span,
    launch,
    own_rows,
    power_of_two_from,
)

_WARP = 32
_PROGRAMS = 2**14  # several waves on the largest cards
_MIN_SPAN = 512  # columns; a set up to this size takes a single launch
# Columns whose terms are added up in float32 before they join a float64 total. Equal terms all
# round the same way, so a longer run would show.
_RUN = tl.constexpr(128)


class Tile(NamedTuple):
    rows: int
    columns: int  # 1 on a card. The interpreter pays per operation, so tests give it more
    unroll: int


def _tile(job: Job, order: int) -> Tile:
    """As many rows as the registers hold, since a thread's rows share each load of a column."""
    _, count, dimensions = job.x.shape
    words = job.x.element_size() // 4
    numbers = dimensions + 1 + (order > 0) * dimensions + (order > 1) * job.widths
    size = numbers * words  # of a row's coordinates and sums
    per_thread = 4 if size * words <= 10 else 2 if size <= 33 else 1
    unroll = 8 if dimensions <= 4 else 4 if dimensions <= 8 else 2
    return Tile(
        min(per_thread, power_of_two_from(blocks(count, _WARP))) * _WARP, 1, unroll // words
    )


def register_sums(job: Job, order: int, only: Tensor | None = None) -> Sums:
    """The unmerged sums without offsets, of all sets or of the `only` ones that are marked."""
    sets, count, dimensions = job.x.shape
    partners = job.y.shape[1]
    tile = _tile(job, order)
    row_programs = sets * blocks(count, tile.rows)
    span = column_span(partners, row_programs, _PROGRAMS, _MIN_SPAN)
    splits = blocks(partners, span)
    sums = Sums.empty(job, order, splits)
    launch(
        _sum_in_registers, (row_programs, splits),
        job.x, job.y, *job.sigma_arguments, job.weights, only, *sums, sets, count, partners, span,
        D=dimensions, WIDTHS=job.widths, ORDER=order, LEAVE_ONE_OUT=job.leave_one_out,
        ROWS=tile.rows, COLUMNS=tile.columns, UNROLL=tile.unroll, num_warps=1, num_stages=1,
    )  # fmt: skip
    return sums


@triton.jit(do_not_specialize=["sets", "count", "partners", "span"])
def _sum_in_registers(
    x: tl.tensor,
    y: tl.tensor,
    sigma: tl.tensor,
    fixed_sigma: tl.float64,
    weights: tl.tensor,
    only: tl.tensor,
    zeroth: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    sets: tl.tensor,
    count: tl.tensor,
    partners: tl.tensor,
    span: tl.tensor,
    D: tl.constexpr,
    WIDTHS: tl.constexpr,
    ORDER: tl.constexpr,
    LEAVE_ONE_OUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    # Tiles are (column, row), as Triton lays threads along the last axis. Coordinates are tuples.
    which, rows = own_rows(count, ROWS)
    rows = rows[None, :]
    if only is not None:  # noqa: SIM102 (this test is made when compiling, the next when running)
        if tl.load(only + which) == 0:
            return
    dtype: tl.constexpr = x.dtype.element_ty
    inside = rows < count

    # 1/2σ = scale · rest. With a single width, the rest is applied once per pair.
    rest = tl.full((), 1, tl.float64)
    scales: tl.tuple = ()
    for k in tl.static_range(WIDTHS):
        width = load_sigma(sigma, fixed_sigma, which * WIDTHS + k)
        if WIDTHS == 1:
            scale, rest = split_scale(width)
        else:
            scale = 0.5 / width
        scales += (scale.to(dtype),)
    rate = (rest * rest * -LOG2_E).to(dtype)
    points: tl.tuple = ()
    for k in tl.static_range(D):
        point = tl.load(x + (which * count + rows) * D + k, inside, 0.0)
        points += (point * scales[0] if WIDTHS == 1 else point,)

    SLOTS: tl.constexpr = 1 + (ORDER > 0) * D + (ORDER > 1) * WIDTHS
    totals = _zeros(SLOTS, COLUMNS, ROWS, tl.float64)
    begin = tl.program_id(1) * span
    end = tl.minimum(begin + span, partners)
    steps = tl.arange(0, COLUMNS)[:, None]
    for run in range(begin, end, _RUN):
        columns, length = which * partners + run, tl.minimum(end - run, _RUN)
        sums = totals if dtype == tl.float64 else _zeros(SLOTS, COLUMNS, ROWS, dtype)
        for start in tl.range(0, length, COLUMNS, loop_unroll_factor=UNROLL):
            at = columns + start + steps
            present = (start + steps < length) | (COLUMNS == 1)
            gaps: tl.tuple = ()
            for k in tl.static_range(D):
                other = tl.load(y + at * D + k, present, 0.0)
                if WIDTHS == 1:
                    gaps += (tl.fma(other, -scales[0], points[k]),)
                else:
                    gaps += ((points[k] - other) * scales[k],)
            squared = gaps[0] * gaps[0]
            for k in tl.static_range(1, D):
                squared = tl.fma(gaps[k], gaps[k], squared)
            terms = tl.where(present, tl.exp2(squared * rate), 0.0)
            if LEAVE_ONE_OUT:
                terms = tl.where(rows - run == start + steps, 0.0, terms)
            if weights is not None:
                terms *= tl.load(weights + at, present, 0.0)
            sums = _add_terms(sums, terms, gaps, squared, D, WIDTHS, SLOTS)
        totals = sums if dtype == tl.float64 else _add_run(totals, sums, SLOTS)

    results = (tl.program_id(1).to(tl.int64) * sets + which) * count + rows
    tl.store(zeroth + results, tl.sum(totals[0], 0)[None, :], inside)
    for k in tl.static_range((ORDER > 0) * D):
        tl.store(first + results * D + k, tl.sum(totals[1 + k], 0)[None, :] * rest, inside)
    for k in tl.static_range((ORDER > 1) * WIDTHS):
        moment = tl.sum(totals[1 + D + k], 0)[None, :]
        tl.store(second + results * WIDTHS + k, moment * rest * rest, inside)


@triton.jit
def _add_terms(
    sums: tl.tuple,
    terms: tl.tensor,
    gaps: tl.tuple,
    squared: tl.tensor,
    D: tl.constexpr,
    WIDTHS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tl.tuple:
    updated: tl.tuple = (sums[0] + terms,)
    for slot in tl.static_range(SLOTS - 1):
        if slot < D:
            total = tl.fma(terms, gaps[slot], sums[1 + slot])
        elif WIDTHS == 1 and D > 1:
            total = tl.fma(terms, tl.minimum(squared, -LEAST_EXPONENT), sums[1 + slot])
        else:
            total = tl.fma(terms * gaps[slot - D], gaps[slot - D], sums[1 + slot])
        updated += (total,)
    return updated


@triton.jit
def _add_run(totals: tl.tuple, sums: tl.tuple, SLOTS: tl.constexpr) -> tl.tuple:
    updated: tl.tuple = ()
    for slot in tl.static_range(SLOTS):
        updated += (totals[slot] + sums[slot],)
    return updated


@triton.jit
def _zeros(
    SLOTS: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, dtype: tl.constexpr
) -> tl.tuple:
    zeros: tl.tuple = ()
    for _ in tl.static_range(SLOTS):
        zeros += (tl.full((COLUMNS, ROWS), 0, dtype),)
    return zeros
