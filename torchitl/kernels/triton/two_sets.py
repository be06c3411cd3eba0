"""The Cauchy-Schwarz divergence and the MMD of two small sets, from one matrix of pooled points.

Both are functions of three totals of the kernel: within x, within y, and across. `RATES` is None
for the divergence. For the MMD the kernel is the mean over these rates r of `exp(-r|t|²)`.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.operations.cauchy_schwarz import CSDivergence
from torchitl.kernels.operations.mmd import MMD
from torchitl.kernels.pairs import Pairs
from torchitl.kernels.triton import self_check
from torchitl.kernels.triton.job import has_one_width, load_sigma
from torchitl.kernels.triton.launch import LEAST_EXPONENT, blocks, launch, own_rows
from torchitl.kernels.triton.moments import geometry
from torchitl.kernels.whole_matrix import is_small

_TILE = {"ROWS": 4, "COLUMNS": 256}
_BLOCK = 1024

# Of each row, within its own set and across to the other: the sums of the kernel, and of its slope
# times |t|². For the divergence those across are divided by the nearest point's, exp(peak).
_WITHIN, _WITHIN_SQUARES, _ACROSS, _ACROSS_SQUARES, _PEAK, _ROW_SUMS = map(tl.constexpr, range(6))
# Of each set: the factors from a slope to the gradient by its exponent, and the gradient by σ.
_OF_X, _OF_Y, _OF_BOTH, _SET_PEAK, _BY_SIGMA, _SLOPES = map(tl.constexpr, range(6))


def compare_sets(arguments: CSDivergence | MMD, wanted: Wanted) -> Result | None:
    """See `FastForm`. It takes sets without weights."""
    x, y, sigma, weights_x, weights_y = arguments[:5]
    size = x.shape[-2] + y.shape[-2]
    plain = weights_x is None and weights_y is None and has_one_width(sigma)
    if not (plain and is_small(x, size, size)):
        return None

    def case() -> CSDivergence | MMD:
        points, width = self_check.points_and_width(x, sigma)
        width /= max(arguments.scales) if isinstance(arguments, MMD) else 1
        return arguments._replace(x=points, y=points[:, : self_check.COLUMNS] ** 2, sigma=width)

    variant = self_check.variant_of(x, sigma), arguments[5:]
    self_check.prove_form(type(arguments).__name__, variant, x, _compare_sets, case, wanted)
    return _compare_sets(arguments, wanted)


def _compare_sets(arguments: CSDivergence | MMD, wanted: Wanted) -> Result:
    x, y, sigma = arguments[:3]
    rates, unbiased = None, False
    if isinstance(arguments, MMD):
        rates, unbiased = tuple(scale**-2 for scale in arguments.scales), arguments.unbiased
    panels = geometry(Pairs(torch.cat([x, y], -2), None, sigma), in_logs=rates is None)
    (sets, size, _), count = panels.job.x.shape, x.shape[-2]
    exponents, grid = panels.exponents(slice(0, size)), (sets * blocks(size, _TILE["ROWS"]),)
    sums = x.new_empty((sets, _ROW_SUMS.value, size), dtype=torch.float64)
    slopes, value = sums.new_empty((sets, _SLOPES.value)), exponents.new_empty(x.shape[:-2])
    launch(
        _sum_blocks, grid, exponents, sums, count, size,
        RATES=rates, UNBIASED=unbiased, NARROW=x.element_size() == 4, **_TILE,
    )  # fmt: skip
    launch(
        _finish_comparison, (sets,), sums, *panels.job.sigma_arguments, value, slopes, count, size,
        IN_LOGS=rates is None, UNBIASED=unbiased, BLOCK=_BLOCK,
    )  # fmt: skip

    def pullback(grad: Tensor) -> dict[str, Tensor | None]:
        terms = exponents if exponents.dtype == x.dtype else x.new_empty(exponents.shape)
        by_sigma = x.new_empty((*x.shape[:-2], 1, 1)) if "sigma" in wanted else None
        launch(
            _pair_slopes, grid, exponents, slopes, grad.contiguous(), terms, by_sigma,
            count, size, RATES=rates, **_TILE,
        )  # fmt: skip
        (first,) = panels.moments(terms, slice(0, size), 1)
        gradients = {"x": first[..., :count, :], "y": first[..., count:, :], "sigma": by_sigma}
        return {name: gradients[name] for name in wanted}

    return value, pullback


@triton.jit
def _tile_of(
    exponents: tl.tensor,
    which: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
) -> tl.tuple:
    """The exponents, their offsets, and whether a pair is within one set."""
    at = (which * size + rows[:, None]) * size + columns[None, :]
    values = tl.load(exponents + at, (rows < size)[:, None] & (columns < size)[None, :], -math.inf)
    return values, at, (rows < count)[:, None] == (columns < count)[None, :]


@triton.jit
def _kernel_and_slope(exponents: tl.tensor, RATES: tl.constexpr) -> tl.tuple:
    if RATES is None:
        kernel = tl.exp(exponents)
        slope = kernel
    else:
        kernel, slope = tl.zeros_like(exponents), tl.zeros_like(exponents)
        for index in tl.static_range(len(RATES)):
            term = tl.exp(exponents * RATES[index]) * (1 / len(RATES))
            kernel, slope = kernel + term, slope + term * RATES[index]
    return kernel, slope


@triton.jit(do_not_specialize=["count", "size"])
def _sum_blocks(
    exponents: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    RATES: tl.constexpr,
    UNBIASED: tl.constexpr,
    NARROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    which, rows = own_rows(size, ROWS)
    dtype: tl.constexpr = tl.float32 if NARROW else tl.float64
    peak = tl.full((ROWS,), 0, tl.float64)
    if RATES is None:
        peaks = tl.full((ROWS, COLUMNS), -math.inf, tl.float64)
        for start in range(0, size, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            values, _at, same = _tile_of(exponents, which, rows, columns, count, size)
            peaks = tl.maximum(peaks, tl.where(same, -math.inf, values))
        peak = tl.max(peaks, 1)

    within = tl.full((ROWS, COLUMNS), 0, dtype)
    within_squares, across, across_squares = within, within, within
    for start in range(0, size, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        values, _at, same = _tile_of(exponents, which, rows, columns, count, size)
        if RATES is None:
            values = tl.where(same, values, values - peak[:, None])
        terms, slope = _kernel_and_slope(values.to(dtype), RATES)
        if UNBIASED:
            terms = tl.where(rows[:, None] == columns[None, :], 0.0, terms)
        squares = slope * -tl.maximum(values.to(dtype), LEAST_EXPONENT)
        within += tl.where(same, terms, 0.0)
        within_squares += tl.where(same, squares, 0.0)
        across += tl.where(same, 0.0, terms)
        across_squares += tl.where(same, 0.0, squares)

    sums += which * size * _ROW_SUMS + rows
    inside, total = rows < size, tl.sum(across, 1).to(tl.float64)
    tl.store(sums + size * _WITHIN, tl.sum(within, 1), inside)
    tl.store(sums + size * _WITHIN_SQUARES, tl.sum(within_squares, 1), inside)
    tl.store(sums + size * _ACROSS, total, inside)
    tl.store(sums + size * _ACROSS_SQUARES, tl.sum(across_squares, 1) - peak * total, inside)
    tl.store(sums + size * _PEAK, peak, inside)


@triton.jit
def _totals(
    sums: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    size: tl.tensor,
    peak: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Over a run of rows: the two sums within their set or, given a peak, across."""
    terms, squares = tl.full((BLOCK,), 0, tl.float64), tl.full((BLOCK,), 0, tl.float64)
    for start in range(begin, end, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        if peak is None:
            terms += tl.load(sums + size * _WITHIN + rows, rows < end, 0.0)
            squares += tl.load(sums + size * _WITHIN_SQUARES + rows, rows < end, 0.0)
        else:
            scale = tl.exp(tl.load(sums + size * _PEAK + rows, rows < end, -math.inf) - peak)
            terms += tl.load(sums + size * _ACROSS + rows, rows < end, 0.0) * scale
            squares += tl.load(sums + size * _ACROSS_SQUARES + rows, rows < end, 0.0) * scale
    return tl.sum(terms), tl.sum(squares)


@triton.jit(do_not_specialize=["count", "size"])
def _finish_comparison(
    sums: tl.tensor,
    sigma: tl.tensor,
    fixed_sigma: tl.float64,
    value: tl.tensor,
    slopes: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    IN_LOGS: tl.constexpr,
    UNBIASED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    which = tl.program_id(0).to(tl.int64)
    sums, slopes = sums + which * size * _ROW_SUMS, slopes + which * _SLOPES
    peaks = tl.full((BLOCK,), -math.inf, tl.float64)
    for start in range(0, count, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.load(sums + size * _PEAK + rows, rows < count, -math.inf))
    peak, width = tl.max(peaks), load_sigma(sigma, fixed_sigma, which)
    of_x, square_x = _totals(sums, 0, count, size, None, BLOCK)
    of_y, square_y = _totals(sums, count, size, size, None, BLOCK)
    of_both, square_both = _totals(sums, 0, count, size, peak, BLOCK)
    # The value's derivatives by the first two totals, and by the third over -2.
    if IN_LOGS:
        by_x, by_y, by_both = 1 / of_x, 1 / of_y, 1 / of_both
        tl.store(value + which, tl.log(of_x * of_y / (of_both * of_both)) - 2 * peak)
    else:
        rows_x, rows_y = count.to(tl.float64), (size - count).to(tl.float64)
        by_x = 1 / (rows_x * (rows_x - 1 if UNBIASED else rows_x))
        by_y = 1 / (rows_y * (rows_y - 1 if UNBIASED else rows_y))
        by_both = 1 / (rows_x * rows_y)
        tl.store(value + which, by_x * of_x + by_y * of_y - 2 * by_both * of_both)
    tl.store(slopes + _OF_X, -2 * by_x / width)
    tl.store(slopes + _OF_Y, -2 * by_y / width)
    tl.store(slopes + _OF_BOTH, 2 * by_both / width)
    tl.store(slopes + _SET_PEAK, peak)
    spread = by_x * square_x + by_y * square_y - 2 * by_both * square_both
    tl.store(slopes + _BY_SIGMA, 2 * spread / width)


@triton.jit(do_not_specialize=["count", "size"])
def _pair_slopes(
    exponents: tl.tensor,
    slopes: tl.tensor,
    grad: tl.tensor,
    terms: tl.tensor,
    by_sigma: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    RATES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The terms whose first moments are the gradients by the points."""
    which, rows = own_rows(size, ROWS)
    dtype: tl.constexpr = terms.dtype.element_ty
    slopes, scale = slopes + which * _SLOPES, tl.load(grad + which)
    within = (tl.load(slopes + tl.where(rows < count, _OF_X, _OF_Y)) * scale).to(dtype)[:, None]
    across, peak = (tl.load(slopes + _OF_BOTH) * scale).to(dtype), tl.load(slopes + _SET_PEAK)
    for start in range(0, size, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        values, at, same = _tile_of(exponents, which, rows, columns, count, size)
        if RATES is None:
            values = tl.where(same, values, values - peak)
        slope = _kernel_and_slope(values.to(dtype), RATES)[1]
        inside = (rows < size)[:, None] & (columns < size)[None, :]
        tl.store(terms + at, slope * tl.where(same, within, across), inside)
    if by_sigma is not None:
        tl.store(by_sigma + which, tl.load(slopes + _BY_SIGMA) * scale, tl.min(rows) == 0)
