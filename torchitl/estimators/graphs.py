"""Rényi measures from the edge lengths of neighbour graphs and minimum spanning trees."""

import functools
import math
from typing import Any, Literal

import numpy as np
from scipy.special import digamma

from torchitl.estimators._arguments import fraction, generator, nats_per_unit, one_of, whole
from torchitl.estimators._arrays import as_sample, as_samples_of_one_space, as_scalars
from torchitl.estimators._copies import drop_copies
from torchitl.estimators._means import log_power_mean
from torchitl.estimators._pairs import joint_sample
from torchitl.estimators._scales import ranks, standardize, varying, whiten
from torchitl.estimators._search import (
    distances_to,
    log_ball_volume,
    log_lengths,
    neighbor_distances,
)
from torchitl.estimators._spanning import spanning_tree
from torchitl.estimators._ties import pool
from torchitl.estimators.neighbors import log_neighbor_volumes

_REFERENCE_POINTS = 2**15  # leaves a simulated constant about 0.003 nats of noise
_DENSITY_NEIGHBOR = 3


def graph_entropy(
    x: Any,
    *,
    alpha: float,
    graph: Literal["knn", "mst"] = "knn",
    k: int = 3,
    base: float = math.e,
    seed: int = 0,
) -> float:
    """Rényi's entropy from a graph's edges: `log(Σ |e|^(d(1-α)) / γN^α) / (1 - α)`.

    γ is the limit of `Σ |e|^(d(1-α)) / N^α` for uniform data. It has a closed form for the
    neighbour graph (Pál et al., 2010); for the spanning tree (Hero et al., 2002) it is simulated
    once for each d. The coordinates may have any units.

    Args:
        x: Samples, `(N,)` or `(N, d)`.
        alpha: Rényi's order, strictly between 0 and 1.
        graph: `"knn"` joins each sample to its k-th neighbour; `"mst"` is the spanning tree.
        k: Which neighbour, for `"knn"`.
        base: Base of the logarithm; 2 gives bits.
        seed: For spreading tied values.

    >>> x = np.random.default_rng(0).normal(size=(4000, 2))  # 2.954 in theory
    >>> round(graph_entropy(x, alpha=0.8, graph="mst"), 1)
    2.9
    """
    unit, power = nats_per_unit(base), 1 - fraction(alpha, "alpha")
    one_of(graph, "graph", "knn", "mst")
    sample = as_sample(x, "x")
    k = whole(k, "k", samples=sample.shape[1] if graph == "knn" else None)
    if not varying(sample).all():
        return -math.inf
    if graph == "knn":
        return _neighbor_entropy(log_neighbor_volumes(sample, k, seed), k, power) / unit
    points, log_scale = whiten(sample, seed)
    log_volumes = _log_edge_volumes(spanning_tree(points)[1], points)
    return (_tree_entropy(log_volumes, len(points), power) + log_scale) / unit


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
    unit, power = nats_per_unit(base), 1 - fraction(alpha, "alpha")
    first = as_scalars(x, "x")
    joint = joint_sample(first, as_scalars(y, "y"))
    size = (first if joint is None else joint[0]).shape[1]
    k = whole(k, "k", samples=size)
    if joint is None:
        return 0.0
    observed = log_power_mean(_log_rank_areas(ranks(joint[0], seed), k), power)
    return max(0.0, _independent_rank_area(size, k, power) - observed) / unit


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
    unit = nats_per_unit(base)
    power = None if alpha is None else 1 - fraction(alpha, "alpha")
    first, second = map(drop_copies, as_samples_of_one_space({"x": x, "y": y}))
    n, m = first.shape[1], second.shape[1]
    if power is not None and min(n, m) < _DENSITY_NEIGHBOR:
        raise ValueError(f"x and y need {_DENSITY_NEIGHBOR} samples each, got {n} and {m}")
    pooled = pool(first, second, seed)
    if not (kept := varying(pooled)).any():
        return 0.0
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
    log_densities = -_log_edge_volumes(radii, y)
    return -log_power_mean(_log_edge_volumes(lengths, x) + log_densities, power)


def _log_edge_volumes(lengths: np.ndarray, points: np.ndarray) -> np.ndarray:
    return len(points) * log_lengths(lengths, points) + log_ball_volume(len(points))


def _log_moment(k: int, power: float) -> float:
    """Log power mean of the volume that reaches the k-th neighbour, at one point a unit volume."""
    if abs(power) < 1e-5:  # the difference below would be all rounding
        return float(digamma(k))
    return (math.lgamma(k + power) - math.lgamma(k)) / power


def _neighbor_entropy(log_volumes: np.ndarray, k: int, power: float) -> float:
    log_size = float(digamma(len(log_volumes) + power / 2))  # log N, to the next order
    return log_power_mean(log_volumes, power) + log_size - _log_moment(k, power)


def _tree_entropy(log_volumes: np.ndarray, dimensions: int, power: float) -> float:
    edges, balls = _uniform_log_volumes(dimensions)
    # The cube's walls lengthen the edges of both graphs alike, and so cancel in the ratio.
    log_ratio = log_power_mean(edges, power) - log_power_mean(balls, power)
    return _neighbor_entropy(log_volumes, 2, power) - log_ratio


@functools.lru_cache(maxsize=16)
def _uniform_log_volumes(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Of the spanning tree's edges and the second neighbours, for one sample of the unit cube."""
    size = _REFERENCE_POINTS if dimensions <= 6 else _REFERENCE_POINTS // 8
    points = generator(0).random((dimensions, size))
    edges, balls = spanning_tree(points)[1], neighbor_distances(points, 2)
    return _log_edge_volumes(edges, points), _log_edge_volumes(balls, points)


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
        for _ in range(min(256, math.ceil(4 * _REFERENCE_POINTS / size)))
    ]
    return log_power_mean(np.concatenate(logs), power)
