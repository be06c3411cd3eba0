"""The measures, as differentiable functions of tensors. docs/conventions.md holds for all."""

from torchitl.functional.divergence import cs_divergence
from torchitl.functional.entropy import quadratic_entropy
from torchitl.functional.error import mee_loss
from torchitl.functional.potential import (
    cross_information_potential,
    information_forces,
    information_potential,
    pairwise_forces,
    parzen_log_density,
    potential_field,
)

__all__ = [
    "cross_information_potential",
    "cs_divergence",
    "information_forces",
    "information_potential",
    "mee_loss",
    "pairwise_forces",
    "parzen_log_density",
    "potential_field",
    "quadratic_entropy",
]
