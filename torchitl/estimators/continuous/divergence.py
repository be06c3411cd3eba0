"""Divergences between two samples, from minimum spanning trees."""

import math
from typing import Any

import numpy as np

from torchitl.estimators._input.arguments import as_fraction, as_seed, generator, nats_per_unit
from torchitl.estimators._input.samples import as_samples_of_one_space, varying
from torchitl.estimators._means import log_power_mean
from torchitl.estimators._neighbors.search import distances_to
from torchitl.estimators._neighbors.spanning import spanning_tree
from torchitl.estimators.continuous._scales import standardize
from torchitl.estimators.continuous._volumes import log_ball_volumes

_DENSITY_NEIGHBOR = 3


def mst_divergence(
    x: Any, y: Any, *, alpha: float | None = None, base: float = math.e, seed: int = 0
) -> float:
    """How far the distribution f of x is from the distribution g of y, by a spanning tree.

    By default this is Henze and Penrose's divergence `1 - R (N + M) / 2NM`, where R edges of the
    tree over both samples join an x to a y. It runs from 0, for equal distributions, to 1, for
    separate ones. It is no logarithm, so `base` does not change it.

    With `alpha` it is Rényi's `log(∫ f^α g^(1-α)) / (α - 1)`: minus the entropy of x in a space
    stretched to make g uniform (Hero et al., 2002). Each edge of the tree over x is stretched by
    the density of the nearest y's, and what that gives for shuffled samples is taken off as bias.
    Large divergences come out low.

    Args:
        x: Samples, `(N,)` or `(N, d)`.
        y: Samples, `(M,)` or `(M, d)`.
        alpha: Rényi's order, strictly between 0 and 1.
        base: Base of the logarithm, with `alpha`.
        seed: For spreading tied values, and for shuffling.

    >>> x, y = np.random.default_rng(0).normal(size=(2, 5000))
    >>> round(mst_divergence(x, y + 1), 1), round(mst_divergence(x, y + 1, alpha=0.8), 1)
    (0.2, 0.4)
    """
    unit, seed = nats_per_unit(base), as_seed(seed)
    power = None if alpha is None else 1 - as_fraction("alpha", alpha)
    first, second = as_samples_of_one_space({"x": x, "y": y})
    n, m = first.shape[1], second.shape[1]
    if power is not None and min(n, m) < _DENSITY_NEIGHBOR:
        raise ValueError(f"x and y need {_DENSITY_NEIGHBOR} samples each, got {n} and {m}")
    pooled = np.concatenate([first, second], axis=1)
    if not (kept := varying(pooled)).any():
        return 0.0
    # Spread as one sample, the values of x and y mix even if they were rounded differently.
    points, _ = standardize(pooled[kept], seed)
    if power is not None:
        shuffled = points.take(generator(seed, len(points)).permutation(n + m), axis=1)
        found, bias = (
            _renyi_divergence(each[:, :n], each[:, n:], power) for each in (points, shuffled)
        )
        return max(0.0, found - bias) / unit
    in_x = spanning_tree(points)[0] < n
    crossings = int(np.count_nonzero(in_x[0] != in_x[1]))
    return max(0.0, 1 - crossings * (n + m) / (2 * n * m))


def _renyi_divergence(x: np.ndarray, y: np.ndarray, power: float) -> float:
    """Up to a constant, which depends only on the sizes."""
    ends, lengths = spanning_tree(x)
    radii = distances_to(y, (x[:, ends[0]] + x[:, ends[1]]) / 2, _DENSITY_NEIGHBOR)
    log_densities = -log_ball_volumes(radii, y)
    return -log_power_mean(log_ball_volumes(lengths, x) + log_densities, power=power)
