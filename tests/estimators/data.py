"""Samples whose answers are known in closed form."""

import math
from functools import partial

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st

from torchitl import estimators as est

NORMAL_ENTROPY = math.log(2 * math.pi * math.e) / 2

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32)

scalar_entropies = pytest.mark.parametrize(
    "entropy", [est.spacing_entropy, est.knn_entropy, est.maxent_entropy]
)
vector_entropies = pytest.mark.parametrize(
    "entropy",
    [
        est.knn_entropy,
        partial(est.graph_entropy, alpha=0.999),
        partial(est.graph_entropy, alpha=0.999, graph="mst"),
        est.mixture_entropy,
    ],
)
informations = pytest.mark.parametrize(
    "information",
    [
        est.knn_mutual_information,
        est.adaptive_mutual_information,
        partial(est.copula_mutual_information, alpha=0.99),
    ],
)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def normal_pair(size, r=0.6, seed=0):
    """Standard normal x and y, in which each coordinate of y has correlation r with that of x."""
    x, noise = normal(2, *np.atleast_1d(size), seed=seed)
    return x, r * x + math.sqrt(1 - r * r) * noise


def normal_information(r, alpha=1):
    shannon = -math.log(1 - r * r) / 2
    return (
        shannon if alpha == 1 else shannon + math.log(1 - ((1 - alpha) * r) ** 2) / (2 - 2 * alpha)
    )


def normal_renyi_entropy(alpha, dimensions=1):
    return dimensions * (math.log(2 * math.pi) + math.log(alpha) / (alpha - 1)) / 2


def flipping_chain(size, chance, seed=0):
    """Bits that change with this chance at each step."""
    return np.cumsum(np.random.default_rng(seed).random(size) < chance) % 2
