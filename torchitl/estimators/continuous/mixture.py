"""Entropy of a Gaussian mixture that is fitted to the samples."""

import math
import threading
import warnings
from typing import Any

import numpy as np
from scipy import special

from torchitl._core.inputs import as_alpha
from torchitl.estimators._input.arguments import (
    as_fewer_than,
    as_seed,
    generator,
    nats_per_unit,
    require,
)
from torchitl.estimators._input.samples import as_sample, varying
from torchitl.estimators._means import log_power_mean
from torchitl.estimators.continuous._scales import whiten
from torchitl.estimators.continuous._ties import dither

_RIDGE = 1e-6  # added to each variance, with the coordinates at unit scale
_MOST_COMPONENTS = 16
_PATIENCE = 3  # sizes that are tried past the best one
_SELECTION_SAMPLES = 10_000  # sizes are compared on at most this many
_DRAWS = 100_000
_FILTERS = threading.Lock()  # two threads in `catch_warnings` would leave their filters behind


def mixture_entropy(
    x: Any,
    *,
    components: int | None = None,
    alpha: float = 1,
    resolution: Any = None,
    base: float = math.e,
    seed: int = 0,
) -> float:
    """Entropy of the Gaussian mixture `f = Σ w_i G(μ_i, Λ_i)` that is fitted to x by EM.

    At α = 1 it is `-mean log f(x)`, and at α = 2 exactly `-log Σ w_i w_j G(μ_i - μ_j; Λ_i + Λ_j)`.
    Other orders are `log(E f^(α-1)) / (1 - α)`, over draws from the mixture. The ridge on each Λ is
    relative to the data's spread, so the coordinates may have any units.

    Args:
        x: Samples, `(N,)` or `(N, d)`.
        components: How many Gaussians. By default the Bayesian information criterion (BIC) picks
            up to 16.
        alpha: Rényi's order, from 0 to inf.
        resolution: The step that x was rounded to, or one a coordinate. By default it is read
            from the tied values.
        base: Base of the logarithm; 2 gives bits.
        seed: For spreading tied values, starting EM and drawing.

    >>> x = np.random.default_rng(0).normal(size=5000)  # 1.266 in theory
    >>> round(mixture_entropy(x, alpha=2), 1)
    1.3
    """
    unit, alpha, seed = nats_per_unit(base), as_alpha(alpha), as_seed(seed)
    sample = dither(as_sample("x", x), resolution, seed)
    if not varying(sample).all():
        return -math.inf
    if sample.shape[1] <= len(sample):
        raise ValueError(f"x needs more samples than coordinates, got shape {sample.T.shape}")
    points, log_scale = whiten(sample, seed)
    if log_scale == -math.inf:
        return log_scale
    random = generator(seed)
    if components is None:
        model = _select(points, random)
    else:
        model = _fit(points, as_fewer_than("components", components, points.shape[1]), random)
    return (_entropy(model, points, alpha) + log_scale) / unit


def _entropy(model: Any, points: np.ndarray, alpha: float) -> float:
    if alpha == 1:
        return -float(model.score(points.T))
    if alpha == 0:
        return math.inf  # a Gaussian has no bounds
    if alpha != 2:
        return -log_power_mean(model.score_samples(model.sample(_DRAWS)[0]), power=alpha - 1)
    offsets = model.means_[:, None] - model.means_
    covariances = model.covariances_[:, None] + model.covariances_
    distances = (offsets * np.linalg.solve(covariances, offsets[..., None])[..., 0]).sum(axis=-1)
    log_overlaps = -(distances + np.linalg.slogdet(2 * np.pi * covariances)[1]) / 2
    return -float(special.logsumexp(log_overlaps, b=np.outer(model.weights_, model.weights_)))


def _select(points: np.ndarray, random: np.random.Generator) -> Any:
    dimensions, size = points.shape
    some = points if size <= _SELECTION_SAMPLES else points[:, _representatives(points, random)]
    models, scores = [], []
    for components in range(1, max(1, min(_MOST_COMPONENTS, size // (10 * dimensions))) + 1):
        models.append(_fit(some, components, random))
        scores.append(models[-1].bic(some.T))
        if components - np.argmin(scores) > _PATIENCE:
            break
    best = models[np.argmin(scores)]
    return best if some is points else _run_em(best, points)


def _representatives(points: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A random choice of samples, and the extremes, which need components of their own."""
    chosen = random.choice(points.shape[1], _SELECTION_SAMPLES, replace=False)
    return np.union1d(chosen, [points.argmin(axis=1), points.argmax(axis=1)])


def _fit(points: np.ndarray, components: int, random: np.random.Generator) -> Any:
    model = require("sklearn.mixture", "scikit-learn").GaussianMixture(
        components,
        reg_covar=_RIDGE,
        tol=3e-4,
        warm_start=True,
        random_state=int(random.integers(2**32)),
    )
    return _run_em(model, points)


def _run_em(model: Any, points: np.ndarray) -> Any:
    unfinished = require("sklearn.exceptions", "scikit-learn").ConvergenceWarning
    with _FILTERS, warnings.catch_warnings():
        warnings.simplefilter("ignore", unfinished)  # EM that still creeps has the entropy right
        try:
            return model.fit(points.T)
        except ValueError as error:  # a component of a few far outliers has no finite precision
            raise ValueError(
                f"x has outliers {np.ptp(points):.0e} times its typical spread apart, too far for "
                "a Gaussian mixture; take logarithms, or use knn_entropy"
            ) from error
