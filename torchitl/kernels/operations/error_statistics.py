"""Robust statistics of each output's errors, in a fixed number of steps and without gradient.

Errors are (K, N), one row per output, and statistics are (K, 1). `shares` are weights whose rows
sum to 1, or None for equal ones. An error of share 0 must be finite, and then has no effect.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.order import median_of_positive, sort_values
from torchitl.kernels.operations import mee

# Shares are accumulated as integers, which is exact and deterministic on every device.
_WHOLE = 2**50


def kept_errors(input: Tensor, target: Tensor, weights: Tensor | None) -> Tensor:
    """`target - input`, with 0 and no gradient where the weight is 0, whatever stands there."""
    errors = target - input
    return errors if weights is None else errors.where(weights != 0, 0)


def as_shares(weights: Tensor) -> Tensor:
    """Weights that sum to 1 over all elements, unless all are 0. Invalid ones give NaN."""
    least, most = weights.detach().amin(), weights.detach().amax()
    # Dividing by the largest comes first, as the sum may leave the range of floats.
    scaled = weights / (most + (most == 0)).where(least >= 0, math.nan)
    return scaled / scaled.sum().clamp(min=1)


def per_set(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Weights that sum to 1 along the last axis, and their totals. A set without any is uniform."""
    totals = weights.sum(-1, keepdim=True)
    empty = totals == 0
    return (weights + empty / weights.shape[-1]) / (totals + empty), totals


def output_rows(values: Tensor, axis: int | None) -> Tensor:
    """One row of samples per output, (K, N)."""
    return values.reshape(1, -1) if axis is None else values.movedim(axis, 0).flatten(1)


class Bulk(NamedTuple):
    """Where most errors lie. The location is in two parts, so that an offset costs no digits."""

    anchor: Tensor
    shift: Tensor
    spread: Tensor  # about the standard deviation, if the errors are normal

    @classmethod
    def of(cls, errors: Tensor, shares: Tensor | None) -> "Bulk":
        errors, shares = errors.detach(), None if shares is None else shares.detach()
        if shares is None:
            anchor, length = _middle_and_shortest(errors)
            count = max(errors.shape[-1], int(mee.SMALL_SAMPLE_COUNT))
            half = length * (0.5 + 0.5 * mee.SMALL_SAMPLE_BIAS / count)
        else:
            anchor, length = _weighted_middle_and_shortest(errors, shares)
            effective = _effective_count(shares).clamp(min=mee.SMALL_SAMPLE_COUNT)
            half = length * (0.5 + 0.5 * mee.SMALL_SAMPLE_BIAS / effective)
        spread = half.clamp(min=mee.least_spread(errors.dtype))
        return cls(anchor, _biweight_location(errors - anchor, shares, spread), spread)


def mean(values: Tensor, shares: Tensor | None) -> Tensor:
    """The weighted mean along the last axis, which is kept."""
    if shares is None:
        return values.mean(-1, keepdim=True)
    return (values * shares).sum(-1, keepdim=True)


def pull_limit(distances: Tensor, shares: Tensor | None) -> Tensor:
    """The first d at which `mean min(distances, d)` passes its budget, within the range of knots.

    The mean is evaluated at the knots 1, 2, 4, ..., and taken as linear between them.
    """
    last = mee.PULL_KNOTS - 1
    knots = torch.arange(last + 1, dtype=distances.dtype, device=distances.device).exp2()[
        :, None, None
    ]
    short = (mee.PULL_BUDGET - mean(distances.minimum(knots), shares)).add(
        knots, alpha=mee.PULL_SLACK
    )
    rise = (short[:-1] - short[1:]).clamp(min=torch.finfo(short.dtype).tiny)
    fraction = (short[:-1] / rise).clamp(min=0)
    return knots[:-1].addcmul(knots[:-1], fraction).where(fraction < 1, knots[-1]).amin(0)


def median_size(errors: Tensor, weights: Tensor | None) -> Tensor:
    """The median of those absolute errors that are not 0, or 0 if there are none."""
    sizes = errors.detach().abs()
    if weights is None:
        return median_of_positive(sizes)
    weights = weights.detach() * (sizes > 0)
    total = weights.sum(-1, keepdim=True)
    shares = (weights / total).where(total > 0, 1 / sizes.shape[-1])
    ordered, _, through = _sorted_with_mass(sizes, shares)
    # A quarter of a sample to each side finds the two middle values of an even count.
    margin = (_WHOLE / 4 / _effective_count(shares)).long()
    middles = _first_reaching(ordered, through, torch.cat([-margin, margin], -1) + _WHOLE // 2)
    return middles.mean(-1, keepdim=True)


def _middle_and_shortest(errors: Tensor) -> tuple[Tensor, Tensor]:
    """The midpoint of the quantiles at `BULK` and 1 - `BULK`, and the length of the shortest
    interval that holds `BULK` of the errors. Every such interval contains that midpoint."""
    ordered, count = sort_values(errors), errors.shape[-1]
    gaps = count * mee.BULK_PER_MILLION // 1_000_000
    starts, ends = ordered[:, : count - gaps], ordered[:, gaps:]
    return starts[:, -1:].lerp(ends[:, :1], 0.5), (ends - starts).amin(-1, keepdim=True)


def _weighted_middle_and_shortest(errors: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    ordered, mass, through = _sorted_with_mass(errors, shares)
    wanted = through - mass + int(mee.BULK * _WHOLE)
    ends = _first_reaching(ordered, through, wanted)
    fits = wanted <= through[:, -1:]
    last_start = ordered.where(fits, -torch.inf).amax(-1, keepdim=True)
    shortest = (ends - ordered).where(fits, torch.inf).amin(-1, keepdim=True)
    return last_start.lerp(ends[:, :1], 0.5), shortest


def _sorted_with_mass(values: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted values, their shares of `_WHOLE`, and the running total of those."""
    ordered, order = values.contiguous().sort()
    mass = (shares.gather(-1, order) * _WHOLE).long()
    return ordered, mass, mass.cumsum(-1)


def _first_reaching(ordered: Tensor, through: Tensor, wanted: Tensor) -> Tensor:
    places = torch.searchsorted(through, wanted)
    return ordered.gather(-1, places.clamp(max=ordered.shape[-1] - 1))


def _effective_count(shares: Tensor) -> Tensor:
    """Kish's: the number of equal weights that give a mean the same variance."""
    return 1 / mean(shares, shares)


def _biweight_location(offsets: Tensor, shares: Tensor | None, spread: Tensor) -> Tensor:
    """Tukey's location, by a few steps from 0."""
    window = mee.BIWEIGHT_WINDOW * spread

    def step(residuals: Tensor) -> Tensor:
        weights = (1 - (residuals / window).square()).clamp(min=0).square()
        return mean(weights * residuals, shares) / mean(weights, shares)

    location = step(offsets)
    for _ in range(mee.BIWEIGHT_STEPS - 1):
        location = location + step(offsets - location)
    return location
