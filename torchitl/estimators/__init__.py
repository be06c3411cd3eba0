"""Estimators of entropy, information and divergence that need not be differentiable.

They take lists, NumPy arrays, pandas objects and tensors, with one sample a row, and return a
float in nats. `docs/estimators.md` tells which one to pick.
"""

from torchitl.estimators.channels import Capacity, channel_capacity, markov_entropy_rate
from torchitl.estimators.continuous.adaptive import adaptive_mutual_information
from torchitl.estimators.continuous.copula import copula_mutual_information
from torchitl.estimators.continuous.divergence import mst_divergence
from torchitl.estimators.continuous.graphs import graph_entropy
from torchitl.estimators.continuous.histogram import histogram_entropy, histogram_mutual_information
from torchitl.estimators.continuous.maxent import maxent_entropy
from torchitl.estimators.continuous.mixture import mixture_entropy
from torchitl.estimators.continuous.neighbors import knn_entropy, knn_mutual_information
from torchitl.estimators.continuous.parzen import parzen_density
from torchitl.estimators.continuous.spacing import spacing_entropy
from torchitl.estimators.discrete.measures import (
    conditional_entropy,
    discrete_divergence,
    discrete_entropy,
    discrete_mutual_information,
    entropy_from_counts,
)
from torchitl.estimators.discrete.rates import entropy_rate, lz_complexity, mutual_information_rate
from torchitl.estimators.hypothesis.independence import independence_test
from torchitl.estimators.hypothesis.information import (
    conditional_mutual_information_test,
    feature_information_test,
    mutual_information_test,
    transfer_entropy_test,
)
from torchitl.estimators.hypothesis.result import PermutationResult
from torchitl.estimators.hypothesis.two_sample import two_sample_test
from torchitl.estimators.mixed.information import (
    conditional_mutual_information,
    feature_information,
    mutual_information,
)
from torchitl.estimators.mixed.transfer import transfer_entropy

__all__ = [
    "Capacity",
    "PermutationResult",
    "adaptive_mutual_information",
    "channel_capacity",
    "conditional_entropy",
    "conditional_mutual_information",
    "conditional_mutual_information_test",
    "copula_mutual_information",
    "discrete_divergence",
    "discrete_entropy",
    "discrete_mutual_information",
    "entropy_from_counts",
    "entropy_rate",
    "feature_information",
    "feature_information_test",
    "graph_entropy",
    "histogram_entropy",
    "histogram_mutual_information",
    "independence_test",
    "knn_entropy",
    "knn_mutual_information",
    "lz_complexity",
    "markov_entropy_rate",
    "maxent_entropy",
    "mixture_entropy",
    "mst_divergence",
    "mutual_information",
    "mutual_information_rate",
    "mutual_information_test",
    "parzen_density",
    "spacing_entropy",
    "transfer_entropy",
    "transfer_entropy_test",
    "two_sample_test",
]
