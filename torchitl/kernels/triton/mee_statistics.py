"""All of the MEE loss but its kernel sum, from one program per output. See `functional.error`."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels.operations import mee
from torchitl.kernels.triton.launch import launch
from torchitl.kernels.triton.ranks import Ordered

# The rows of the table, which has a float64 column per output. `MASS` is the sum of the rounded
# shares, and `REST` twice the loss without its entropy term.
TOTAL_WEIGHT, MASS, LOCATION, SIZE, DELTA, WITHIN, REST = map(tl.constexpr, range(7))
COMMON_PULL, ENTROPY_PULL, LOSS, _TABLE_ROWS = map(tl.constexpr, range(7, 11))

_BLOCK = 1024
_WHOLE = tl.constexpr(2.0**50)  # shares are accumulated as integers, so the totals never fall

_BULK, _BULK_PER_MILLION = tl.constexpr(mee.BULK), tl.constexpr(mee.BULK_PER_MILLION)
_SMALL_SAMPLE_BIAS = tl.constexpr(mee.SMALL_SAMPLE_BIAS)
_SMALL_SAMPLE_COUNT = tl.constexpr(mee.SMALL_SAMPLE_COUNT)
_BIWEIGHT_WINDOW = tl.constexpr(mee.BIWEIGHT_WINDOW)
_BIWEIGHT_STEPS = tl.constexpr(mee.BIWEIGHT_STEPS)
_PULL_BUDGET, _PULL_SLACK = tl.constexpr(mee.PULL_BUDGET), tl.constexpr(mee.PULL_SLACK)
_PULL_KNOTS, _VALUE_LIMIT = tl.constexpr(mee.PULL_KNOTS), tl.constexpr(mee.VALUE_LIMIT)


def statistics(ordered: Ordered, settings: mee.MEE) -> tuple[Tensor, Tensor]:
    """The table, and σ as (K, 1, 1). The weights become shares, which sum to 1 in each output,
    and the errors are brought within `mee.largest_error`."""
    errors, weights, _ = ordered
    outputs, count, _ = errors.shape
    table = errors.new_empty((_TABLE_ROWS.value, outputs), dtype=torch.float64)
    sigmas = table.new_empty((outputs, 1, 1))
    through = None if weights is None else torch.empty_like(weights, dtype=torch.int64)
    launch(
        _statistics, (outputs,), errors, weights, through, table, sigmas, count, count.bit_length(),
        settings.sigma or 0.0, 0.0 if settings.sigma else settings.width, settings.tail,
        mee.least_spread(settings.input.dtype), mee.largest_error(errors.dtype),
        BLOCK=_BLOCK, num_warps=8,
    )  # fmt: skip
    return table, sigmas


@triton.jit
def read(values: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tensor:
    """In float64, and 0 past the end."""
    return tl.load(values + at, at < count, 0.0).to(tl.float64)


@triton.jit
def shares_at(shares: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tensor:
    """1 if there are no weights, and 0 past the end."""
    return (at < count).to(tl.float64) if shares is None else read(shares, at, count)


@triton.jit
def clip(values: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.where(values > bound, bound, tl.where(values < -bound, -bound, values))  # keeps NaN


@triton.jit
def _bulk(errors: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The anchor, and the length of the shortest interval that holds the bulk."""
    gaps = (count.to(tl.int64) * _BULK_PER_MILLION // 1_000_000).to(tl.int32)
    shortest = tl.full((BLOCK,), math.inf, tl.float64)
    for start in range(0, count - gaps, BLOCK):
        at = start + tl.arange(0, BLOCK)
        lengths = read(errors, at + gaps, count) - read(errors, at, count)
        shortest = tl.minimum(shortest, tl.where(at + gaps < count, lengths, math.inf))
    low, high = read(errors, count - 1 - gaps, count), read(errors, gaps, count)
    return low + (high - low) / 2, tl.min(shortest)


@triton.jit
def _normalise(
    weights: tl.tensor, through: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """Write the shares and their running total. Return the weights' sum, and the shares' sum and
    effective count."""
    steps, zeros = tl.arange(0, BLOCK), tl.full((BLOCK,), 0, tl.float64)
    totals = zeros
    for start in range(0, count, BLOCK):
        own = read(weights, start + steps, count)
        totals += tl.where(own >= 0, own, math.nan)
    total, masses, squares, before = tl.sum(totals), zeros, zeros, tl.full((), 0, tl.int64)
    for start in range(0, count, BLOCK):
        at = start + steps
        shares = tl.where(
            total == 0, shares_at(None, at, count) / count, read(weights, at, count) / total
        )
        shares = shares.to(weights.dtype.element_ty).to(tl.float64)
        parts = (shares * _WHOLE).to(tl.int64)
        tl.store(through + at, before + tl.cumsum(parts), at < count)
        before += tl.sum(parts)
        tl.store(weights + at, shares, at < count)
        masses, squares = masses + shares, squares + shares * shares
    tl.debug_barrier()
    mass = tl.sum(masses)
    return total, mass, mass * mass / tl.sum(squares)


@triton.jit
def _weighted_bulk(
    errors: tl.tensor,
    through: tl.tensor,
    count: tl.tensor,
    halvings: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """As `_bulk`."""
    whole = tl.load(through + count - 1)
    bulk = (whole.to(tl.float64) * _BULK).to(tl.int64)
    shortest = tl.full((BLOCK,), math.inf, tl.float64)
    last_start, first_end = -shortest, shortest
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        wanted = tl.load(through + at - 1, (at > 0) & (at < count), 0) + bulk
        low, high = at * 0, at * 0 + count - 1
        for _ in range(halvings):
            middle = (low + high) // 2
            short = (tl.load(through + middle) < wanted) & (middle < high)
            low, high = tl.where(short, middle + 1, low), tl.where(short, high, middle)
        starts, ends, fits = (
            read(errors, at, count),
            read(errors, high, count),
            (at < count) & (wanted <= whole),
        )
        shortest = tl.minimum(shortest, tl.where(fits, ends - starts, math.inf))
        last_start = tl.maximum(last_start, tl.where(fits, starts, -math.inf))
        first_end = tl.minimum(first_end, tl.where(fits, ends, math.inf))
    anchor = tl.max(last_start)
    return anchor + (tl.min(first_end) - anchor) / 2, tl.min(shortest)


@triton.jit
def _biweight_location(
    errors: tl.tensor,
    shares: tl.tensor,
    count: tl.tensor,
    location: tl.tensor,
    spread: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    inverse = 1 / (spread * _BIWEIGHT_WINDOW)
    for _ in range(_BIWEIGHT_STEPS):
        moments, masses = tl.full((BLOCK,), 0, tl.float64), tl.full((BLOCK,), 0, tl.float64)
        for start in range(0, count, BLOCK):
            at = start + tl.arange(0, BLOCK)
            offsets = read(errors, at, count) - location
            roots = 1 - (offsets * inverse) * (offsets * inverse)
            weights = tl.where(roots > 0, roots * roots, 0.0) * shares_at(shares, at, count)
            moments, masses = moments + weights * offsets, masses + weights
        location += tl.sum(moments) / tl.sum(masses)
    return location


@triton.jit
def _clipped_sums(
    errors: tl.tensor,
    shares: tl.tensor,
    count: tl.tensor,
    location: tl.tensor,
    bound: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """With c the centred errors clipped to the bound: the sums of c, |c|, c² and 2 Huber. The
    compiler drops those that a caller does not use."""
    signed = tl.full((BLOCK,), 0, tl.float64)
    sizes, squares, hubers = signed, signed, signed
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        centred = read(errors, at, count) - location
        clipped = clip(centred, bound)
        weighted = clipped * shares_at(shares, at, count)
        signed, sizes, squares = (
            signed + weighted,
            sizes + tl.abs(weighted),
            squares + weighted * clipped,
        )
        hubers += weighted * (2 * centred - clipped)
    return tl.sum(signed), tl.sum(sizes), tl.sum(squares), tl.sum(hubers)


@triton.jit
def _pull_limit(
    errors: tl.tensor,
    shares: tl.tensor,
    count: tl.tensor,
    mass: tl.tensor,
    location: tl.tensor,
    spread: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The first knot, or point between two, where the mean clipped distance passes its budget."""
    knot = tl.full((), 1, tl.float64)
    limit, earlier = knot, -knot
    for index in range(_PULL_KNOTS):
        if earlier < 0:
            clipped = _clipped_sums(errors, shares, count, location, knot * spread, BLOCK)[1]
            excess = clipped / (mass * spread) - (knot * _PULL_SLACK + _PULL_BUDGET)
            between = knot / 2 * (1 + earlier / (earlier - excess))
            limit, earlier = tl.where((index > 0) & (excess >= 0), between, knot), excess
            knot *= 2
    return limit


@triton.jit(do_not_specialize=["count", "halvings"])
def _statistics(
    errors: tl.tensor,
    shares: tl.tensor,
    through: tl.tensor,
    table: tl.tensor,
    sigmas: tl.tensor,
    count: tl.tensor,
    halvings: tl.tensor,
    fixed_sigma: tl.float64,
    width: tl.float64,
    tail: tl.float64,
    least_spread: tl.float64,
    largest_error: tl.float64,
    BLOCK: tl.constexpr,
) -> None:
    output, outputs = tl.program_id(0), tl.num_programs(0).to(tl.int64)
    errors += output * count
    if shares is None:
        total = count.to(tl.float64)
        mass, effective = total, total
        anchor, length = _bulk(errors, count, BLOCK)
    else:
        shares, through = shares + output * count, through + output * count
        total, mass, effective = _normalise(shares, through, count, BLOCK)
        anchor, length = _weighted_bulk(errors, through, count, halvings, BLOCK)
    spread = (
        length / 2 * (1 + (1 / tl.maximum(effective, _SMALL_SAMPLE_COUNT)) * _SMALL_SAMPLE_BIAS)
    )
    spread = tl.maximum(spread, tl.full((), least_spread, tl.float64))
    location, sigma = (
        _biweight_location(errors, shares, count, anchor, spread, BLOCK),
        spread * width + fixed_sigma,
    )

    within = _clipped_sums(errors, shares, count, location, sigma, BLOCK)[2] / mass
    size = tl.sqrt(tl.maximum(spread * spread, within) + location * location)
    delta = size * _pull_limit(errors, shares, count, mass, location, spread, BLOCK)
    pull = _clipped_sums(errors, shares, count, location, delta, BLOCK)[0] / mass
    huber = _clipped_sums(errors, shares, count, location, size * _VALUE_LIMIT, BLOCK)[3] / mass

    # Only equal errors have so small a width. This keeps them, and δ, within the clip.
    sigma = tl.maximum(sigma, size * 1e-30)
    tl.debug_barrier()
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(errors + at, clip(read(errors, at, count), sigma * largest_error), at < count)
    tl.store(sigmas + output, sigma)
    table += output
    tl.store(table + outputs * TOTAL_WEIGHT, total)
    tl.store(table + outputs * MASS, mass)
    tl.store(table + outputs * LOCATION, location)
    tl.store(table + outputs * SIZE, size)
    tl.store(table + outputs * DELTA, delta)
    tl.store(table + outputs * WITHIN, within)
    tl.store(
        table + outputs * REST, (huber * tail + location * location) / size + (size - least_spread)
    )
    tl.store(table + outputs * COMMON_PULL, location - pull * tail)
