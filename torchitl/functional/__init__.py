"""The measures, as differentiable functions of tensors. docs/conventions.md holds for all."""

from torchitl.functional.correntropy import correntropy, correntropy_loss
from torchitl.functional.divergence import (
    conditional_cs_divergence,
    cs_divergence,
    euclidean_divergence,
    group_cs_divergence,
    renyi_divergence,
)
from torchitl.functional.entropy import quadratic_entropy, renyi_entropy
from torchitl.functional.error import mee_loss
from torchitl.functional.gram import (
    gram_conditional_entropy,
    gram_entropy,
    gram_joint_entropy,
    gram_mutual_information,
    gram_total_correlation,
)
from torchitl.functional.image import image_mutual_information
from torchitl.functional.matrix import (
    matrix_conditional_entropy,
    matrix_entropy,
    matrix_joint_entropy,
    matrix_mutual_information,
    matrix_total_correlation,
)
from torchitl.functional.mutual_information import (
    cs_mutual_information,
    euclidean_mutual_information,
    renyi_mutual_information,
)
from torchitl.functional.potential import (
    cross_information_potential,
    information_forces,
    information_potential,
    pairwise_forces,
    parzen_log_density,
    potential_field,
)
from torchitl.functional.representation import cka, effective_rank
from torchitl.functional.statistics import hsic, mmd

__all__ = [
    "cka",
    "conditional_cs_divergence",
    "correntropy",
    "correntropy_loss",
    "cross_information_potential",
    "cs_divergence",
    "cs_mutual_information",
    "effective_rank",
    "euclidean_divergence",
    "euclidean_mutual_information",
    "gram_conditional_entropy",
    "gram_entropy",
    "gram_joint_entropy",
    "gram_mutual_information",
    "gram_total_correlation",
    "group_cs_divergence",
    "hsic",
    "image_mutual_information",
    "information_forces",
    "information_potential",
    "matrix_conditional_entropy",
    "matrix_entropy",
    "matrix_joint_entropy",
    "matrix_mutual_information",
    "matrix_total_correlation",
    "mee_loss",
    "mmd",
    "pairwise_forces",
    "parzen_log_density",
    "potential_field",
    "quadratic_entropy",
    "renyi_divergence",
    "renyi_entropy",
    "renyi_mutual_information",
]
