"""Entropies, divergences and mutual informations as modules. Each returns its measure, so
subtract it from a loss to maximise it.

They default to the `robust_rms` rule, whose width is differentiated with the measure.
With `global_batch=True` they train on the samples of all ranks; see docs/distributed.md.
"""

from torch import Tensor

from torchitl import distributed, functional
from torchitl._core.inputs import as_alpha
from torchitl.distributed.exchange import gather_each
from torchitl.functional._sigma import Sigma
from torchitl.nn._global_batch import gather_paired, gather_two_sets
from torchitl.nn.base import KernelLoss


class EntropyLoss(KernelLoss):
    """The `functional.renyi_entropy` of samples; by default the quadratic entropy.

    Shape:
        x is (N,), (N, d) or (..., N, d), and the result is (...).

    Example:
        >>> EntropyLoss(1.0)(torch.tensor([0.0, 0.5, 3.0]))
        tensor(1.7564)
    """

    sigma: Sigma

    def __init__(
        self,
        sigma: Sigma = "robust_rms",
        *,
        alpha: float = 2.0,
        leave_one_out: bool = False,
        global_batch: bool = False,
    ) -> None:
        super().__init__(global_batch)
        self._register_width("sigma", sigma)
        self.alpha, self.leave_one_out = as_alpha(alpha), leave_one_out

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        if self._spans_ranks():
            if self.alpha == 2 and weights is None and not self.leave_one_out:
                return distributed.quadratic_entropy(x, self.sigma)
            x, weights = gather_each({"x": x, "weights": weights}, {"weights": -1})
        return functional.renyi_entropy(
            x, self.sigma, alpha=self.alpha, weights=weights, leave_one_out=self.leave_one_out
        )


class CSDivergenceLoss(KernelLoss):
    """The `functional.cs_divergence` between two sets of samples.

    Shape:
        x is (..., N, d) and y is (..., M, d), or (N,) and (M,). The result is (...).

    Example:
        >>> CSDivergenceLoss(1.0)(torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0]))
        tensor(0.0988)
    """

    sigma: Sigma

    def __init__(self, sigma: Sigma = "robust_rms", *, global_batch: bool = False) -> None:
        super().__init__(global_batch)
        self._register_width("sigma", sigma)

    def forward(
        self, x: Tensor, y: Tensor, weights_x: Tensor | None = None, weights_y: Tensor | None = None
    ) -> Tensor:
        if self._spans_ranks():
            if weights_x is None and weights_y is None:
                return distributed.cs_divergence(x, y, self.sigma)
            x, y, weights_x, weights_y = gather_two_sets(x, y, weights_x, weights_y)
        return functional.cs_divergence(x, y, self.sigma, weights_x=weights_x, weights_y=weights_y)


class MutualInformationLoss(KernelLoss):
    """The `functional.cs_mutual_information` of two variables, or of samples and class labels.

    Shape:
        x and y are (N,), (N, d) or (..., N, d), each with its own d; labels are (..., N). The
        result is (...).

    Example:
        >>> information = MutualInformationLoss(1.0, discrete_y=True)
        >>> information(torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0, 0, 1]))
        tensor(0.3559)
    """

    sigma: Sigma
    sigma_y: Sigma | None

    def __init__(
        self,
        sigma: Sigma = "robust_rms",
        *,
        sigma_y: Sigma | None = None,
        discrete_y: bool = False,
        global_batch: bool = False,
    ) -> None:
        super().__init__(global_batch)
        self._register_width("sigma", sigma)
        self._register_width("sigma_y", sigma_y, optional=True)
        self.discrete_y = discrete_y

    def forward(self, x: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
        if self._spans_ranks():
            x, y, weights = gather_paired(x, y, weights, discrete_y=self.discrete_y)
        return functional.cs_mutual_information(
            x, y, self.sigma, sigma_y=self.sigma_y, discrete_y=self.discrete_y, weights=weights
        )


class MatrixEntropyLoss(KernelLoss):
    """The `functional.matrix_entropy` of samples; by default of order 2, which needs no matrix.

    Shape:
        x is (N,), (N, d) or (..., N, d), and the result is (...).

    Example:
        >>> MatrixEntropyLoss(1.0, alpha=1)(torch.tensor([0.0, 0.5, 3.0]))
        tensor(0.7847)
    """

    sigma: Sigma

    def __init__(
        self, sigma: Sigma = "robust_rms", *, alpha: float = 2.0, global_batch: bool = False
    ) -> None:
        super().__init__(global_batch)
        self._register_width("sigma", sigma)
        self.alpha = as_alpha(alpha)

    def forward(self, x: Tensor) -> Tensor:
        if self._spans_ranks():
            (x,) = gather_each({"x": x})
        return functional.matrix_entropy(x, self.sigma, alpha=self.alpha)
