"""Bring the coordinates of a `(d, N)` sample to one scale, so that distances can mix them."""

import math

import numpy as np
from scipy.special import ndtri

from torchitl.estimators._arguments import generator, whole
from torchitl.estimators._ties import count_ties, exact_offset, levels_of, spread_ties

# In interquartile ranges, the deviation of normal data is 0.74 and that of Laplace data 1.02.
_HEAVY_TAILED = 1.25
_WIDEST_SPAN = 1e150  # in interquartile ranges; squared distances must not overflow
_FEW_TIES = 0.01


def varying(sample: np.ndarray) -> np.ndarray:
    """Which coordinates are not constant. The functions below take only those."""
    return sample.min(axis=1) < sample.max(axis=1)


def standardize(sample: np.ndarray, seed: int) -> tuple[np.ndarray, float]:
    """Spread ties, and divide by the standard deviation unless outliers have blown that up.

    Returns the new sample, and the entropy that it lost to the change of scale.
    """
    whole(seed, "seed", least=0)
    points, log_volume = np.empty_like(sample), 0.0
    for axis, column in enumerate(sample):
        ordered = np.sort(column)
        quartile_range, deviation = _spreads(ordered)
        if math.isinf(deviation):
            raise ValueError(
                f"the samples run from {ordered[0]} to {ordered[-1]}, over {_WIDEST_SPAN} times "
                "their typical spread; take logarithms or remove the outliers"
            )
        scale = min(deviation, _HEAVY_TAILED * quartile_range)
        points[axis] = _untie(column, ordered, seed, axis) / scale
        log_volume += math.log(scale)
    return points, log_volume


def tame(sample: np.ndarray, seed: int) -> np.ndarray:
    """As `standardize`, but heavy tails and many ties give way to normal scores.

    That changes an entropy, but not a mutual information.
    """
    whole(seed, "seed", least=0)
    points = np.empty_like(sample)
    for axis, column in enumerate(sample):
        ordered = np.sort(column)
        quartile_range, deviation = _spreads(ordered)
        heavy_tailed = deviation > _HEAVY_TAILED * quartile_range
        if heavy_tailed or count_ties(ordered) > _FEW_TIES * len(column):
            points[axis] = normal_scores(_ranks(column, seed, axis))
        else:
            points[axis] = _untie(column, ordered, seed, axis) / deviation
    return points


def ranks(sample: np.ndarray, seed: int) -> np.ndarray:
    """Each value's place in its coordinate, from 0 to N - 1, with ties in random order."""
    whole(seed, "seed", least=0)
    return np.stack([_ranks(column, seed, axis) for axis, column in enumerate(sample)])


def normal_scores(places: np.ndarray) -> np.ndarray:
    """The standard normal sample that has these ranks."""
    return ndtri((places + 0.5) / places.shape[-1])


def _ranks(column: np.ndarray, seed: int, stream: int) -> np.ndarray:
    order = np.argsort(column)
    if count_ties(column[order]):
        shuffle = generator(seed, stream).permutation(len(column))
        order = shuffle[np.argsort(column[shuffle])]
    places = np.empty_like(order)
    places[order] = np.arange(len(column))
    return places


def _untie(column: np.ndarray, ordered: np.ndarray, seed: int, stream: int) -> np.ndarray:
    if count_ties(ordered):
        return spread_ties(column, seed, stream)
    return column - exact_offset(ordered)


def _spreads(ordered: np.ndarray) -> tuple[float, float]:
    """The interquartile range of the distinct values, and the standard deviation or inf.

    Counting each value once keeps a mass of zeros from collapsing the range.
    """
    levels = levels_of(ordered)[0] if count_ties(ordered) else ordered
    quartile_range = float(levels[3 * len(levels) // 4] - levels[len(levels) // 4])
    if float(levels[-1] - levels[0]) / quartile_range > _WIDEST_SPAN:
        return quartile_range, math.inf
    deviations = (ordered - ordered[len(ordered) // 2]) / quartile_range
    variance = deviations @ deviations / len(ordered) - (deviations.sum() / len(ordered)) ** 2
    return quartile_range, quartile_range * math.sqrt(variance)
