"""A panel's exponents and moments on the matrix units, from `|t|² = |x|² + |y|² - 2xy`.

Points are centred, divided by 2σ, and stored as a length and a direction. A float16 holds 11 bits,
so each factor is split into a high and a low part, and three products come close to float32's
accuracy. That is enough only near the centre, and for pairs that are no near ties. A square of
pairs that holds any other is marked, and left to `differences`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels.triton.differences import SQUARE, entry, mark_of, place_in_grid
from torchitl.kernels.triton.job import Job, load_sigma
from torchitl.kernels.triton.launch import LOG2_E, blocks, launch, own_rows, power_of_two_from

# An exponent is off by about 3e-7 of the pair's two squared norms, and a pull by as much of a norm.
_MAX_NORMS = tl.constexpr(16.0)
_MIN_SHARE_OF_NORMS = tl.constexpr(1 / 256)
_LARGEST_HALF = tl.constexpr(2.0**14)  # factors are scaled up to this, so low parts stay normal
_TINY = tl.constexpr(1e-37)
_FACTOR_ROWS = 8


class Tile(NamedTuple):
    rows: int
    columns: int
    chunk: int  # of coordinates
    warps: int
    stages: int


def _depth(dimensions: int) -> int:
    """The padded number of coordinates."""
    return 32 * blocks(dimensions, 32)


def _exponent_tile() -> Tile:
    return Tile(SQUARE.value, SQUARE.value, 32, 8, 3)


def _moment_tile(dimensions: int) -> Tile:
    return Tile(64, 64, min(128, power_of_two_from(_depth(dimensions))), 4, 2)


class Factors(NamedTuple):
    """Points z = (x - centre) / 2σ."""

    directions: Tensor  # (B, N, 2, depth): the high and the low part of z / |z|, scaled up
    norms: Tensor  # (B, N): |z|²


def factorise(job: Job) -> tuple[Factors, Factors]:
    """The rows and the columns, about one centre."""
    rows = _factors(job.x, job)
    return rows, rows if job.symmetric else _factors(job.y, job)


def _factors(points: Tensor, job: Job) -> Factors:
    sets, count, dimensions = points.shape
    depth = _depth(dimensions)
    found = Factors(
        points.new_empty((sets, count, 2, depth), dtype=torch.float16),
        points.new_empty((sets, count)),
    )
    launch(
        _factorise, (sets * blocks(count, _FACTOR_ROWS),),
        points, job.y, *job.sigma_arguments, *found, count, job.y.shape[1], dimensions, depth,
        PER_DIMENSION=job.widths > 1, ROWS=_FACTOR_ROWS, CHUNK=128,
    )  # fmt: skip
    return found


def fill_exponents(x: Factors, y: Factors, top: int, panel: Tensor, exponentiate: bool) -> Tensor:
    """Write -|t|², or its exponential, for the rows from `top` on. Return the marks."""
    sets, height, partners = panel.shape
    tile = _exponent_tile()
    shape = sets, blocks(height, tile.rows), blocks(partners, tile.columns)
    marks = panel.new_empty(shape, dtype=torch.int8)
    launch(
        _exponents_by_products, (marks.numel(),),
        *x, *y, marks, panel, top, height, x.norms.shape[1], partners, x.directions.shape[3],
        SYMMETRIC=x is y, EXPONENTIATE=exponentiate, CHUNK=tile.chunk,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return marks


def moment_programs(rows: int, dimensions: int) -> int:
    tile = _moment_tile(dimensions)
    return blocks(rows, tile.rows) * blocks(dimensions, tile.chunk)


def fill_moments(
    x: Factors,
    y: Factors,
    top: int,
    left: int,
    terms: Tensor,
    marks: Tensor,
    span: int,
    first: Tensor,
    second: Tensor | None,
) -> None:
    """Write the unmarked squares' Σ c t for each `span` of columns, and numbers that add up to
    Σ c |t|² over the coordinates."""
    (sets, height, breadth), dimensions = terms.shape, first.shape[-1]
    tile = _moment_tile(dimensions)
    launch(
        _moments_by_products, (sets * moment_programs(height, dimensions), blocks(breadth, span)),
        *x, *y, terms, marks, first, second, sets, top, left, height, breadth,
        x.norms.shape[1], y.norms.shape[1], dimensions, x.directions.shape[3], span,
        SYMMETRIC=x is y, TRANSPOSED=not terms.is_contiguous(),
        ROWS=tile.rows, COLUMNS=tile.columns, CHUNK=tile.chunk,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _halves(values: tl.tensor) -> tl.tuple:
    high = values.to(tl.float16)
    return high, (values - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _split_dot(
    high: tl.tensor, low: tl.tensor, other_high: tl.tensor, other_low: tl.tensor
) -> tl.tensor:
    """Matrix units truncate as they add. So the small parts go first, and the caller adds up
    short products with ordinary rounding."""
    return tl.dot(high, other_high, tl.dot(low, other_high, tl.dot(high, other_low)))


@triton.jit
def _in_fours(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 4, 4)), 2)


@triton.jit
def _length(norms: tl.tensor) -> tl.tensor:
    """Of a stored direction's unit. It is harmless for a point that no product may take."""
    return tl.sqrt(tl.where(norms <= _MAX_NORMS, norms + _TINY, 1.0)) * (1 / _LARGEST_HALF)


@triton.jit
def _median_of_three(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit
def _standardised(
    points: tl.tensor,
    sample: tl.tensor,
    stride: tl.tensor,
    sigma: tl.tensor,
    fixed_sigma: tl.tensor,
    k: tl.tensor,
    dimensions: tl.tensor,
    PER_DIMENSION: tl.constexpr,
) -> tl.tensor:
    """z, about Tukey's ninther of nine points, as one outlier would ruin a mean."""
    valid = k < dimensions
    medians: tl.tuple = ()
    for third in tl.static_range(3):
        at = sample + third * stride + k
        a, b, c = (
            tl.load(at, valid),
            tl.load(at + 3 * stride, valid),
            tl.load(at + 6 * stride, valid),
        )
        medians += (_median_of_three(a, b, c),)
    centre = _median_of_three(medians[0], medians[1], medians[2])
    scale = 0.5 / load_sigma(sigma, fixed_sigma, k % dimensions if PER_DIMENSION else 0)
    return tl.where(valid, (tl.load(points + k, valid) - centre) * scale.to(tl.float32), 0.0)


@triton.jit(do_not_specialize=["count", "partners"])
def _factorise(
    x: tl.tensor,
    y: tl.tensor,
    sigma: tl.tensor,
    fixed_sigma: tl.float64,
    directions: tl.tensor,
    norms: tl.tensor,
    count: tl.tensor,
    partners: tl.tensor,
    dimensions: tl.tensor,
    depth: tl.tensor,
    PER_DIMENSION: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    which, rows = own_rows(count, ROWS)
    row_at, inside = which * count + tl.minimum(rows, count - 1), rows < count
    points, sample = x + row_at[:, None] * dimensions, y + which * partners * dimensions
    stride = (partners // 9).to(tl.int64) * dimensions
    if sigma is not None:
        sigma += which * (dimensions if PER_DIMENSION else 1)

    squares = tl.full((ROWS, CHUNK), 0, tl.float32)
    for base in range(0, depth, CHUNK):
        k = base + tl.arange(0, CHUNK)[None, :]
        z = _standardised(points, sample, stride, sigma, fixed_sigma, k, dimensions, PER_DIMENSION)
        squares += z * z
    squared = tl.sum(squares, 1)
    tl.store(norms + row_at, squared, inside)
    for base in range(0, depth, CHUNK):
        k = base + tl.arange(0, CHUNK)[None, :]
        z = _standardised(points, sample, stride, sigma, fixed_sigma, k, dimensions, PER_DIMENSION)
        high, low = _halves(
            tl.where((squared <= _MAX_NORMS)[:, None], z / _length(squared)[:, None], 0.0)
        )
        at, valid = directions + row_at[:, None] * 2 * depth + k, inside[:, None] & (k < depth)
        tl.store(at, high, valid)
        tl.store(at + depth, low, valid)


@triton.jit(do_not_specialize=["top", "height", "count"])
def _exponents_by_products(
    x_directions: tl.tensor,
    x_norms: tl.tensor,
    y_directions: tl.tensor,
    y_norms: tl.tensor,
    marks: tl.tensor,
    panel: tl.tensor,
    top: tl.tensor,
    height: tl.tensor,
    count: tl.tensor,
    partners: tl.tensor,
    depth: tl.tensor,
    SYMMETRIC: tl.constexpr,
    EXPONENTIATE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    which, upper, left = place_in_grid(height, partners, SQUARE, SQUARE)
    rows, columns = upper + tl.arange(0, SQUARE), left + tl.arange(0, SQUARE)
    # Places past the end repeat the last point, so that loads need no mask.
    own, theirs = top + tl.minimum(rows, height - 1), tl.minimum(columns, partners - 1)
    norms = tl.load(x_norms + which * count + own)
    other_norms = tl.load(y_norms + which * partners + theirs)
    mark = marks + mark_of(which, upper, left, height, partners, False)
    if tl.max(norms) + tl.max(other_norms) > _MAX_NORMS:
        tl.store(mark, 1)
        return

    k = tl.arange(0, CHUNK)
    points = x_directions + (which * count + own)[:, None] * 2 * depth + k[None, :]
    partner = y_directions + (which * partners + theirs)[None, :] * 2 * depth + k[:, None]
    products = tl.full((SQUARE, SQUARE), 0, tl.float32)
    for base in range(0, depth, CHUNK):
        products += _split_dot(
            tl.load(points + base), tl.load(points + base + depth),
            tl.load(partner + base), tl.load(partner + base + depth),
        )  # fmt: skip

    both = norms[:, None] + other_norms[None, :]
    squared = both - products * (2 * _length(norms))[:, None] * _length(other_norms)[None, :]
    exact = squared >= both * _MIN_SHARE_OF_NORMS  # and not NaN
    if SYMMETRIC:
        diagonal = own[:, None] == theirs[None, :]
        squared, exact = tl.where(diagonal, both * 0, squared), exact | diagonal
    tl.store(mark, tl.max(tl.where(exact, 0, 1)))
    tl.store(
        panel + entry(which, rows[:, None], columns[None, :], height, partners, False),
        tl.exp2(squared * -LOG2_E) if EXPONENTIATE else -squared,
        (rows < height)[:, None] & (columns < partners)[None, :],
    )


@triton.jit(do_not_specialize=["sets", "top", "left", "count", "partners"])
def _moments_by_products(
    x_directions: tl.tensor,
    x_norms: tl.tensor,
    y_directions: tl.tensor,
    y_norms: tl.tensor,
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
    depth: tl.tensor,
    span: tl.tensor,
    SYMMETRIC: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    which, upper, base = place_in_grid(height, dimensions, ROWS, CHUNK)
    rows, k = upper + tl.arange(0, ROWS)[:, None], base + tl.arange(0, CHUNK)[None, :]
    begin = tl.program_id(1) * span

    # Σ c z_j, Σ c and Σ c |z_j|²
    pull = tl.full((ROWS, CHUNK), 0, tl.float32)
    # Four neighbouring columns lie in one thread, which adds them without asking the others.
    masses = tl.full((ROWS, COLUMNS // 4), 0, tl.float32)
    outers = masses
    for start in range(begin, tl.minimum(begin + span, breadth), COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        present, theirs = columns < breadth, which * partners + left + columns
        at = terms + entry(which, rows, columns[None, :], height, breadth, TRANSPOSED)
        factors = tl.load(at, (rows < height) & present[None, :], 0.0)
        if SYMMETRIC:  # noqa: SIM102 (this test is made when compiling, the next when running)
            # A point pulls itself with exactly 0, and the rounding of that may be all there is.
            if tl.abs(top + upper - left - start) < ROWS + COLUMNS:
                factors = tl.where(top + rows == left + columns[None, :], 0.0, factors)
        unmarked = tl.load(marks + mark_of(which, upper, start, height, breadth, TRANSPOSED)) == 0
        other_norms = tl.where(unmarked, tl.load(y_norms + theirs, present, 0.0), 0.0)
        masses += _in_fours(factors) * unmarked.to(tl.float32)
        if second is not None:
            outers += _in_fours(factors * other_norms[None, :])
        factors *= tl.where(unmarked, _length(other_norms), 0.0)[None, :]
        unit = tl.max(tl.abs(factors), 1)[:, None] * (1 / _LARGEST_HALF) + _TINY
        high, low = _halves(factors * (1 / unit))
        partner = y_directions + theirs[:, None] * 2 * depth + k
        valid = present[:, None] & (k < depth)
        other_high, other_low = tl.load(partner, valid, 0.0), tl.load(partner + depth, valid, 0.0)
        pull += _split_dot(high, low, other_high, other_low) * unit
    mass, outer = tl.sum(masses, 1), tl.sum(outers, 1)

    own, inside = which * count + top + rows, (rows < height) & (k < dimensions)
    points = x_directions + own * 2 * depth + k
    z = tl.load(points, inside, 0.0).to(tl.float32) + tl.load(points + depth, inside, 0.0)
    z *= _length(tl.load(x_norms + own, rows < height, 0.0))
    results = ((tl.program_id(1) * sets + which) * height + rows) * dimensions + k
    once = mass[:, None] * z - pull
    tl.store(first + results, once, inside)
    if second is not None:
        tl.store(second + results, (once - pull) * z + (outer / dimensions)[:, None], inside)
