"""Losses on the errors of a prediction."""

from typing import Literal

from torch import Tensor

from torchitl import distributed
from torchitl._core.inputs import check_tensor, paired, result_dtype
from torchitl._core.order import median_of_positive
from torchitl.distributed.exchange import gather_each
from torchitl.functional import correntropy_loss, mee_loss, quadratic_entropy
from torchitl.functional._sigma import Sigma, held_fixed
from torchitl.functional.error import checked_settings, per_output
from torchitl.kernels.mee import MAD_TO_STD
from torchitl.nn.base import KernelLoss

_WELSCH_WIDTH = 2.11  # standard deviations; it keeps 95% of the MSE's efficiency on normal errors


class MEELoss(KernelLoss):
    """Minimum error entropy, in place of `nn.MSELoss` with no other change to the program.

    It is not the textbook criterion alone, which `ErrorEntropyLoss` is. To the errors' entropy
    power it adds a Huber term, so that no error is out of reach, and their squared location, so
    that the offset is learned. See `functional.mee_loss` for the formula and the arguments.

    `reduction="sum"` multiplies it by the number of elements, as with `nn.MSELoss`. There is no
    `"none"`: an entropy belongs to the errors together, and no sample has a loss of its own.

    Like every loss here it takes `global_batch=True`, to train on the samples of all
    `torch.distributed` ranks together; see docs/distributed.md.

    Shape:
        input and target have the same shape, and the result is a scalar.

    Example:
        >>> MEELoss()(torch.zeros(4), torch.tensor([0.1, -0.1, 0.0, 0.2]))
        tensor(0.0155)
    """

    sigma: Sigma | None

    def __init__(
        self,
        sigma: Sigma | None = None,
        *,
        width: float = 0.3,
        tail: float = 0.5,
        output_dim: int | None = -1,
        reduction: Literal["mean", "sum"] = "mean",
        global_batch: bool = False,
    ) -> None:
        super().__init__(global_batch)
        self._register_width("sigma", sigma, optional=True)
        _, self.width, self.tail = checked_settings(sigma, width, tail, output_dim)
        _check_reduction(reduction)
        self.output_dim, self.reduction = output_dim, reduction

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        axis = self.output_dim
        if self._spans_ranks():
            # As rows of outputs, since even the length of a sequence may differ between ranks.
            rows = [per_output(each, axis).T for each in _paired_share(input, target)]
            input, target = gather_each({"input": rows[0], "target": rows[1]})
            axis = -1
        loss = mee_loss(
            input, target, self.sigma, width=self.width, tail=self.tail, output_dim=axis
        )
        _check_reduction(self.reduction)  # some libraries set it on a finished loss
        return loss * input.numel() if self.reduction == "sum" else loss


class ErrorEntropyLoss(KernelLoss):
    """The textbook criterion, `quadratic_entropy(target - input, sigma)`.

    It cannot see an offset, and gives up for good on errors beyond the kernel's reach. Prefer
    `MEELoss` unless you need exactly this quantity.

    Shape:
        input and target are (N,), (N, d) or (..., N, d), and the result is (...).

    Example:
        >>> ErrorEntropyLoss(1.0)(torch.zeros(3), torch.tensor([0.0, 0.5, 3.0]))
        tensor(1.7564)
    """

    sigma: Sigma

    def __init__(self, sigma: Sigma, *, global_batch: bool = False) -> None:
        super().__init__(global_batch)
        self._register_width("sigma", sigma)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if self._spans_ranks():
            predicted, wanted = _paired_share(input, target)
            entropy = distributed.quadratic_entropy(wanted - predicted, held_fixed(self.sigma))
        else:
            predicted, wanted = paired(input=input, target=target)
            entropy = quadratic_entropy(wanted - predicted, held_fixed(self.sigma))
        return entropy.to(result_dtype(input, target))


class CorrentropyLoss(KernelLoss):
    """The maximum correntropy criterion, `1 - mean exp(-e² / 2σ²)` of the errors e.

    Without `sigma`, each output's width follows the median size of its errors, so that most of
    them pull whatever their scale. The value then says little about progress; log the MAE for that.

    Shape:
        input and target have the same shape, and the result is a scalar.

    Example:
        >>> CorrentropyLoss(1.0)(torch.zeros(2), torch.tensor([0.0, 100.0]))
        tensor(0.5000)
    """

    sigma: Sigma | None

    def __init__(self, sigma: Sigma | None = None, *, global_batch: bool = False) -> None:
        super().__init__(global_batch)
        self._register_width("sigma", sigma, optional=True)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if self._spans_ranks():
            input, target = _paired_share(input, target)
            own = {"input": input, "target": target}
            input, target = gather_each(own, dict.fromkeys(own, 0))
        sigma = self.default_sigma if self.sigma is None else self.sigma
        return correntropy_loss(input, target, sigma)

    @staticmethod
    def default_sigma(errors: Tensor) -> Tensor:
        """Unlike a bandwidth rule it measures from 0, so an offset stays within reach."""
        sizes = median_of_positive(errors.abs().flatten(0, -2).mT).mT
        return (_WELSCH_WIDTH * MAD_TO_STD * sizes).masked_fill(sizes == 0, 1)


def _check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum"):
        raise ValueError(
            f"reduction must be 'mean' or 'sum', got {reduction!r}. MEELoss compares the errors "
            "with each other, so no sample has a loss of its own; to leave samples out, call it "
            "as loss(input[mask], target[mask])"
        )


def _paired_share(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """As `paired`, for one rank's share of a batch, which may be empty."""
    check_tensor("input", input)
    check_tensor("target", target)
    if input.numel() or input.shape != target.shape:
        return paired(input=input, target=target)
    dtype = paired(input=input.new_zeros(1), target=target.new_zeros(1))[0].dtype
    return input.to(dtype), target.to(dtype)
