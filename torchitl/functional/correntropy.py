"""Correntropy: the kernel between paired samples."""

import math

import torch
from torch import Tensor

from torchitl._core.inputs import check_flag, paired, result_dtype
from torchitl.functional._joint import check_same_count
from torchitl.functional._means import weighted_mean
from torchitl.functional._parzen import normalised, per_sample
from torchitl.functional._samples import in_one_space, one_set
from torchitl.functional._sigma import Sigma, held_fixed
from torchitl.kernels import Width


def correntropy(
    x: Tensor, y: Tensor, sigma: Sigma, *, centered: bool = False, weights: Tensor | None = None
) -> Tensor:
    """The density of the differences x_i - y_i at 0: a similarity that ignores outliers.

        C = mean_i G(x_i - y_i; σ²)

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        y: The samples that go with them, in the same space.
        sigma: The kernel's standard deviation. A rule sees both sets together.
        centered: Subtract `mean_ij G(x_i - y_j; σ²)`, the value if x and y were independent.
        weights: (..., N), not negative.

    Returns:
        (...), one value per pair of sets.

    Example:
        >>> x, y = torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0])
        >>> correntropy(x, y, 1.0), correntropy(x, y, 1.0, centered=True)
        (tensor(0.3310), tensor(0.1278))
    """
    check_flag("centered", centered)
    # A pair kernel has twice the variance of its window.
    p, q = (
        each._replace(sigma=each.sigma / math.sqrt(2))
        for each in in_one_space({"x": x, "y": y}, sigma, [("weights", weights)] * 2)
    )
    check_same_count({"x": p, "y": q})
    normaliser = p.log_normaliser()
    exponents = _exponents(p.points - q.points, 2 * p.sigma).sum(-1)
    value = weighted_mean(normalised(exponents, per_sample(normaliser)), p.weights)
    return p.result(value - normalised(p.log_cross_potential(q), normaliser) if centered else value)


def correntropy_loss(input: Tensor, target: Tensor, sigma: Sigma) -> Tensor:
    """The maximum correntropy criterion as a loss, from 0 to 1. It is also Welsch's loss.

        loss = 1 - mean exp(-(target - input)² / 2σ²)

    Args:
        input: Predictions, of any shape. The mean is over all elements.
        target: The same shape.
        sigma: Errors of a few times this are ignored. A tensor broadcasts against (..., 1, d),
            and a rule sees the errors.

    Returns:
        A scalar.

    Example:
        >>> correntropy_loss(torch.zeros(2), torch.tensor([0.0, 100.0]), 1.0)
        tensor(0.5000)
    """
    predicted, wanted = paired(input=input, target=target)
    errors = one_set(torch.atleast_1d(wanted - predicted), held_fixed(sigma))
    loss = -_exponents(errors.points, math.sqrt(2) * errors.sigma).expm1().mean()
    return loss.to(result_dtype(input, target))


def _exponents(differences: Tensor, width: Width) -> Tensor:
    """`-(differences / width)²`. An infinite difference gives NaN, not merely a kernel of 0."""
    scaled = differences / width
    return torch.addcmul(differences.detach() * 0, scaled, scaled, value=-1)
