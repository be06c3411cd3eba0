"""Make real data fit for estimators that assume a density, under which no two values are equal.

A mutual information only needs tied values in some order. An entropy needs them spread over a
width. docs/estimators.md states the rule.
"""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import ndtri

from torchitl._core.jit import jit, jit_helper
from torchitl.estimators._input.arguments import generator
from torchitl.estimators._input.masses import as_masses

_ROUNDOFF = 1e-9  # of the interquartile range: what float64 arithmetic may leave between equals
_REACH = 16  # gaps on each side of a value, to judge its step by
_STRAY_GAPS = 3  # of those, the widest may lead to outliers or to other clusters
_STRAYS = 0.05  # rows of other values that may be ignored, for each row of this one
_FEW_TIES = 0.05  # of the samples
_FEW_ROWS = 10  # of one value; among vectors, the other coordinates set fewer apart
_COMMON = 0.02  # of the samples, for a value to bear witness to the step
_UNEVEN = 2.5  # the widest gap between a handful of values, over the narrowest
_BUNCH = 8  # values that errors of rounding may make of one
_PROBES = 4096  # distinct values that are searched for such bunches
_STRETCHES = 20  # of the sorted sample, each searched for clusters
_CLUSTERED = 20  # the mean gap over the median one; 1.2 under a smooth density


def has_ties(ordered: np.ndarray) -> bool:
    """Whether two values of a sorted array are equal."""
    return bool((ordered[1:] == ordered[:-1]).any())


def quartile_range(ordered: np.ndarray) -> float:
    """The interquartile range of a sorted array."""
    return float(ordered[3 * len(ordered) // 4] - ordered[len(ordered) // 4])


def levels_of(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of a sorted array with ties, and how often each occurs.

    0.1 + 0.2 counts as 0.3, unless other gaps show that the data has real detail that fine.
    """
    gaps = np.diff(ordered)
    distinct = ordered[np.append(True, gaps > 0)]
    # A mass shrinks the first range, and a cluster of rounding errors the second.
    roundoff = _ROUNDOFF * max(quartile_range(ordered), quartile_range(distinct))
    roundoff = min(roundoff, 0.5)  # integers are exact
    if ((roundoff < gaps) & (gaps < 1000 * roundoff)).any():
        roundoff = 0
    starts = np.flatnonzero(np.concatenate([[True], gaps > roundoff, [True]]))
    return ordered[starts[:-1]], np.diff(starts)


def untied_ranks(column: np.ndarray, seed: int, stream: int) -> np.ndarray:
    """Ranks from 0 to N - 1. Tied values scatter at random over the middle half of theirs.

    The gaps that this leaves keep a cube around one value from taking in the next.
    """
    order, places = np.argsort(column), np.empty(len(column))
    if not has_ties(ordered := column[order]):
        places[order] = np.arange(len(column))
        return places
    counts = levels_of(ordered)[1]
    noise = generator(seed, stream).random(len(column))[order] - 0.5
    middles, widths = counts.cumsum() - (counts + 1) / 2, (counts - 1) / 2
    places[order] = np.repeat(middles, counts) + np.repeat(widths, counts) * noise
    return places


def off_grid(column: np.ndarray, ordered: np.ndarray, seed: int, stream: int) -> np.ndarray:
    """Untied values, nudged at random if they lie on a grid, as dates and row numbers do.

    There the distances between them are tied, which makes independent labels look dependent.
    """
    gaps = ordered[1:] - ordered[:-1]
    if np.count_nonzero(gaps < 1.001 * (step := gaps.min())) < 3:
        return near_zero(column)
    return near_zero(column) + step / 100 * generator(seed, stream).random(len(column))


def ranks(sample: np.ndarray, seed: int) -> np.ndarray:
    """Whole ranks in each coordinate of a `(d, N)` sample, with ties in random order."""
    places = np.empty(sample.shape, np.int64)
    for axis, column in enumerate(sample):
        order = np.argsort(column)
        if has_ties(column[order]):
            order = np.argsort(untied_ranks(column, seed, axis))
        places[axis, order] = np.arange(len(column))
    return places


def normal_scores(places: np.ndarray) -> np.ndarray:
    """The standard normal sample that has these ranks."""
    return ndtri((places + 0.5) / places.shape[-1])


def dither(sample: np.ndarray, resolution: Any, seed: int) -> np.ndarray:
    """A `(d, N)` sample plus uniform noise as wide as the resolution. It may come back shifted."""
    if resolution is None:
        return sample
    widths = as_masses("resolution", resolution).reshape(-1, 1)
    if len(widths) not in (1, len(sample)):
        raise ValueError(f"resolution must be 1 or {len(sample)} numbers, got {resolution!r}")
    noise = generator(seed, len(sample)).random(sample.shape) - 0.5
    return np.stack([*map(near_zero, sample)]) + widths * noise


def sorted_without_ties(column: np.ndarray, seed: int) -> np.ndarray:
    """The order statistics of a scalar, which may come back shifted. A constant stays as it is."""
    if has_ties(ordered := np.sort(column)):
        check_step(ordered)
        check_resolved(ordered := np.sort(_spread(ordered, generator(seed), scalar=True)))
    return ordered


def check_step(ordered: np.ndarray) -> None:
    """Refuse a sorted array with ties whose values leave its step in doubt."""
    levels, counts = levels_of(ordered)
    if len(levels) > 2 and (gaps := _uneven_gaps(levels, counts) or _split_gaps(levels, counts)):
        raise ValueError(
            f"x has ties, and gaps that run from {gaps[0]:.3g} to {gaps[1]:.3g}; "
            "pass its step as resolution=, or use discrete_entropy"
        )


def _uneven_gaps(levels: np.ndarray, counts: np.ndarray) -> tuple[float, float] | None:
    """Of three or four values, among which an imputed one cannot be told from the rest."""
    common = counts >= _COMMON * counts.sum()
    if common.sum() not in (3, 4) or counts[common].sum() <= 0.95 * counts.sum():
        return None
    gaps = np.diff(levels[common])
    return (gaps.min(), gaps.max()) if gaps.max() > _UNEVEN * gaps.min() else None


def _split_gaps(levels: np.ndarray, counts: np.ndarray) -> tuple[float, float] | None:
    """Within and between small bunches of values, if errors of rounding may have split those."""
    middle = slice(max(0, (len(levels) - _PROBES) // 2), (len(levels) + _PROBES) // 2)
    levels, counts = levels[middle], counts[middle]
    if (levels == np.rint(levels)).all():
        return None
    gaps, size = np.diff(levels), counts.sum()
    low, high = levels[np.searchsorted(counts.cumsum(), [0.05 * size, 0.95 * size])]
    widest = sliding_window_view(np.pad(gaps, _BUNCH, constant_values=np.inf), _BUNCH).max(axis=1)
    around = np.minimum(widest[: len(levels)], widest[_BUNCH:]).clip(max=high - low)
    room = _widths(levels, counts, scalar=True)
    if len(levels) > size / 10:  # values that are mostly untied have the room up to the next
        room = np.maximum(room, np.minimum(np.append(np.inf, gaps), np.append(gaps, np.inf)))
    split = room < around / 100
    # What the bunches take off the entropy, against what chance does under a smooth density.
    if counts[split] @ np.log(around[split] / room[split]) < size / 2 + 5 * math.sqrt(size):
        return None
    return float(np.median(room[split])), float(np.median(around[split]))


def check_resolved(spread: np.ndarray) -> None:
    """Refuse sorted values that, with their ties spread, still lie in many tight clusters.

    The clusters may be real, or single values with errors of rounding, and only the caller knows.
    """
    gaps = np.diff(spread[::2])
    if (length := len(gaps) // _STRETCHES) < 4:
        return
    stretches = gaps[: _STRETCHES * length].reshape(_STRETCHES, length)
    typical = np.partition(stretches, length // 2)[:, length // 2]
    if np.mean(stretches.mean(axis=1) > _CLUSTERED * typical) > 0.25:
        raise ValueError(
            f"x has ties, and lies in tight clusters about {np.median(stretches.max(axis=1)):.2g} "
            "apart; pass that as resolution= if each is one value, or else x's true step"
        )


def spread_ties(column: np.ndarray, seed: int, stream: int, *, scalar: bool) -> np.ndarray:
    """Move the values of a column with ties at random, each within its width. It may be shifted.

    A `scalar` is the only coordinate. Others move less, so as not to blur their dependence.
    """
    order, spread = np.argsort(column), np.empty_like(column)
    spread[order] = _spread(column[order], generator(seed, stream), scalar=scalar)
    return spread


def near_zero(values: np.ndarray) -> np.ndarray:
    """Values far from 0 are shifted there, which frees digits and never rounds any away."""
    lowest, highest = values.min(), values.max()
    return values - lowest if highest - lowest <= min(abs(lowest), abs(highest)) else values


def _spread(ordered: np.ndarray, random: np.random.Generator, *, scalar: bool) -> np.ndarray:
    levels, counts = levels_of(ordered)
    if len(levels) == 1:
        return ordered
    widths, noise = _widths(levels, counts, scalar=scalar), random.random(len(ordered)) - 0.5
    return np.repeat(near_zero(levels), counts) + np.repeat(widths, counts) * noise


def _widths(levels: np.ndarray, counts: np.ndarray, *, scalar: bool) -> np.ndarray:
    widths = np.full(len(levels), np.diff(levels).min())
    _widen(levels, counts, scalar, widths)
    return widths


@jit
def _widen(levels: np.ndarray, counts: np.ndarray, scalar: bool, widths: np.ndarray) -> None:
    """Set the width of each level to a whole number of the steps around it."""
    gaps, size = np.empty(2 * _REACH), counts.sum()
    # Once many values of a scalar move, all must, or the sample would be more even than chance.
    fewest = (1 if size - len(levels) > _FEW_TIES * size else 2) if scalar else _FEW_ROWS
    for level in range(len(levels)):
        if counts[level] < fewest:
            continue
        # Near an end the reach shrinks, as the gaps further in may be quite unlike those here.
        reach, least = min(_REACH, max(3, min(level, len(levels) - 1 - level))), counts[level] / 2
        found, skipped = _gaps_between_peers(levels, counts, level, least, reach, gaps)
        # The commonest values have few peers. They take rarer ones, until only strays are left.
        while found < 3 and (not found or skipped > _STRAYS * counts[level]):
            least /= 4
            found, skipped = _gaps_between_peers(levels, counts, level, least, reach, gaps)
        for _ in range(min(_STRAY_GAPS, found // 2)):
            gaps[gaps[:found].argmax()] = 0
        # More steps even out an irregular grid. For a rare value they are too short to blur.
        steps = max(1, int(math.sqrt(size / counts[level]) / 4)) if scalar else 1
        widths[level] = steps * gaps[:found].max()


@jit_helper
def _gaps_between_peers(
    levels: np.ndarray, counts: np.ndarray, level: int, least: float, reach: int, gaps: np.ndarray
) -> tuple[int, int]:
    """Fill in up to `reach` gaps on each side, between the levels that occur `least` times.

    Returns how many were found, and how many rows of rarer levels were passed over.
    """
    found = skipped = 0
    for direction in (-1, 1):
        last, other, most = level, level + direction, found + reach
        while 0 <= other < len(levels) and found < most:
            if counts[other] >= least:
                gaps[found] = abs(levels[other] - levels[last])
                last, found = other, found + 1
            else:
                skipped += counts[other]
            other += direction
    return found, skipped
