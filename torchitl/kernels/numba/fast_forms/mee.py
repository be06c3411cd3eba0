"""The MEE loss on the CPU, in one call. `functional.error` has the formula.

Arrays hold one row per output. `shares` are weights whose rows sum to 1, or None for equal ones;
an argument that is None is compiled away.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchitl._core.jit import jit_helper, jit_optional, jit_reordered
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array, Job, as_array
from torchitl.kernels.numba.moments import array_moments
from torchitl.kernels.operations import mee
from torchitl.kernels.operations.sums import NEAR_ONE
from torchitl.kernels.pairs import TOTAL_NEED

_LEAST_SPREAD = {dtype: mee.least_spread(dtype) for dtype in (torch.float32, torch.float64)}


def loss(arguments: mee.MEE, wanted: Wanted) -> Result | None:
    input, target, weights, sigma, width, tail, axis, each_output = arguments
    if input.numel() > mee.MAX_FUSED_ERRORS:
        return None
    shape, least = input.shape, _LEAST_SPREAD[input.dtype]
    layout = (-1, 1, 1) if axis is None else (math.prod(shape[:axis]), shape[axis], -1)
    grid = (target - input).numpy(force=True).reshape(layout)
    errors = _as_rows(grid)
    outputs = len(errors)

    # Each output's part in the mean, and its s, m and σ.
    parts, bulk, sigmas = np.empty(outputs), np.empty((outputs, 2)), np.empty((outputs, 1))
    if weights is None:
        shares = None
        parts.fill(1 / outputs)
        ordered = errors.copy()
        ordered.sort()
        _find_bulk(ordered, sigma or 0.0, width, least, bulk, sigmas)
    else:
        shares = _as_rows(as_array(weights, layout))
        _normalise(errors, shares, parts)
        _find_weighted_bulk(
            errors, shares, errors.argsort(), sigma or 0.0, width, least, bulk, sigmas
        )

    job, need = Job(errors[..., None], None, sigmas, shares), TOTAL_NEED[bool(wanted)]
    sums, _ = array_moments(job, need)
    if errors.itemsize == 4 and (sigma or width > 1) and _any_near_one(sums.zeroth, shares):
        errors = errors.astype(np.float64)
        shares = None if shares is None else shares.astype(np.float64)
        sums, _ = array_moments(job._replace(x=errors[..., None], weights=shares), need)

    losses, slopes = np.empty(outputs), sums.first.reshape(outputs, -1)
    value = _combine(errors, shares, sums.zeroth, slopes, bulk, sigmas, parts, tail, least, losses)
    if each_output:
        return torch.from_numpy(losses.astype(grid.dtype)), None
    pullback = mee.pullback_of(_from_rows(slopes, grid, shape), wanted) if wanted else None
    return torch.scalar_tensor(value, dtype=input.dtype), pullback


def _as_rows(grid: Array) -> Array:
    """From (outer, output, inner) to (output, sample)."""
    return np.ascontiguousarray(grid.transpose(1, 0, 2)).reshape(grid.shape[1], -1)


def _from_rows(rows: Array, like: Array, shape: torch.Size) -> Tensor:
    grid = rows.reshape(len(rows), len(like), -1).transpose(1, 0, 2)
    return torch.from_numpy(np.ascontiguousarray(grid, like.dtype).reshape(shape))


def _any_near_one(zeroth: Array, shares: Array | None) -> bool:
    """Whether float32 keeps too few digits of some output's 1 - v."""
    potentials = zeroth.mean(1) / zeroth.shape[1] if shares is None else (zeroth * shares).sum(1)
    return bool(potentials.max() > math.exp(NEAR_ONE))


@jit_reordered
def _normalise(errors: Array, weights: Array, parts: Array) -> None:
    """Turn the weights into shares, and clear the errors that they leave out."""
    outputs, count = errors.shape
    whole = 0.0
    for k in range(outputs):
        total = 0.0
        for i in range(count):
            total += weights[k, i] if weights[k, i] >= 0 else np.nan
            errors[k, i] = errors[k, i] if weights[k, i] != 0 else 0
        for i in range(count):
            weights[k, i] = weights[k, i] / total if total != 0 else 1 / count
        parts[k] = total
        whole += total
    for k in range(outputs):
        parts[k] = parts[k] / whole if whole != 0 else 0


@jit_reordered
def _find_bulk(
    ordered: Array, sigma: float, width: float, least: float, bulk: Array, sigmas: Array
) -> None:
    outputs, count = ordered.shape
    gaps = count * mee.BULK_PER_MILLION // 1_000_000
    for k in range(outputs):
        row, shortest = ordered[k], np.inf
        for i in range(count - gaps):
            length = row[np.uint64(i + gaps)] - row[i]
            shortest = length if length < shortest else shortest
        spread = _spread(shortest, count, least)
        _locate(row, None, (row[count - 1 - gaps], row[gaps]), spread, bulk[k])
        sigmas[k, 0] = sigma if sigma else width * spread


@jit_reordered
def _find_weighted_bulk(
    errors: Array,
    shares: Array,
    order: Array,
    sigma: float,
    width: float,
    least: float,
    bulk: Array,
    sigmas: Array,
) -> None:
    outputs, count = errors.shape
    before = np.empty(count + 1)  # the share of the errors ahead of each place in the order
    for k in range(outputs):
        row, places, total, squares = errors[k], order[k], 0.0, 0.0
        for i in range(count):
            share = np.float64(shares[k, np.uint64(places[i])])
            before[i] = total
            total += share
            squares += share * share
        before[count] = total

        shortest, end, low, high = np.inf, 0, row[0], row[0]
        for start in range(count):
            wanted = before[start] + mee.BULK * total
            if not wanted <= total:
                break
            while before[end + 1] < wanted:
                end += 1
            low = row[places[start]]
            high = high if start else row[places[end]]
            length = row[places[end]] - low
            shortest = length if length < shortest else shortest
        spread = _spread(shortest, total * total / squares, least)
        _locate(row, shares[k], (low, high), spread, bulk[k])
        sigmas[k, 0] = sigma if sigma else width * spread


@jit_helper
def _spread(shortest: float, count: float, least: float) -> float:
    count = count if count > mee.SMALL_SAMPLE_COUNT else mee.SMALL_SAMPLE_COUNT
    spread = shortest / 2 * (1 + mee.SMALL_SAMPLE_BIAS / count)
    return least if spread < least else spread


@jit_helper
def _locate(
    errors: Array, shares: Array | None, quantiles: tuple[float, float], spread: float, bulk: Array
) -> None:
    """Write the spread, and Tukey's location by a few steps from between the quantiles."""
    low, high = quantiles
    location, inverse = low + (high - low) / 2, 1 / (mee.BIWEIGHT_WINDOW * spread)
    for _ in range(mee.BIWEIGHT_STEPS):
        moment = mass = 0.0
        for i in range(len(errors)):
            offset = errors[i] - location
            root = 1 - (offset * inverse) * (offset * inverse)
            weight = (root * root if root > 0 else 0.0) * _share(shares, i)
            moment += weight * offset
            mass += weight
        location += moment / mass
    bulk[0], bulk[1] = spread, location


@jit_reordered
def _combine(
    errors: Array,
    shares: Array | None,
    zeroth: Array,
    slopes: Array,
    bulk: Array,
    sigmas: Array,
    parts: Array,
    tail: float,
    least: float,
    losses: Array,
) -> float:
    """Write each output's loss, and return their mean. `slopes` holds the first moments, if any,
    and they become the gradient by the input."""
    mean = 0.0
    for k in range(len(errors)):
        losses[k] = _one_output(
            errors[k], _row(shares, k), zeroth[k], slopes[k],
            bulk[k], sigmas[k, 0], parts[k], tail, least,
        )  # fmt: skip
        mean += parts[k] * losses[k]
    return mean


@jit_helper
def _one_output(
    errors: Array,
    shares: Array | None,
    zeroth: Array,
    slopes: Array,
    bulk: Array,
    sigma: float,
    part: float,
    tail: float,
    least: float,
) -> float:
    spread, location = bulk[0], bulk[1]
    # The sums of the distances clipped at each knot, and of their squares clipped at σ.
    mass = potential = within = at_1 = at_2 = at_4 = at_8 = at_16 = 0.0
    for i in range(len(errors)):
        share, distance = _share(shares, i), abs(errors[i] - location)
        mass += share
        potential += share * zeroth[i]
        within += share * _at_most(distance, sigma) ** 2
        at_1 += share * _at_most(distance, spread)
        at_2 += share * _at_most(distance, 2 * spread)
        at_4 += share * _at_most(distance, 4 * spread)
        at_8 += share * _at_most(distance, 8 * spread)
        at_16 += share * _at_most(distance, 16 * spread)
    potential, within = potential / (mass * mass), math.sqrt(within / mass)
    size = math.hypot(spread if within < spread else within, location)
    delta = size * _pull_limit((at_1, at_2, at_4, at_8, at_16), mass * spread)

    huber = mean_pull = 0.0
    for i in range(len(errors)):
        share, centred = _share(shares, i), errors[i] - location
        clipped = _clip(centred, mee.VALUE_LIMIT * size)
        huber += share * clipped * (2 * centred - clipped)
        mean_pull += share * _clip(centred, delta)

    entropy_pull = (1 - tail) * 2 * sigma / (potential * potential * potential * mass)
    common, factor = location - tail * mean_pull / mass, -part / (mass * size)
    for i in range(len(slopes)):
        pull = entropy_pull * slopes[i] + tail * _clip(errors[i] - location, delta) + common
        slopes[i] = pull * factor * _share(shares, i)

    is_flat = (within / sigma) ** 2 < mee.FLAT_KERNEL
    power = within * within if is_flat else sigma * sigma * (1 / (potential * potential) - 1)
    scaled = ((1 - tail) * power + tail * huber / mass) / size + location * (location / size)
    return (scaled + (size - least)) / 2


@jit_helper
def _pull_limit(sums: tuple[float, ...], unit: float) -> float:
    knot = 1.0
    for j in range(len(sums) - 1):
        excess = sums[j] / unit - (mee.PULL_BUDGET + mee.PULL_SLACK * knot)
        rise = (sums[j + 1] - sums[j]) / unit - mee.PULL_SLACK * knot
        if excess >= 0:
            return knot
        if excess + rise > 0:
            return knot * (1 - excess / rise)
        knot *= 2
    return knot


@jit_optional
def _row(shares: Array, k: int) -> Array:
    return shares[k]


@jit_helper
def _share(shares: Array | None, i: int) -> float:
    return 1.0 if shares is None else np.float64(shares[i])


@jit_helper
def _at_most(value: float, bound: float) -> float:
    return bound if value > bound else value


@jit_helper
def _clip(value: float, bound: float) -> float:
    return bound if value > bound else -bound if value < -bound else value
