"""Estimators of entropy, information and divergence that need not be differentiable.

They take lists, NumPy arrays, pandas objects and tensors, with one sample a row, and return a
float in nats. `docs/estimators.md` tells which one to pick.
"""

from torchitl.estimators.adaptive import adaptive_mutual_information
from torchitl.estimators.channels import Capacity, channel_capacity
from torchitl.estimators.copula import copula_mutual_information
from torchitl.estimators.discrete import (
    conditional_entropy,
    discrete_divergence,
    discrete_entropy,
    discrete_mutual_information,
    entropy_from_counts,
)
from torchitl.estimators.divergence import mst_divergence
from torchitl.estimators.graphs import graph_entropy
from torchitl.estimators.histogram import histogram_entropy, histogram_mutual_information
from torchitl.estimators.markov import markov_entropy_rate
from torchitl.estimators.maxent import maxent_entropy
from torchitl.estimators.mixture import mixture_entropy
from torchitl.estimators.neighbors import knn_entropy, knn_mutual_information
from torchitl.estimators.parzen import parzen_density
from torchitl.estimators.rates import entropy_rate, lz_complexity, mutual_information_rate
from torchitl.estimators.spacing import spacing_entropy

__all__ = [
    "Capacity",
    "adaptive_mutual_information",
    "channel_capacity",
    "conditional_entropy",
    "copula_mutual_information",
    "discrete_divergence",
    "discrete_entropy",
    "discrete_mutual_information",
    "entropy_from_counts",
    "entropy_rate",
    "graph_entropy",
    "histogram_entropy",
    "histogram_mutual_information",
    "knn_entropy",
    "knn_mutual_information",
    "lz_complexity",
    "markov_entropy_rate",
    "maxent_entropy",
    "mixture_entropy",
    "mst_divergence",
    "mutual_information_rate",
    "parzen_density",
    "spacing_entropy",
]
