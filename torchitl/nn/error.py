"""Losses on the errors of a prediction."""

import torch
from torch import Tensor

from torchitl import distributed
from torchitl._core.inputs import check_tensor, paired, result_dtype
from torchitl.distributed.exchange import gather_each
from torchitl.functional import correntropy_loss, mee_loss
from torchitl.functional._error_entropy import error_entropy
from torchitl.functional._reduction import Reduction, check_reduction, element_weights
from torchitl.functional._sigma import Sigma, held_fixed
from torchitl.functional.correntropy import welsch_widths
from torchitl.functional.error import checked_settings, per_output
from torchitl.kernels.operations.error_statistics import kept_errors
from torchitl.kernels.operations.mee import ErrorEntropy
from torchitl.nn.base import KernelLoss


class MEELoss(KernelLoss):
    """Minimum error entropy, in place of `nn.MSELoss` with no other change to the program.

    It is not the textbook criterion alone, which `ErrorEntropyLoss` is. To the errors' entropy
    power it adds a Huber term, so that no error is out of reach, and their squared location, so
    that the offset is learned. Its value is in the targets' units, near the RMSE. See
    `functional.mee_loss` for the formula and the arguments.

    Call it as `loss(input, target)` or `loss(input, target, weights)`. With `reduction="none"`,
    masking or weighting the result afterwards trains as `weights` do.

    Like every loss here it takes `global_batch=True`, to train on the samples of all
    `torch.distributed` ranks together; see docs/distributed.md.

    Shape:
        input and target have the same shape, and weights broadcast to it. The result is a scalar,
        or has that shape with `reduction="none"`.

    Example:
        >>> MEELoss()(torch.zeros(4), torch.tensor([0.1, -0.1, 0.0, 0.2]))
        tensor(0.1281)
    """

    sigma: Sigma | None

    def __init__(
        self,
        sigma: Sigma | None = None,
        *,
        width: float = 0.3,
        tail: float = 0.5,
        output_dim: int | None = -1,
        reduction: Reduction = "mean",
        global_batch: bool = False,
    ) -> None:
        super().__init__(global_batch)
        self._register_width("sigma", sigma, optional=True)
        _, self.width, self.tail = checked_settings(sigma, width, tail, output_dim)
        check_reduction(reduction)
        self.output_dim, self.reduction = output_dim, reduction

    def forward(self, input: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
        axis = self.output_dim
        if self._spans_ranks():
            _refuse_unreduced(self.reduction)
            # As rows of outputs, since even the length of a sequence may differ between ranks.
            own = _own_samples(input, target, weights)
            rows = {
                name: per_output(each, axis).T for name, each in own.items() if each is not None
            }
            input, target, weights = gather_each(own | rows)
            axis = -1
        return mee_loss(
            input,
            target,
            self.sigma,
            weights=weights,
            width=self.width,
            tail=self.tail,
            output_dim=axis,
            reduction=self.reduction,
        )


class ErrorEntropyLoss(KernelLoss):
    """The textbook criterion, `quadratic_entropy(target - input, sigma)`.

    It cannot see an offset, and gives up for good on errors beyond the kernel's reach. Prefer
    `MEELoss` unless you need exactly this quantity.

    A sample of weight 0 is left out, even if its target is NaN, and a set without weight gives 0.
    The entropy is that of the d outputs together, so they must share a sample's weight. For gaps
    in single outputs, make each a set of its own: pass `x.mT[..., None]` for every argument.

    Shape:
        input and target are (N,), (N, d) or (..., N, d), and weights broadcast to that shape. The
        result is (...).

    Example:
        >>> ErrorEntropyLoss(1.0)(torch.zeros(3), torch.tensor([0.0, 0.5, 3.0]))
        tensor(1.7564)
    """

    sigma: Sigma

    def __init__(self, sigma: Sigma, *, global_batch: bool = False) -> None:
        super().__init__(global_batch)
        self._register_width("sigma", sigma)

    def forward(self, input: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
        if not self._spans_ranks():
            predicted, wanted = paired(input=input, target=target)
            weights = None if weights is None else element_weights(weights, predicted)
            loss = error_entropy(ErrorEntropy(predicted, wanted, weights, self.sigma))
        elif weights is None:
            predicted, wanted = _paired_share(input, target)
            loss = distributed.quadratic_entropy(wanted - predicted, held_fixed(self.sigma))
        else:
            predicted, wanted = _paired_share(input, target)
            weights = element_weights(weights, predicted)
            errors = kept_errors(predicted, wanted, weights)
            errors, weights = gather_each({"errors": errors, "weights": weights})
            loss = error_entropy(
                ErrorEntropy(torch.zeros_like(errors), errors, weights, self.sigma)
            )
        return loss if loss.dtype == input.dtype else loss.to(result_dtype(input, target))


class CorrentropyLoss(KernelLoss):
    """The maximum correntropy criterion, `1 - mean exp(-e² / 2σ²)` of the errors e.

    Without `sigma`, each output's width follows the median size of its errors, so that most of
    them pull whatever their scale. The loss is then multiplied by it, and has the targets' units.
    Weights and `reduction` are as for `MEELoss`; see `functional.correntropy_loss`.

    Shape:
        input and target have the same shape, and weights broadcast to it. The result is a scalar,
        or has that shape with `reduction="none"`.

    Example:
        >>> CorrentropyLoss(1.0)(torch.zeros(2), torch.tensor([0.0, 100.0]))
        tensor(0.5000)
    """

    sigma: Sigma | None
    reduction: Reduction = "mean"  # for modules that were pickled without one
    default_sigma = staticmethod(welsch_widths)

    def __init__(
        self,
        sigma: Sigma | None = None,
        *,
        reduction: Reduction = "mean",
        global_batch: bool = False,
    ) -> None:
        super().__init__(global_batch)
        self._register_width("sigma", sigma, optional=True)
        check_reduction(reduction)
        self.reduction = reduction

    def forward(self, input: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
        if self._spans_ranks():
            _refuse_unreduced(self.reduction)
            own = _own_samples(input, target, weights)
            input, target, weights = gather_each(own, dict.fromkeys(own, 0))
        return correntropy_loss(
            input, target, self.sigma, weights=weights, reduction=self.reduction
        )


def _refuse_unreduced(reduction: Reduction) -> None:
    if reduction == "none":
        raise ValueError(
            "global_batch=True cannot be combined with reduction='none', as a mask that is applied "
            "afterwards would not reach the other ranks; pass it to the loss as weights"
        )


def _own_samples(input: Tensor, target: Tensor, weights: Tensor | None) -> dict[str, Tensor | None]:
    """This rank's checked arguments, in one shape and dtype."""
    input, target = _paired_share(input, target)
    weights = None if weights is None else element_weights(weights, input)
    return {"input": input, "target": target, "weights": weights}


def _paired_share(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """As `paired`, for one rank's share of a batch, which may be empty."""
    check_tensor("input", input)
    check_tensor("target", target)
    if input.numel() or input.shape != target.shape:
        return paired(input=input, target=target)
    dtype = paired(input=input.new_zeros(1), target=target.new_zeros(1))[0].dtype
    return input.to(dtype), target.to(dtype)
