"""Every public measure as a function of (x, y, sigma), with its module and its metric.

`peers.Dense` has a method of the same name for each.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import peers
import torch
from torch import Tensor

import torchitl
from torchitl import functional as F
from torchitl.functional._sigma import held_fixed

Measure = Callable[..., Tensor]
ONE, BOTH = ("weights",), ("weights_x", "weights_y")


class Entry(NamedTuple):
    function: Measure
    weights: tuple[str, ...] = ()  # its arguments that take them
    module: Callable[[Any], Any] | None = None  # from sigma
    metric: Callable[[Any], Any] | None = None
    inputs: Callable[[Tensor, Tensor], tuple[Tensor, ...]] = lambda x, y: (x, y)  # of those two
    joined: int = 1  # how many times d its widest kernel has
    density: bool = False  # it leaves the range of floats in many dimensions
    matrix: bool = False  # it holds N x N numbers


def _of_x(function: Measure, **fixed: Any) -> Measure:
    return lambda x, y, sigma, **options: function(x, sigma, **fixed | options)


def _x(x: Tensor, y: Tensor) -> tuple[Tensor]:
    return (x,)


def _metric(name: str, **options: Any) -> Callable[[Any], Any]:
    return lambda sigma: getattr(torchitl.metrics, name)(sigma, **options)


def _of_grams(function: Callable[..., Tensor]) -> Measure:
    """The user makes the matrices, as the peer does."""

    def measure(x: Tensor, y: Tensor, sigma: Any) -> Tensor:
        kernel = peers.by_product if x.shape[-1] > 4 else peers.by_differences
        dtype = torch.promote_types(x.dtype, torch.float32)
        return function(*(peers.gram(kernel, z.to(dtype), sigma) for z in (x, y)))

    return measure


KERNEL_SUMS = {
    "quadratic_entropy": Entry(
        _of_x(F.quadratic_entropy), ONE, torchitl.EntropyLoss, _metric("RenyiEntropy"), _x
    ),
    "information_potential": Entry(_of_x(F.information_potential), ONE, density=True),
    "cross_information_potential": Entry(F.cross_information_potential, BOTH, density=True),
    "potential_field": Entry(_of_x(F.potential_field), ONE, density=True),
    "information_forces": Entry(_of_x(F.information_forces), density=True),
    "parzen_log_density": Entry(lambda x, y, s, **w: F.parzen_log_density(x, s, at=y, **w), ONE),
    "renyi_entropy": Entry(
        _of_x(F.renyi_entropy, alpha=1),
        ONE,
        partial(torchitl.EntropyLoss, alpha=1),
        _metric("RenyiEntropy", alpha=1),
        _x,
    ),
    "cs_divergence": Entry(
        F.cs_divergence, BOTH, torchitl.CSDivergenceLoss, _metric("CSDivergence")
    ),
    "euclidean_divergence": Entry(F.euclidean_divergence, BOTH, density=True),
    "renyi_divergence": Entry(partial(F.renyi_divergence, alpha=1), BOTH),
    "conditional_cs_divergence": Entry(
        lambda x, y, s: F.conditional_cs_divergence(x, y, y, x, s), joined=2
    ),
    "group_cs_divergence": Entry(lambda x, y, s: F.group_cs_divergence(x, peers.groups(y), s)),
    "cs_mutual_information": Entry(
        F.cs_mutual_information,
        ONE,
        torchitl.MutualInformationLoss,
        _metric("MutualInformation"),
        joined=2,
    ),
    "euclidean_mutual_information": Entry(
        F.euclidean_mutual_information, ONE, joined=2, density=True
    ),
    "renyi_mutual_information": Entry(partial(F.renyi_mutual_information, alpha=1), ONE, joined=2),
    "mmd": Entry(F.mmd, BOTH, partial(torchitl.MMDLoss, scales=(1,), unbiased=False)),
    "hsic": Entry(F.hsic, ONE, partial(torchitl.HSICLoss, unbiased=False), joined=2),
    "cka": Entry(F.cka, ONE, joined=2),
    "correntropy": Entry(partial(F.correntropy, centered=True), density=True),
}
OURS = KERNEL_SUMS | {
    "mee_loss": Entry(F.mee_loss, module=torchitl.MEELoss, joined=0),
    "correntropy_loss": Entry(F.correntropy_loss, module=torchitl.CorrentropyLoss),
    "error_entropy": Entry(
        lambda x, y, s: F.quadratic_entropy(y - x, held_fixed(s)),
        module=torchitl.ErrorEntropyLoss,
        metric=_metric("ErrorEntropy"),
    ),
    "label_information": Entry(
        lambda x, y, s: F.cs_mutual_information(x, peers.labels(y), s, discrete_y=True),
        module=partial(torchitl.MutualInformationLoss, discrete_y=True),
        metric=_metric("MutualInformation", discrete_y=True),
        inputs=lambda x, y: (x, peers.labels(y)),
        joined=2,
    ),
    "pairwise_forces": Entry(_of_x(F.pairwise_forces), density=True, matrix=True),
    "matrix_entropy": Entry(
        _of_x(F.matrix_entropy, alpha=2), (), torchitl.MatrixEntropyLoss, None, _x, matrix=True
    ),
    **{
        name: Entry(partial(getattr(F, name), alpha=peers.ALPHA), matrix=True)
        for name in (
            "matrix_joint_entropy",
            "matrix_conditional_entropy",
            "matrix_mutual_information",
        )
    },
    "matrix_total_correlation": Entry(
        lambda x, y, s: F.matrix_total_correlation([x, y], s, alpha=peers.ALPHA), matrix=True
    ),
    # The other functions of Gram matrices are parts of this one.
    "gram_mutual_information": Entry(
        _of_grams(partial(F.gram_mutual_information, alpha=peers.ALPHA)), matrix=True
    ),
}
