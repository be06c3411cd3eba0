"""Rényi's mutual information from the neighbour graph of the ranks."""

import functools
import math
from typing import Any

import numpy as np

from torchitl.estimators._input.arguments import (
    as_fewer_than,
    as_fraction,
    as_seed,
    generator,
    nats_per_unit,
)
from torchitl.estimators._input.arrays import check_paired
from torchitl.estimators._input.samples import as_scalars, varying
from torchitl.estimators._means import log_power_mean
from torchitl.estimators._neighbors.search import neighbor_distances
from torchitl.estimators.continuous._ties import ranks

_REFERENCE_POINTS = 2**17  # of independent ranks, simulated once for each N


def copula_mutual_information(
    x: Any, y: Any, *, alpha: float, k: int = 3, base: float = math.e, seed: int = 0
) -> float:
    """Rényi's mutual information, as minus the entropy of the ranks (Pál et al., 2010).

    That is `log(L / L_0) / (α - 1)`, or 0 if less. L sums `A^(1-α)`, where A is the area around a
    pair of ranks that reaches its k-th neighbour, and `L_0` is its mean for independent ranks. No
    increasing function of x or y changes the result.

    Args:
        x: Samples, `(N,)`.
        y: Samples, `(N,)`.
        alpha: Rényi's order, strictly between 0 and 1.
        k: Which neighbour each pair is joined to.
        base: Base of the logarithm.
        seed: For ordering tied values.

    >>> x, noise = np.random.default_rng(0).normal(size=(2, 4000))
    >>> round(copula_mutual_information(x, np.exp(0.8 * x + 0.6 * noise), alpha=0.9), 1)
    0.5
    """
    unit, power, seed = nats_per_unit(base), 1 - as_fraction("alpha", alpha), as_seed(seed)
    first, second = as_scalars("x", x)[0], as_scalars("y", y)[0]
    check_paired({"x": first, "y": second}, x, y)
    size, pairs = len(first), np.stack([first, second])
    k = as_fewer_than("k", k, size)
    if not varying(pairs).all():
        return 0.0
    log_areas = _log_rank_areas(ranks(pairs, seed), k)
    observed = log_power_mean(log_areas, power=power)
    return max(0.0, _independent_rank_area(size, k, power) - observed) / unit


def _log_rank_areas(places: np.ndarray, k: int) -> np.ndarray:
    """Of the square around each pair that reaches its k-th neighbour, cut off at the walls."""
    centers = places + 0.5
    radii = neighbor_distances(centers, k, chebyshev=True)
    sides = np.minimum(centers, radii) + np.minimum(len(radii) - centers, radii)
    return np.log(sides[0] * sides[1])


@functools.lru_cache(maxsize=256)
def _independent_rank_area(size: int, k: int, power: float) -> float:
    random = generator(0)
    logs = [
        _log_rank_areas(np.stack([np.arange(size), random.permutation(size)]), k)
        for _ in range(min(256, math.ceil(_REFERENCE_POINTS / size)))
    ]
    return log_power_mean(np.concatenate(logs), power=power)
