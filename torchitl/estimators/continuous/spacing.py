"""Differential entropy of a scalar from its order statistics."""

import math
from typing import Any

import numpy as np
from scipy.special import digamma

from torchitl.estimators._input.arguments import as_fewer_than, as_seed, nats_per_unit
from torchitl.estimators._input.samples import as_scalars
from torchitl.estimators.continuous._ties import dither, sorted_without_ties
from torchitl.estimators.continuous._volumes import log_lengths


def spacing_entropy(
    x: Any, *, m: int | None = None, resolution: Any = None, base: float = math.e, seed: int = 0
) -> float:
    """Entropy from the gaps Δ between every m-th sorted value: `mean log Δ - ψ(m) + ψ(N + 1)`.

    The ψ terms make it unbiased for uniform data. A last, shorter gap counts in proportion. The
    gaps are laid from both ends in turn, so that x and -x have the same entropy.

    Args:
        x: Samples, `(N,)`.
        m: Samples per gap; by default `N^(1/4)`. More lowers the spread and raises the bias.
        resolution: The step that x was rounded to. By default it is read from the tied values.
        base: Base of the logarithm; 2 gives bits.
        seed: For spreading tied values.

    >>> x = np.random.default_rng(0).normal(size=5000)  # 1.419 in theory
    >>> round(spacing_entropy(x), 1)
    1.4
    """
    unit, seed = nats_per_unit(base), as_seed(seed)
    ordered = sorted_without_ties(dither(as_scalars("x", x), resolution, seed)[0], seed)
    size = len(ordered)
    m = round(size**0.25) if m is None else as_fewer_than("m", m, size)
    if ordered[0] == ordered[-1]:
        return -math.inf
    gaps, rest = divmod(size - 1, m)
    cuts = np.concatenate([ordered[::m][None], ordered[rest::m][None]])
    logs = log_lengths(cuts[:, 1:] - cuts[:, :-1], ordered)
    total = m * (logs.sum() / 2 - gaps * digamma(m))
    if rest:
        ends = np.array([ordered[rest] - ordered[0], ordered[-1] - ordered[-1 - rest]])
        total += rest * (log_lengths(ends, ordered).sum() / 2 - digamma(rest))
    return float(total / (size - 1) + digamma(size + 1)) / unit
