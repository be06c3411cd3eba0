"""Mutual information in many dimensions, where neighbours are too far apart to show it.

No function of x or y has more information than they do. So this estimates that of several such
functions, and takes the most that stands out from the noise.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import digamma, ndtr

from torchitl.estimators._input.arguments import generator
from torchitl.estimators._input.samples import varying
from torchitl.estimators._input.symbols import Symbols
from torchitl.estimators._neighbors.search import neighbor_distances
from torchitl.estimators.continuous._ksg import Variable, information
from torchitl.estimators.continuous._ties import normal_scores, ranks
from torchitl.estimators.mixed._columns import Column, as_variables

_NEIGHBOR = 5
_NEIGHBOR_NOISE = 0.55  # over √N: the standard error of a neighbour estimate near independence
_SELECTION_NOISE = 3  # times that, for the best of many columns, which chance has favoured
_MOST_COORDINATES = 5  # of one variable, for a search among its own points
_MOST_DIRECTIONS = 8  # of both variables together, for a search among projections
_MOST_CLASSES = 64  # that get a feature each
_FEWEST_TO_SPLIT = 40
_NORMALITY_SAMPLES = 4000


class _Estimate(NamedTuple):
    value: float
    error: float


class _Pairs(NamedTuple):
    """Canonical correlations, strongest first, and the weights of the features that have them."""

    correlations: np.ndarray
    weights: tuple[np.ndarray, np.ndarray]
    significant: int


def best_information(x: Sequence[Column], y: Sequence[Column], seed: int) -> float:
    """The estimate whose lower confidence bound is highest, in nats."""
    if (size := len(x[0])) <= _NEIGHBOR and any(each.is_numeric for each in (*x, *y)):
        raise ValueError(f"x and y need more than {_NEIGHBOR} samples of numbers, got {size}")
    first, second = as_variables(x, y)
    searched = len(first.points) + len(second.points)
    direct = information(_narrowed(first), _narrowed(second), k=_NEIGHBOR, seed=seed)
    if any(each.is_constant() for each in (first, second)):
        return direct
    noise = _NEIGHBOR_NOISE / math.sqrt(size)
    estimates = [_Estimate(direct, noise if searched else 0)]
    narrow, wide = sorted((x, y), key=len)
    if len(narrow) == 1 < len(wide):
        pairs = (as_variables([column], narrow) for column in wide)
        best = max(information(*pair, k=_NEIGHBOR, seed=seed) for pair in pairs)
        estimates.append(_Estimate(best, _SELECTION_NOISE * noise))
    of_x, of_y = _numbers(x), _numbers(y)
    if size >= _FEWEST_TO_SPLIT and searched and len(of_x) and len(of_y):
        scores = normal_scores(ranks(np.concatenate([of_x, of_y]), seed))
        estimates.append(_gaussian(scores[: len(of_x)], scores[len(of_x) :], seed))
    if size >= _FEWEST_TO_SPLIT and len(wide) > 1:
        estimates.append(_Estimate(_projected(x, y, seed), noise))
    return max(estimates, key=lambda each: each.value - 2 * each.error).value


def _narrowed(variable: Variable) -> Variable:
    """A wide variable by its leading principal components."""
    if len(variable.points) <= _MOST_COORDINATES:
        return variable
    weights = _whitening(variable.points, _MOST_COORDINATES, whiten=False)
    points = weights.T @ variable.points
    return variable._replace(points=points / points.std(axis=1).max())


def _numbers(columns: Sequence[Column]) -> np.ndarray:
    """A variable's numbers as a `(d, N)` sample, without constants."""
    sample = np.array([each.values for each in columns if each.is_numeric]).reshape(
        -1, len(columns[0])
    )
    return sample[varying(sample)]


def _gaussian(x: np.ndarray, y: np.ndarray, seed: int) -> _Estimate:
    """`-Σ log(1 - ρ²) / 2` over the canonical correlations ρ, less its bias.

    With the negentropy of one variable taken off, that is a lower bound for any distribution.
    Without, tight clusters would seem to share more than the entropy of their labels.
    """
    size, pairs = x.shape[1], _canonical_pairs(x, y)
    (p, q), strong = (each.shape[1] for each in pairs.weights), pairs.significant
    unexplained = np.maximum(1 - pairs.correlations**2, size**-2.0)  # ranks are no finer
    halves = (size - 1 - np.arange(p)) / 2
    bias = (digamma(halves) - digamma(halves - q / 2)).sum() / 2
    value = -np.log(unexplained).sum() / 2 - bias
    if strong and min(p, q) > 1:
        sides = zip(pairs.weights, (x, y), strict=True)
        value -= min(_negentropy(weights[:, :strong].T @ side, seed) for weights, side in sides)
    return _Estimate(float(value), math.sqrt(p * q / 2) / size)


def _negentropy(points: np.ndarray, seed: int) -> float:
    """How far the entropy of whitened points lies below that of normal ones, beyond noise."""
    points = points[:, generator(seed).permutation(points.shape[1])[:_NORMALITY_SAMPLES]]
    deficit = _normal_log_volume(*points.shape) - _log_volume(points)
    return max(0.0, deficit - 2 / math.sqrt(points.shape[1]))


def _log_volume(points: np.ndarray) -> float:
    """The neighbour entropy of the whitened points, up to a constant."""
    whitened = _whitening(points, len(points)).T @ points
    return len(points) * float(np.log(neighbor_distances(whitened, _NEIGHBOR)).mean())


@functools.lru_cache(maxsize=64)
def _normal_log_volume(dimensions: int, size: int) -> float:
    draws = generator(0).normal(size=(4, dimensions, size))
    return float(np.mean([*map(_log_volume, draws)]))


def _projected(x: Sequence[Column], y: Sequence[Column], seed: int) -> float:
    """The information of the most correlated smooth functions of x and y.

    They are fitted on one half of the rows and judged on the other, so chance gains nothing.
    """
    features = [_features(x), _features(y)]
    halves = np.array_split(generator(seed).permutation(len(x[0])), 2)
    # A single column needs no projection, and would only lose by one.
    limit = _MOST_DIRECTIONS // sum(len(side) > 1 for side in (x, y))

    def held_out(fitted: np.ndarray, judged: np.ndarray) -> Iterator[float]:
        pairs = _canonical_pairs(*(each[:, fitted] for each in features))
        for count in {min(each, pairs.significant, limit) for each in (1, 2, 4, 8)} - {0}:
            sides: list[list[Column]] = []
            for side, own, weights in zip((x, y), features, pairs.weights, strict=True):
                stream = len(sides) * limit
                projections = weights[:, :count].T @ own[:, judged]
                sides.append(
                    [Column(each, seed, stream + i) for i, each in enumerate(projections)]
                    if len(side) > 1
                    else [side[0].part(judged, stream)]
                )
            yield information(*as_variables(*sides), k=_NEIGHBOR, seed=seed)

    return float(np.mean([max(held_out(*each), default=0) for each in (halves, halves[::-1])]))


def _features(columns: Sequence[Column]) -> np.ndarray:
    """Curves of each number, as many as the rows can fit, and indicators of the common labels."""
    numbers = _numbers(columns)
    scores = normal_scores(np.reshape([*map(_middle_ranks, numbers)], numbers.shape))
    curves = min(6, scores.shape[1] // (50 * max(1, len(scores))))
    features = [scores, (scores**2 - 1) / math.sqrt(2)]
    features += [np.cos(math.pi * waves * ndtr(scores)) for waves in range(3, curves + 1)]
    for labels in (each.values for each in columns if isinstance(each.values, Symbols)):
        common = np.argsort(-labels.counts(), kind="stable")[:_MOST_CLASSES]
        features.append(2.0 * (labels.codes == common[:, None]))
    return np.concatenate(features)


def _middle_ranks(column: np.ndarray) -> np.ndarray:
    """Tied values share one rank: a random order among them would only add noise to a fit."""
    _, levels, counts = np.unique(column, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts + 1) / 2)[levels]


def _canonical_pairs(x: np.ndarray, y: np.ndarray) -> _Pairs:
    """Of `(p, N)` and `(q, N)` features. Too many give way to their principal components."""
    size = x.shape[1]
    of_x, of_y = _whitening(x, size // 5), _whitening(y, size // 5)
    covariance = (x - x.mean(axis=1, keepdims=True)) @ y.T / size
    left, correlations, right = np.linalg.svd(of_x.T @ covariance @ of_y)
    # Independent features reach (√p + √q) / √N.
    chance = (math.sqrt(len(left)) + math.sqrt(len(right)) + 1) / math.sqrt(size)
    return _Pairs(correlations, (of_x @ left, of_y @ right.T), int((correlations > chance).sum()))


def _whitening(points: np.ndarray, most: int, *, whiten: bool = True) -> np.ndarray:
    """The leading principal axes as columns, scaled to give unit variance, without flat ones."""
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(points, bias=True)))
    kept = np.flatnonzero(variances > 1e-12 * variances[-1])[-most:]
    return axes[:, kept] / np.sqrt(variances[kept]) if whiten else axes[:, kept]
