"""Differential entropy of the most uniform density that has the sample's moments."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import digamma

from torchitl.estimators._input.arguments import as_integer, as_seed, nats_per_unit
from torchitl.estimators._input.samples import as_scalars
from torchitl.estimators.continuous._ties import dither, quartile_range, sorted_without_ties

_NODES = 2048  # of the grid that the density is integrated on
_MOST_MOMENTS = 12
_NEWTON_STEPS = 50
_MOST_CLUSTERS = 50
_FLANK = 8  # spacings on each side of a gap, to judge its width by
_BASIS = np.polynomial.legendre.legvander((2 * np.arange(_NODES) + 1) / _NODES - 1, _MOST_MOMENTS)


def maxent_entropy(
    x: Any,
    *,
    moments: int | None = None,
    resolution: Any = None,
    base: float = math.e,
    seed: int = 0,
) -> float:
    """Entropy of the density `exp(Σ λ_j x^j) / Z` on the sample's range, with λ fitted by moments.

    Of all densities there with these moments, it has the greatest entropy. By default the Bayesian
    information criterion (BIC) picks how many moments, and whether they are those of x or of a
    logarithm of it, which tames heavy and one-sided tails. Clusters that a wide gap sets apart are
    then fitted one by one.

    Args:
        x: Samples, `(N,)`.
        moments: Fit this many moments of x itself, from 0 to 12.
        resolution: The step that x was rounded to. By default it is read from the tied values.
        base: Base of the logarithm; 2 gives bits.
        seed: For spreading tied values.

    >>> x = np.random.default_rng(0).beta(2, 2, size=5000)  # -0.125 in theory
    >>> round(maxent_entropy(x), 1)
    -0.1
    """
    unit, seed = nats_per_unit(base), as_seed(seed)
    if moments is not None:
        moments = as_integer("moments", moments, least=0, most=_MOST_MOMENTS)
    ordered = sorted_without_ties(dither(as_scalars("x", x), resolution, seed)[0], seed)
    if ordered[0] == ordered[-1]:
        return -math.inf
    if moments is not None:
        return _entropies(ordered, moments)[-1] / unit
    clusters = _clusters(ordered)
    shares = np.array([len(cluster) for cluster in clusters]) / len(ordered)
    return float(shares @ ([*map(_best_entropy, clusters)] - np.log(shares))) / unit


def _clusters(ordered: np.ndarray) -> list[np.ndarray]:
    """Cut at the gaps that no one smooth density would leave."""
    fewest = max(_FLANK + 1, len(ordered) // _MOST_CLUSTERS)
    starts = np.arange(fewest, len(ordered) - fewest + 1)
    below = ordered[starts - 1] - ordered[starts - 1 - _FLANK]
    above = ordered[starts + _FLANK] - ordered[starts]
    wide = ordered[starts] - ordered[starts - 1] > 2 * (below + above)  # by chance, 3^-16 are
    starts = starts[wide & (below > 0) & (above > 0)]
    return np.split(ordered, starts[np.diff(starts, prepend=0) >= fewest])


def _best_entropy(ordered: np.ndarray) -> float:
    size = len(ordered)
    fits = [
        (entropy + log_stretch, count + extra)
        for values, log_stretch, extra in _views(ordered)
        for count, entropy in enumerate(_entropies(values, min(_MOST_MOMENTS, size // 5)))
    ]
    # A fitted density's entropy is also its negative log-likelihood per sample.
    entropy, parameters = min(fits, key=lambda fit: 2 * size * fit[0] + fit[1] * math.log(size))
    return entropy + parameters / (2 * size)  # undo what the fit gained by chance


def _views(ordered: np.ndarray) -> Iterator[tuple[np.ndarray, float, int]]:
    """Monotone functions u of x, each with its mean `log |dx/du|` and its count of parameters."""
    yield ordered, 0.0, 0
    size = len(ordered)
    scale = quartile_range(ordered)
    for width in (scale, scale / 30) if scale > 0 else ():
        centered = ordered - ordered[size // 2]
        yield np.arcsinh(centered / width), float(np.log(np.hypot(centered, width)).mean()), 1
    for distances in (ordered - ordered[0], ordered[-1] - ordered[::-1]):
        logs = np.log(distances + distances[distances > 0][0])
        yield logs, float(logs.mean()), 2


def _entropies(ordered: np.ndarray, most_moments: int) -> list[float]:
    """The greatest entropy under 0, 1, ..., `most_moments` moments."""
    span = float(ordered[-1] - ordered[0])
    edges = ordered[0] + span / _NODES * np.arange(1, _NODES)
    counts = np.diff(np.searchsorted(ordered, edges), prepend=0, append=len(ordered))
    # With the sample's moments taken off, log Z is the entropy to be.
    features = _BASIS[:, 1:] - counts @ _BASIS[:, 1:] / len(ordered)
    # The extremes fall short of the support by about one spacing each.
    log_width = math.log(span / _NODES) + digamma(len(ordered) + 1) - digamma(len(ordered) - 1)
    multipliers, entropies = np.zeros(0), [math.log(_NODES)]
    for count in range(1, most_moments + 1):
        multipliers, entropy = _minimize_log_z(features[:, :count], np.append(multipliers, 0))
        entropies.append(entropy)
    return [float(entropy + log_width) for entropy in entropies]


def _minimize_log_z(features: np.ndarray, multipliers: np.ndarray) -> tuple[np.ndarray, float]:
    """Newton's method on the convex `log Σ exp(features @ multipliers)`."""

    def evaluate(multipliers: np.ndarray) -> tuple[float, np.ndarray]:
        exponents = features @ multipliers
        weights = np.exp(np.maximum(exponents - exponents.max(), -700))
        return exponents.max() + math.log(weights.sum()), weights / weights.sum()

    log_z, masses = evaluate(multipliers)
    for _ in range(_NEWTON_STEPS):
        gradient = masses @ features
        hessian = (features.T * masses) @ features - np.outer(gradient, gradient)
        step = np.linalg.lstsq(hessian, gradient)[0]
        while step @ gradient > 1e-10 and (trial := evaluate(multipliers - step))[0] >= log_z:
            step /= 4
        if step @ gradient <= 1e-10:
            break
        multipliers, (log_z, masses) = multipliers - step, trial
    return multipliers, log_z
