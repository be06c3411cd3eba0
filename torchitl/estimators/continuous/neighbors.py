"""Shannon's entropy and mutual information from the distances to nearest neighbours."""

import math
from typing import Any

import numpy as np
from scipy.special import digamma

from torchitl.estimators._input.arguments import as_fewer_than, as_seed, nats_per_unit
from torchitl.estimators._input.arrays import check_paired
from torchitl.estimators._input.samples import as_sample, varying
from torchitl.estimators._input.symbols import Symbols, as_symbols
from torchitl.estimators.continuous._ksg import Variable, information
from torchitl.estimators.continuous._scales import tame
from torchitl.estimators.continuous._ties import dither
from torchitl.estimators.continuous._volumes import log_neighbor_volumes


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
    x: Any,
    y: Any,
    *,
    k: int = 3,
    discrete_x: bool = False,
    discrete_y: bool = False,
    base: float = math.e,
    seed: int = 0,
) -> float:
    """Kraskov, Stögbauer and Grassberger's `ψ(N) + ψ(k) - mean [ψ(n_x) + ψ(n_y)]`, or 0 if less.

    Around each pair, a cube reaches to the k-th neighbour. `n_x` counts the samples, the pair
    included, whose x lies strictly inside that cube, and `n_y` likewise. Each coordinate is first
    brought to unit scale, or to its normal scores if it has ties or heavy tails.

    Args:
        x: Samples, `(N,)` or `(N, d)`.
        y: Samples, `(N,)` or `(N, e)`.
        k: Which neighbour. A further one lowers the spread and raises the bias.
        discrete_x, discrete_y: Take that variable as class labels of any kind (Ross, 2014).
            Neighbours are then sought within a class, and its size is the count. With both, the
            pairs of labels are counted, less what chance would give.
        base: Base of the logarithm.
        seed: For spreading tied values.

    >>> x, noise = np.random.default_rng(0).normal(size=(2, 5000))
    >>> round(knn_mutual_information(x, x + noise, base=2), 1)  # 0.5 in theory
    0.5
    """
    unit, seed = nats_per_unit(base), as_seed(seed)
    first = _as_variable("x", x, seed, stream=0, discrete=discrete_x)
    second = _as_variable("y", y, seed, stream=len(first.points), discrete=discrete_y)
    check_paired({"x": first.labels.codes, "y": second.labels.codes}, x, y)
    k = as_fewer_than("k", k, len(first.labels.codes))
    return max(0.0, information(first, second, k=k, seed=seed)) / unit


def _as_variable(name: str, values: Any, seed: int, *, stream: int, discrete: bool) -> Variable:
    if discrete:
        labels = as_symbols(name, values)
        if labels.occupied() == (size := len(labels.codes)):
            raise ValueError(
                f"discrete_{name}=True needs a label that repeats, but all {size} differ"
            )
        return Variable(np.empty((0, size)), labels)
    sample = as_sample(name, values)
    points = [tame(each, seed, stream + i) for i, each in enumerate(sample[varying(sample)])]
    return Variable(np.reshape(points, (-1, sample.shape[1])), Symbols.constant(sample.shape[1]))
