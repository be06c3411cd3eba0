"""A panel's exponents and moments from explicit differences, which are exact wherever points lie.

Given `marks`, the kernels take only the squares of pairs that `products` has left to them.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels.triton.job import Job, load_sigma, split_scale
from torchitl.kernels.triton.launch import LOG2_E, blocks, launch, power_of_two_from

SQUARE = tl.constexpr(128)  # rows, and columns, that share a mark
# Beyond this, float32's rounding of an exponent would show in a term that is shifted to 1.
_MAX_FLOAT32_SQUARE = tl.constexpr(20.0)


class Tile(NamedTuple):
    rows: int
    columns: int
    chunk: int  # of coordinates
    warps: int


def _exponent_tile(dimensions: int) -> Tile:
    chunk = min(8, power_of_two_from(dimensions))
    return Tile(8, 32, chunk, 1)


def _moment_tile(dimensions: int) -> Tile:
    chunk = min(32, power_of_two_from(dimensions))
    return Tile(8, min(SQUARE.value, 256 // chunk), chunk, 4)


def fill_exponents(
    job: Job, top: int, panel: Tensor, marks: Tensor | None, exponentiate: bool
) -> None:
    """Write -|t|², or its exponential, for the rows from `top` on."""
    (sets, height, partners), (_, count, dimensions) = panel.shape, job.x.shape
    tile = _exponent_tile(dimensions)
    # Most programs then only find their square unmarked, so there should be few of them.
    reach = tile[:2] if marks is None else (max(tile.rows, 32), SQUARE.value)
    launch(
        _exponents_by_differences, (sets * blocks(height, reach[0]) * blocks(partners, reach[1]),),
        job.x, job.y, *job.sigma_arguments, marks, panel, top, height, count, partners, dimensions,
        PER_DIMENSION=job.widths > 1, EXPONENTIATE=exponentiate, DOWN=reach[0], ACROSS=reach[1],
        ROWS=tile.rows, COLUMNS=tile.columns, CHUNK=tile.chunk, num_warps=tile.warps, num_stages=1,
    )  # fmt: skip


def moment_programs(rows: int, dimensions: int) -> int:
    tile = _moment_tile(dimensions)
    return blocks(rows, tile.rows) * blocks(dimensions, tile.chunk)


def fill_moments(
    job: Job,
    top: int,
    left: int,
    terms: Tensor,
    marks: Tensor | None,
    span: int,
    first: Tensor,
    second: Tensor | None,
) -> None:
    """Write Σ c t and Σ c t² for each `span` of columns. Given marks, add to what is there."""
    (sets, height, breadth), (_, count, dimensions) = terms.shape, job.x.shape
    tile = _moment_tile(dimensions)
    launch(
        _moments_by_differences,
        (sets * moment_programs(height, dimensions), blocks(breadth, span)),
        job.x, job.y, *job.sigma_arguments, terms, marks, first, second,
        sets, top, left, height, breadth, count, job.y.shape[1], dimensions, span,
        PER_DIMENSION=job.widths > 1, TRANSPOSED=not terms.is_contiguous(),
        ROWS=tile.rows, COLUMNS=tile.columns, CHUNK=tile.chunk, num_warps=tile.warps, num_stages=1,
    )  # fmt: skip


@triton.jit
def place_in_grid(
    height: tl.tensor, breadth: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr
) -> tl.tuple:
    """This program's set, and the corner of its rectangle in a height x breadth grid per set."""
    down, across = tl.cdiv(height, DOWN), tl.cdiv(breadth, ACROSS)
    program = tl.program_id(0)
    which = (program // across // down).to(tl.int64)
    return which, program // across % down * DOWN, program % across * ACROSS


@triton.jit
def entry(
    which: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    breadth: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """The offset into a batch of matrices."""
    if TRANSPOSED:
        return (which * breadth + column) * height + row
    else:
        return (which * height + row) * breadth + column


@triton.jit
def mark_of(
    which: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    breadth: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """The offset of a pair's mark."""
    down, across = tl.cdiv(height, SQUARE), tl.cdiv(breadth, SQUARE)
    return entry(which, row // SQUARE, column // SQUARE, down, across, TRANSPOSED)


@triton.jit(
    do_not_specialize=["top", "height", "count", "partners", "dimensions"],
    do_not_specialize_on_alignment=["x", "y"],
)
def _exponents_by_differences(
    x: tl.tensor,
    y: tl.tensor,
    sigma: tl.tensor,
    fixed_sigma: tl.float64,
    marks: tl.tensor,
    panel: tl.tensor,
    top: tl.tensor,
    height: tl.tensor,
    count: tl.tensor,
    partners: tl.tensor,
    dimensions: tl.tensor,
    PER_DIMENSION: tl.constexpr,
    EXPONENTIATE: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    which, upper, left = place_in_grid(height, partners, DOWN, ACROSS)
    if marks is not None:  # noqa: SIM102 (this test is made when compiling, the next when running)
        if tl.load(marks + mark_of(which, upper, left, height, partners, False)) == 0:
            return
    dtype: tl.constexpr = x.dtype.element_ty
    if sigma is not None:
        sigma += which * (dimensions if PER_DIMENSION else 1)

    for step in range(DOWN // ROWS * (ACROSS // COLUMNS)):
        rows = upper + step // (ACROSS // COLUMNS) * ROWS + tl.arange(0, ROWS)
        columns = left + step % (ACROSS // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
        own = x + (which * count + top + tl.minimum(rows, height - 1)) * dimensions
        theirs = y + (which * partners + tl.minimum(columns, partners - 1)) * dimensions
        squared = _squared_gaps(
            own, theirs, sigma, fixed_sigma, dimensions, dtype, PER_DIMENSION, CHUNK
        ).to(panel.dtype.element_ty)
        if panel.dtype.element_ty != dtype:  # noqa: SIM102
            if tl.max(squared) > _MAX_FLOAT32_SQUARE:
                squared = _squared_gaps(
                    own, theirs, sigma, fixed_sigma, dimensions, tl.float64, PER_DIMENSION, CHUNK
                )
        tl.store(
            panel + entry(which, rows[:, None], columns[None, :], height, partners, False),
            tl.exp2(squared * -LOG2_E) if EXPONENTIATE else -squared,
            (rows < height)[:, None] & (columns < partners)[None, :],
        )


@triton.jit
def _squared_gaps(
    own: tl.tensor,
    theirs: tl.tensor,
    sigma: tl.tensor,
    fixed_sigma: tl.tensor,
    dimensions: tl.tensor,
    dtype: tl.constexpr,
    PER_DIMENSION: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """|t|². It is NaN for a point that is not finite, which would else be merely far away."""
    power, rest = split_scale(load_sigma(sigma, fixed_sigma, 0))
    squares = tl.full((own.shape[0], theirs.shape[0], CHUNK), 0, dtype)
    for base in range(0, dimensions, CHUNK):
        k = base + tl.arange(0, CHUNK)[None, None, :]
        points = tl.load(own[:, None, None] + k, k < dimensions, 0.0).to(dtype)
        partner = tl.load(theirs[None, :, None] + k, k < dimensions, 0.0).to(dtype)
        points, partner = tl.fma(points, points * 0, points), tl.fma(partner, partner * 0, partner)
        if PER_DIMENSION:
            scale = 0.5 / load_sigma(sigma, fixed_sigma, k % dimensions)
            gaps = (points - partner) * scale.to(dtype)
        else:
            gaps = tl.fma(partner, -power.to(dtype), points * power.to(dtype))
        squares = tl.fma(gaps, gaps, squares)
    return tl.sum(squares, 2) * (1.0 if PER_DIMENSION else (rest * rest).to(dtype))


@triton.jit(
    do_not_specialize=[
        "sets", "top", "left", "height", "breadth", "count", "partners", "dimensions", "span",
    ],
    do_not_specialize_on_alignment=["x", "y", "terms"],
)  # fmt: skip
def _moments_by_differences(
    x: tl.tensor,
    y: tl.tensor,
    sigma: tl.tensor,
    fixed_sigma: tl.float64,
    terms: tl.tensor,
    marks: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    sets: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    height: tl.tensor,
    breadth: tl.tensor,
    count: tl.tensor,
    partners: tl.tensor,
    dimensions: tl.tensor,
    span: tl.tensor,
    PER_DIMENSION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    # Tiles are (row, column, coordinate).
    which, upper, base = place_in_grid(height, dimensions, ROWS, CHUNK)
    begin = tl.program_id(1) * span
    end = tl.minimum(begin + span, breadth)
    if marks is not None:
        found = tl.full((32,), 0, tl.int8)
        for start in range(begin, end, 32 * SQUARE):
            starts = start + tl.arange(0, 32) * SQUARE
            at_marks = marks + mark_of(which, upper, starts, height, breadth, TRANSPOSED)
            found |= tl.load(at_marks, starts < end, 0)
        if tl.max(found) == 0:
            return
    dtype: tl.constexpr = x.dtype.element_ty
    rows, k = upper + tl.arange(0, ROWS)[:, None, None], base + tl.arange(0, CHUNK)[None, None, :]
    inside = (rows < height) & (k < dimensions)
    at_sigma = which * dimensions + k % dimensions if PER_DIMENSION else which
    power, rest = split_scale(load_sigma(sigma, fixed_sigma, at_sigma))
    power, rest = power.to(dtype), rest.to(dtype)
    points = tl.load(x + (which * count + top + rows) * dimensions + k, inside, 0.0) * power

    # Places past the end repeat the last row or coordinate, so that only columns need a mask.
    steps = tl.arange(0, COLUMNS)[None, :, None]
    own = terms + entry(which, tl.minimum(rows, height - 1), steps, height, breadth, TRANSPOSED)
    theirs = y + (which * partners + left + steps) * dimensions + tl.minimum(k, dimensions - 1)
    across, along = height.to(tl.int64) if TRANSPOSED else 1, dimensions.to(tl.int64)

    zeros = tl.full((ROWS, COLUMNS, CHUNK), 0, dtype)
    once, twice = zeros, zeros
    for run in range(begin, end, SQUARE):
        wanted = True
        if marks is not None:
            wanted = tl.load(marks + mark_of(which, upper, run, height, breadth, TRANSPOSED)) != 0
        if wanted:
            # Equal terms all round the same way, so each run is added up by itself.
            run_once, run_twice = zeros, zeros
            for step in tl.range(0, SQUARE, COLUMNS, loop_unroll_factor=4):
                present = steps < end - (run + step)
                factors = tl.load(own + (run + step) * across, present, 0.0)
                partner = tl.load(theirs + (run + step) * along, present, 0.0)
                gaps = tl.fma(partner, -power, points)
                run_once = tl.fma(factors, gaps, run_once)
                if second is not None:
                    run_twice = tl.fma(factors * gaps, gaps, run_twice)
            once, twice = once + run_once, twice + run_twice

    results = ((tl.program_id(1) * sets + which) * height + rows) * dimensions + k
    _write(first + results, tl.sum(once, 1, keep_dims=True) * rest, inside, marks is not None)
    if second is not None:
        moment = tl.sum(twice, 1, keep_dims=True) * rest * rest
        _write(second + results, moment, inside, marks is not None)


@triton.jit
def _write(at: tl.tensor, values: tl.tensor, inside: tl.tensor, ADD: tl.constexpr) -> None:
    if ADD:
        values += tl.load(at, inside, 0.0)
        tl.debug_barrier()  # several warps may have read the same entry
    tl.store(at, values, inside)
