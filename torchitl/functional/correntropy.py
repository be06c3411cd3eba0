"""Correntropy: the kernel between paired samples."""

import math
from typing import Any

import torch
from torch import Tensor

from torchitl._core.inputs import check_flag, paired, result_dtype
from torchitl.functional._at_once import at_once
from torchitl.functional._estimates import in_one_space
from torchitl.functional._joint import check_same_count
from torchitl.functional._parzen import normalised, per_sample
from torchitl.functional._reduction import (
    Reduction,
    Unreduced,
    check_reduction,
    element_weights,
    is_ready_width,
    reduced,
    sample_weights,
    summed,
)
from torchitl.functional._sigma import Sigma, checked_sigma, is_fixed_number, resolve_sigma
from torchitl.kernels import Width
from torchitl.kernels.engine import Operation
from torchitl.kernels.means import weighted_mean
from torchitl.kernels.operations.correntropy import WIDTH_PER_MEDIAN, Correntropy, CorrentropyOfEach
from torchitl.kernels.operations.error_statistics import (
    as_shares,
    kept_errors,
    median_size,
    per_set,
)
from torchitl.kernels.operations.public import OfPartners


@at_once(OfPartners)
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
    normaliser = p.log_density_unit(instead="correntropy_loss, which has no such factor")
    exponents = _exponents(p.points - q.points, 2 * p.sigma).sum(-1)
    value = weighted_mean(normalised(exponents, per_sample(normaliser)), p.weights)
    return p.result(value - normalised(p.log_cross_potential(q), normaliser) if centered else value)


def correntropy_loss(
    input: Tensor,
    target: Tensor,
    sigma: Sigma | None = None,
    *,
    weights: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The maximum correntropy criterion as a loss. It is also Welsch's loss.

        loss = 1 - mean exp(-(target - input)² / 2σ²)

    Without `sigma`, each output's σ follows the median size of its errors, and its loss is
    multiplied by that σ. The value then has the targets' units, and no element pulls harder than
    under the L1 loss, however small a batch's errors happen to be.

    Args:
        input: Predictions, of any shape. The mean is over all elements.
        target: The same shape.
        sigma: Errors of a few times this are ignored. A tensor broadcasts against (..., 1, d),
            and a rule sees the errors.
        weights: Not negative, or boolean, and broadcast to the input's shape. An element of
            weight 0 is left out, even if its target is NaN.
        reduction: "sum" multiplies the mean by the number of elements, or by their total weight.
            "none" gives each element's loss, which may be masked and weighted afterwards.

    Returns:
        A scalar. With "none", a tensor in the input's shape that has this mean.

    Example:
        >>> correntropy_loss(torch.zeros(2), torch.tensor([0.0, 100.0]), 1.0)
        tensor(0.5000)
    """
    predicted, wanted = paired(input=input, target=target)
    check_reduction(reduction)
    sigma = None if sigma is None else checked_sigma("sigma", sigma)
    if isinstance(sigma, Tensor) and (
        is_fixed_number(sigma)
        or not is_ready_width(sigma, predicted, input.shape[-1] if input.ndim > 1 else 1)
    ):
        sigma = resolve_sigma("sigma", sigma, [_as_samples(predicted.detach())], [None])
    weights = None if weights is None else element_weights(weights, predicted)
    arguments = Correntropy(predicted, wanted, weights, sigma)
    if reduction == "none":
        loss = _unreduced(arguments, separable=isinstance(sigma, (float, Tensor)))
    else:
        by_name = weights is None and type(sigma) is str
        loss = _mean(arguments) if by_name else reduced(_prepared, arguments)
        loss = summed(loss, input, weights) if reduction == "sum" else loss
    return loss if loss.dtype == input.dtype else loss.to(result_dtype(input, target))


def welsch_widths(errors: Tensor, weights: Tensor | None = None) -> Tensor:
    """The default σ, (1, d), for errors and weights shaped (..., N, d).

    Unlike a bandwidth rule it measures from 0, so an offset stays within reach.
    """
    shares = None
    if weights is not None:
        errors, shares = errors.where(weights != 0, 0), as_shares(weights.to(errors))
        shares = shares.flatten(0, -2).mT
    sizes = median_size(errors.flatten(0, -2).mT, shares).mT
    return (WIDTH_PER_MEDIAN * sizes).masked_fill(sizes == 0, 1)


class UnreducedCorrentropy(Correntropy):
    """The same arguments, for a loss in the input's shape."""


def _as_samples(values: Tensor) -> Tensor:
    return values if values.ndim > 1 else values.reshape(-1, 1)


def _prepared(arguments: Correntropy) -> tuple[Operation[Any], Correntropy]:
    """See `Prepare`."""
    input, target, weights, sigma = arguments
    if isinstance(sigma, str) or callable(sigma):
        errors, shares = kept_errors(input.detach(), target.detach(), weights), None
        if weights is not None:
            # A rule asks only which samples are there.
            present = sample_weights(
                _as_samples(weights != 0).to(errors.dtype),
                "leave out whole samples, as a rule for sigma sees all outputs together; "
                "the default sigma and a fixed one allow any gaps",
            )
            shares = per_set(present)[0]
        sigma = resolve_sigma("sigma", sigma, [_as_samples(errors)], [shares])
    return _mean, Correntropy(input, target, weights, sigma)


def _reference(arguments: Correntropy) -> Tensor:
    if isinstance(arguments.sigma, str):
        return reduced(_prepared, arguments)
    losses, weights = _reference_of_each(arguments), arguments.weights
    return losses.mean() if weights is None else (losses * as_shares(weights)).sum()


def _reference_of_each(arguments: Correntropy) -> Tensor:
    input, target, weights, sigma = arguments
    errors, width = _as_samples(kept_errors(input, target, weights)), sigma
    if sigma is None:
        width = welsch_widths(errors, None if weights is None else _as_samples(weights))
    elif isinstance(sigma, float) and torch.compiler.is_compiling():
        width = resolve_sigma("sigma", sigma, [errors], [None])
    losses = -_exponents(errors, math.sqrt(2) * width).expm1()
    losses = losses * width if sigma is None else losses
    return losses if input.ndim > 1 else losses.reshape(losses.shape[:-2] + input.shape)


_mean = Operation(Correntropy, reference=_reference, result=None)
_of_each = Operation(CorrentropyOfEach, reference=_reference_of_each, result=None)
_unreduced = Unreduced(
    UnreducedCorrentropy, _prepared, lambda each: _of_each(CorrentropyOfEach(*_prepared(each)[1]))
)


def _exponents(differences: Tensor, width: Width) -> Tensor:
    """`-(differences / width)²`. An infinite difference gives NaN, not merely a kernel of 0."""
    scaled = differences / width
    return torch.addcmul(differences.detach() * 0, scaled, scaled, value=-1)
