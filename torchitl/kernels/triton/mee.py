"""The fused MEE loss in Triton. `functional.error` states the formula.

The statistics are a chain of sums, each of which needs the last. A stage leaves its sums in a
table with one entry per program. For a usual batch, one program per output goes through all
stages in one launch. For a large one, many programs share each stage, which is then a launch.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels import mee
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.pairs import Need, Pairs
from torchitl.kernels.triton.launch import launch
from torchitl.kernels.triton.moments import moments

_ONE_PROGRAM_MAX_SAMPLES = 2**14
_PARTS = 128  # programs per output, beyond that
_BLOCK = 1024

_SHORTEST_TWO_THIRDS = tl.constexpr(1.935)
_MAD_TO_STD = tl.constexpr(1.4826)
_BIWEIGHT_WINDOW = tl.constexpr(mee.BIWEIGHT_WINDOW)
_BIWEIGHT_STEPS = tl.constexpr(mee.BIWEIGHT_STEPS)
_HUBER_MIN_DELTA = tl.constexpr(3.0)

# The table's rows. Each step of the biweight takes two more, from `_BIWEIGHT` on.
_SHORTEST, _DEVIATION, _TARGET_TIES, _ERROR_TIES, _LOWER, _UPPER = map(tl.constexpr, range(6))
_POTENTIAL, _HUBER, _CLIPPED, _BIWEIGHT = map(tl.constexpr, range(6, 10))
_TABLE_ROWS = tl.constexpr(_BIWEIGHT.value + 2 * mee.BIWEIGHT_STEPS)


def loss(arguments: mee.MEE, wanted: Wanted) -> Result | None:
    input, target, _, sigma, width, tail, axis, _ = arguments
    if input.numel() > mee.MAX_FUSED_ERRORS:
        return None
    gradient = bool(wanted)
    outputs = 1 if axis is None else input.shape[axis]
    inner = 1 if axis is None else math.prod(input.shape[axis + 1 :])
    count = input.numel() // outputs
    both = torch.stack((target - input, target)).reshape(2, -1, outputs, inner)
    both = both.transpose(1, 2).reshape(2, outputs, count).contiguous()
    errors = both[0]

    parts = 1 if count <= _ONE_PROGRAM_MAX_SAMPLES else _PARTS
    table = input.new_empty((outputs, _TABLE_ROWS.value, parts), dtype=torch.float64)
    sigmas = table.new_empty((outputs, 1, 1))
    huber_fits = table.new_empty((outputs, 2))  # m and δ
    _run_stages(
        _statistics, mee.BIWEIGHT_STEPS + 2, table, both.sort().values, sigmas, huber_fits, count,
        sigma or 0.0, 0.0 if sigma else width, mee.least_spread(input.dtype),
    )  # fmt: skip
    sums = moments(Pairs(errors[..., None], None, sigmas), Need(int(gradient), False, False))
    losses = input.new_empty(() if outputs == 1 else outputs)
    slopes = input.new_empty(input.shape)
    _run_stages(
        _combine, 2, table, errors, sums.zeroth, sums.first, sigmas, huber_fits, losses, slopes,
        count, inner, tail,
    )  # fmt: skip
    return losses if outputs == 1 else losses.sum(), mee.pullback_of(slopes, wanted)


def _run_stages(kernel: Any, stages: int, table: Tensor, *arguments: Any) -> None:
    outputs, _, parts = table.shape
    for span in [(0, stages - 1)] if parts == 1 else [(stage, stage) for stage in range(stages)]:
        launch(
            kernel, (outputs, parts), table, *arguments, *span,
            PARTS=parts, BLOCK=_BLOCK, num_warps=8,
        )  # fmt: skip


@triton.jit
def _publish(table: tl.tensor, row: tl.tensor, value: tl.tensor, PARTS: tl.constexpr) -> None:
    tl.store(table + row * PARTS + tl.program_id(1), value)
    tl.debug_barrier()


@triton.jit
def _entries(table: tl.tensor, row: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    return tl.load(table + row * PARTS + tl.arange(0, PARTS))


@triton.jit
def _read(values: tl.tensor, at: tl.tensor, count: tl.tensor, other: tl.tensor) -> tl.tensor:
    """In float64, and `other` past the end."""
    return tl.where(at < count, tl.load(values + at, at < count).to(tl.float64), other)


@triton.jit
def _median(ordered: tl.tensor, count: tl.tensor) -> tl.tensor:
    return (tl.load(ordered + (count - 1) // 2).to(tl.float64) + tl.load(ordered + count // 2)) / 2


@triton.jit
def _radius(
    ordered: tl.tensor, at: tl.tensor, rank: tl.tensor, count: tl.tensor, centre: tl.tensor
) -> tl.tensor:
    """How far from the centre a run of `rank + 1` values reaches. The least of these is the
    deviation of that rank."""
    below = centre - _read(ordered, at, count, centre)
    return tl.maximum(below, _read(ordered, at + rank, count, math.inf) - centre)


@triton.jit
def _deviation_of_rank(
    ordered: tl.tensor, rank: tl.tensor, count: tl.tensor, centre: tl.tensor
) -> tl.tensor:
    """The least `_radius`, by bisection, where no stage is left to search all runs at once."""
    low, high = rank * 0, count - rank - 1
    while low < high:
        middle = (low + high) // 2
        later = centre - tl.load(ordered + middle) > tl.load(ordered + middle + rank + 1) - centre
        low, high = tl.where(later, middle + 1, low), tl.where(later, high, middle)
    return _radius(ordered, low, rank, count, centre)


@triton.jit(do_not_specialize=["count", "first_stage", "last_stage"])
def _statistics(
    table: tl.tensor,
    ordered: tl.tensor,
    sigmas: tl.tensor,
    huber_fits: tl.tensor,
    count: tl.tensor,
    fixed_sigma: tl.float64,
    width: tl.float64,
    least_spread: tl.float64,
    first_stage: tl.tensor,
    last_stage: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each output's σ, and its m and δ, from the sorted errors and the sorted targets."""
    output = tl.program_id(0).to(tl.int64)
    table += output * _TABLE_ROWS * PARTS
    errors, targets = ordered + output * count, ordered + (tl.num_programs(0) + output) * count
    median, centre = _median(errors, count), _median(targets, count)
    begin, steps = tl.program_id(1) * BLOCK, tl.arange(0, BLOCK)
    zeros = tl.full((BLOCK,), 0, tl.float64)

    if first_stage == 0:
        gaps = tl.minimum(count - count // 3, count - 1)
        shortest, deviation, tied, tied_errors = zeros + math.inf, zeros, zeros, zeros
        for start in range(begin, count, PARTS * BLOCK):
            at = start + steps
            values = _read(errors, at, count, median)
            shortest = tl.minimum(shortest, _read(errors, at + gaps, count, math.inf) - values)
            deviation += tl.abs(values - median)
            tied += (_read(targets, at, count, math.inf) == centre).to(tl.float64)
            tied_errors += ((values == median) & (at < count)).to(tl.float64)
        _publish(table, _ERROR_TIES, tl.sum(tied_errors), PARTS)
        _publish(table, _SHORTEST, tl.min(shortest), PARTS)
        _publish(table, _DEVIATION, tl.sum(deviation), PARTS)
        _publish(table, _TARGET_TIES, tl.sum(tied), PARTS)
    if last_stage == 0:
        return

    length = tl.min(_entries(table, _SHORTEST, PARTS))
    fallback = tl.sum(_entries(table, _DEVIATION, PARTS)) / count
    if (length == 0) & (fallback > 0):
        equal = tl.sum(_entries(table, _ERROR_TIES, PARTS)).to(tl.int32)
        low = _deviation_of_rank(errors, (equal + count - 1) // 2, count, median)
        high = _deviation_of_rank(errors, (equal + count) // 2, count, median)
        fallback = tl.minimum(fallback, (low + high) / 2)
    spread = tl.maximum(tl.where(length > 0, length / _SHORTEST_TWO_THIRDS, fallback), least_spread)
    ties = tl.sum(_entries(table, _TARGET_TIES, PARTS)).to(tl.int32)
    if first_stage <= 1:
        lower, upper = zeros + math.inf, zeros + math.inf
        for start in range(begin, count, PARTS * BLOCK):
            at = start + steps
            lower = tl.minimum(lower, _radius(targets, at, (ties + count - 1) // 2, count, centre))
            upper = tl.minimum(upper, _radius(targets, at, (ties + count) // 2, count, centre))
        _publish(table, _LOWER, tl.min(lower), PARTS)
        _publish(table, _UPPER, tl.min(upper), PARTS)

    location, inverse_window = median, 1 / (spread * _BIWEIGHT_WINDOW)
    for step in range(0, tl.minimum(last_stage, _BIWEIGHT_STEPS)):
        row = _BIWEIGHT + 2 * step
        if first_stage <= step + 1:
            moment, mass = zeros, zeros
            for start in range(begin, count, PARTS * BLOCK):
                at = start + steps
                offsets = _read(errors, at, count, location) - location
                roots = 1 - (offsets * inverse_window) * (offsets * inverse_window)
                weights = tl.where((roots > 0) & (at < count), roots * roots, 0.0)
                moment += weights * offsets
                mass += weights
            _publish(table, row, tl.sum(moment), PARTS)
            _publish(table, row + 1, tl.sum(mass), PARTS)
        if last_stage > step + 1:
            moved = tl.sum(_entries(table, row, PARTS))
            location += moved / tl.sum(_entries(table, row + 1, PARTS))

    if (last_stage > _BIWEIGHT_STEPS) & (tl.program_id(1) == 0):
        middle = tl.min(_entries(table, _LOWER, PARTS)) + tl.min(_entries(table, _UPPER, PARTS))
        target_std = tl.where(ties < count, middle / 2 * _MAD_TO_STD, 0.0)
        tl.store(sigmas + output, spread * width + fixed_sigma)
        tl.store(huber_fits + 2 * output, location)
        tl.store(huber_fits + 2 * output + 1, tl.maximum(spread * _HUBER_MIN_DELTA, target_std))


@triton.jit
def _clip(values: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.where(values > bound, bound, tl.where(values < -bound, -bound, values))  # keeps NaN


@triton.jit(do_not_specialize=["count", "first_stage", "last_stage"])
def _combine(
    table: tl.tensor,
    errors: tl.tensor,
    zeroth: tl.tensor,
    first: tl.tensor,
    sigmas: tl.tensor,
    huber_fits: tl.tensor,
    losses: tl.tensor,
    slopes: tl.tensor,
    count: tl.tensor,
    inner: tl.tensor,
    tail: tl.float64,
    first_stage: tl.tensor,
    last_stage: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each output's share of the loss and, given first moments, the gradient by the input."""
    output, outputs = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    table += output * _TABLE_ROWS * PARTS
    errors += output * count
    location, delta = tl.load(huber_fits + 2 * output), tl.load(huber_fits + 2 * output + 1)
    begin, steps = tl.program_id(1) * BLOCK, tl.arange(0, BLOCK)

    if first_stage == 0:
        terms = tl.full((BLOCK,), 0, tl.float64)
        hubers, pulls = terms, terms
        for start in range(begin, count, PARTS * BLOCK):
            at = start + steps
            centred = _read(errors, at, count, location) - location
            clipped = _clip(centred, delta)
            terms += _read(zeroth + output * count, at, count, 0.0)
            hubers += clipped * (2 * centred - clipped)
            pulls += clipped
        _publish(table, _POTENTIAL, tl.sum(terms), PARTS)
        _publish(table, _HUBER, tl.sum(hubers), PARTS)
        _publish(table, _CLIPPED, tl.sum(pulls), PARTS)
    if last_stage == 0:
        return

    sigma = tl.load(sigmas + output)
    potential = tl.sum(_entries(table, _POTENTIAL, PARTS)) / count / count
    if tl.program_id(1) == 0:
        power = sigma * sigma * (1 / (potential * potential) - 1)
        huber = tl.sum(_entries(table, _HUBER, PARTS)) / count
        loss = power * (1 - tail) + huber * tail + location * location
        tl.store(losses + output, loss / outputs)
    if first is not None:
        mean_clipped = tl.sum(_entries(table, _CLIPPED, PARTS)) / count
        strength = 2 * sigma * (1 - tail) / (potential * potential * potential * count)
        factor = -2 / (count.to(tl.float64) * outputs)
        for start in range(begin, count, PARTS * BLOCK):
            at = start + steps
            clipped = _clip(_read(errors, at, count, location) - location, delta)
            force = strength * _read(first + output * count, at, count, 0.0)
            slope = (force + (clipped - mean_clipped) * tail + location) * factor
            place = ((at // inner).to(tl.int64) * outputs + output) * inner + at % inner
            tl.store(slopes + place, slope, at < count)
