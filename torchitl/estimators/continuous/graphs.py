"""Rényi's entropy from the edge lengths of neighbour graphs and minimum spanning trees."""

import functools
import math
from typing import Any, Literal

import numpy as np
from scipy.special import digamma

from torchitl.estimators._input.arguments import (
    as_fewer_than,
    as_fraction,
    as_integer,
    as_seed,
    check_choice,
    generator,
    nats_per_unit,
)
from torchitl.estimators._input.samples import as_sample, varying
from torchitl.estimators._means import log_power_mean
from torchitl.estimators._neighbors.search import neighbor_distances
from torchitl.estimators._neighbors.spanning import spanning_tree
from torchitl.estimators.continuous._scales import whiten
from torchitl.estimators.continuous._ties import dither
from torchitl.estimators.continuous._volumes import log_ball_volumes, log_neighbor_volumes

_REFERENCE_POINTS = 2**15  # leaves a simulated constant about 0.003 nats of noise


def graph_entropy(
    x: Any,
    *,
    alpha: float,
    graph: Literal["knn", "mst"] = "knn",
    k: int = 3,
    resolution: Any = None,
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
        resolution: The step that x was rounded to, or one a coordinate. By default it is read
            from the tied values.
        base: Base of the logarithm; 2 gives bits.
        seed: For spreading tied values.

    >>> x = np.random.default_rng(0).normal(size=(4000, 2))  # 2.954 in theory
    >>> round(graph_entropy(x, alpha=0.8, graph="mst"), 1)
    2.9
    """
    unit, power, seed = nats_per_unit(base), 1 - as_fraction("alpha", alpha), as_seed(seed)
    check_choice("graph", graph, "knn", "mst")
    sample = dither(as_sample("x", x), resolution, seed)
    k = as_fewer_than("k", k, sample.shape[1]) if graph == "knn" else as_integer("k", k)
    if not varying(sample).all():
        return -math.inf
    if graph == "knn":
        return _neighbor_entropy(log_neighbor_volumes(sample, k, seed), k, power) / unit
    points, log_scale = whiten(sample, seed)
    log_volumes = log_ball_volumes(spanning_tree(points)[1], points)
    return (_tree_entropy(log_volumes, len(points), power) + log_scale) / unit


def _log_moment(k: int, power: float) -> float:
    """Log power mean of the volume that reaches the k-th neighbour, at one point a unit volume."""
    if abs(power) < 1e-5:  # the difference below would be all rounding
        return float(digamma(k))
    return (math.lgamma(k + power) - math.lgamma(k)) / power


def _neighbor_entropy(log_volumes: np.ndarray, k: int, power: float) -> float:
    log_size = float(digamma(len(log_volumes) + power / 2))  # log N, to the next order
    return log_power_mean(log_volumes, power=power) + log_size - _log_moment(k, power)


def _tree_entropy(log_volumes: np.ndarray, dimensions: int, power: float) -> float:
    edges, balls = _uniform_log_volumes(dimensions)
    # The cube's walls lengthen the edges of both graphs alike, and so cancel in the ratio.
    log_ratio = log_power_mean(edges, power=power) - log_power_mean(balls, power=power)
    return _neighbor_entropy(log_volumes, 2, power) - log_ratio


@functools.lru_cache(maxsize=16)
def _uniform_log_volumes(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Of the spanning tree's edges and the second neighbours, for one sample of the unit cube."""
    size = _REFERENCE_POINTS if dimensions <= 6 else _REFERENCE_POINTS // 8
    points = generator(0).random((dimensions, size))
    edges, balls = spanning_tree(points)[1], neighbor_distances(points, 2)
    return log_ball_volumes(edges, points), log_ball_volumes(balls, points)
