"""Shannon's entropy and mutual information from the distances to nearest neighbours."""

import math
from typing import Any

import numpy as np
from scipy.special import digamma

from torchitl.estimators._input.arguments import as_fewer_than, as_seed, nats_per_unit
from torchitl.estimators._input.arrays import check_paired
from torchitl.estimators._input.samples import as_sample, varying
from torchitl.estimators._input.symbols import as_symbols
from torchitl.estimators._neighbors.search import count_within, neighbor_distances
from torchitl.estimators.continuous._scales import tame
from torchitl.estimators.continuous._ties import dither
from torchitl.estimators.continuous._volumes import log_neighbor_volumes

# On a grid, other points lie at exactly the neighbour's distance. Rounding must not let them in.
_JUST_INSIDE = 1 - 1e-10


def knn_entropy(
    x: Any, *, k: int = 3, resolution: Any = None, base: float = math.e, seed: int = 0
) -> float:
    """Kozachenko and Leonenko's entropy: `ψ(N) - ψ(k) + log c_d + d mean log ε`.

    ε is the Euclidean distance from a sample to its k-th neighbour, and `c_d` the volume of the
    ball of radius 1. Distances are measured with each coordinate at unit scale, and nearly
    collinear ones pulled apart. That stretch is added back, so the coordinates may have any units.

    Args:
        x: Samples, `(N,)` or `(N, d)`.
        k: Which neighbour. A further one lowers the spread and raises the bias.
        resolution: The step that x was rounded to, or one a coordinate. By default it is read
            from the tied values.
        base: Base of the logarithm; 2 gives bits.
        seed: For spreading tied values.

    >>> round(knn_entropy([0, 1, 3, 6, 10], k=1), 4)
    3.4121
    """
    unit, seed = nats_per_unit(base), as_seed(seed)
    sample = dither(as_sample("x", x), resolution, seed)
    k = as_fewer_than("k", k, sample.shape[1])
    if not varying(sample).all():
        return -math.inf
    log_volumes = log_neighbor_volumes(sample, k, seed)
    return float(digamma(len(log_volumes)) - digamma(k) + log_volumes.mean()) / unit


def knn_mutual_information(
    x: Any, y: Any, *, k: int = 3, discrete_y: bool = False, base: float = math.e, seed: int = 0
) -> float:
    """Kraskov, Stögbauer and Grassberger's `ψ(N) + ψ(k) - mean [ψ(n_x) + ψ(n_y)]`, or 0 if less.

    Around each pair, a cube reaches to the k-th neighbour. `n_x` counts the samples, the pair
    included, whose x lies strictly inside that cube, and `n_y` likewise. Each coordinate is first
    brought to unit scale, or to its normal scores if it has ties or heavy tails.

    Args:
        x: Samples, `(N,)` or `(N, d)`.
        y: Samples, `(N,)` or `(N, e)`.
        k: Which neighbour. A further one lowers the spread and raises the bias.
        discrete_y: Take y as class labels of any kind (Ross, 2014). Neighbours are then sought
            within a class, `n_y` is its size, and classes of one sample are left out.
        base: Base of the logarithm.
        seed: For spreading tied values.

    >>> x, noise = np.random.default_rng(0).normal(size=(2, 5000))
    >>> round(knn_mutual_information(x, x + noise, base=2), 1)  # 0.5 in theory
    0.5
    """
    unit, seed = nats_per_unit(base), as_seed(seed)
    first = as_sample("x", x)
    second = as_symbols("y", y).codes[None].astype(float) if discrete_y else as_sample("y", y)
    check_paired({"x": first[0], "y": second[0]}, x, y)
    k = as_fewer_than("k", k, first.shape[1])
    first, second = first[varying(first)], second[varying(second)]
    if not (len(first) and len(second)):
        return 0.0
    sample, width = np.concatenate([first, second]), len(first)
    if discrete_y:
        return max(0.0, _label_information(sample[:-1], sample[-1].astype(np.intp), k, seed)) / unit
    points = tame(sample, seed)
    radii = neighbor_distances(points, k, chebyshev=True)
    crowding = _crowding(points[:width], radii) + _crowding(points[width:], radii)
    return max(0.0, float(digamma(len(radii)) + digamma(k) - crowding)) / unit


def _label_information(sample: np.ndarray, labels: np.ndarray, k: int, seed: int) -> float:
    sizes = np.bincount(labels)
    if sizes.max() == 1:
        raise ValueError(
            f"discrete_y=True needs a label that repeats, but all {len(labels)} differ"
        )
    # The narrowest type lets the stable sort be a radix sort.
    order = np.argsort(labels.astype(np.min_scalar_type(len(sizes))), kind="stable")
    points = tame(sample, seed).take(order[sizes[labels[order]] > 1], axis=1)
    sizes = sizes[sizes > 1]
    depths = np.minimum(k, sizes - 1)
    classes = np.split(points, sizes.cumsum()[:-1], axis=1)
    radii = [
        neighbor_distances(members, depth, chebyshev=True)
        for members, depth in zip(classes, depths.tolist(), strict=True)
    ]
    within = sizes @ (digamma(depths) - digamma(sizes)) / sizes.sum()
    return float(digamma(sizes.sum()) + within - _crowding(points, np.concatenate(radii)))


def _crowding(points: np.ndarray, radii: np.ndarray) -> float:
    """The mean of ψ(n), where n counts the points strictly within each point's radius."""
    frequencies = np.bincount(np.maximum(count_within(points, radii * _JUST_INSIDE), 1))
    counts = np.flatnonzero(frequencies)
    return float(frequencies[counts] @ digamma(counts)) / len(radii)
