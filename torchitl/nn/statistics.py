"""MMD and HSIC as modules.

They default to the unbiased forms. The bias of the others grows as batches shrink, and training
would lower it by drawing the features into a few clumps.
"""

from collections.abc import Sequence

from torch import Tensor

from torchitl import functional
from torchitl.functional._sigma import Sigma
from torchitl.functional.statistics import as_scales
from torchitl.nn._global_batch import gather_paired, gather_two_sets
from torchitl.nn.base import KernelLoss

# Each kernel has twice the variance of the one before, as in Long et al.'s adaptation networks.
_SCALES = (0.5, 0.5**0.5, 1.0, 2**0.5, 2.0)


class MMDLoss(KernelLoss):
    """The `functional.mmd` between two sets of samples; by default unbiased, over five scales.

    Shape:
        x is (..., N, d) and y is (..., M, d), or (N,) and (M,). The result is (...). Pass
        feature maps as `x.flatten(1)`.

    Example:
        >>> MMDLoss()(torch.tensor([0.0, 0.5, 3.0]), torch.tensor([4.0, 5.0, 7.0]))
        tensor(0.5946)
    """

    sigma: Sigma

    def __init__(
        self,
        sigma: Sigma = "robust_rms",
        *,
        scales: Sequence[float] = _SCALES,
        unbiased: bool = True,
        global_batch: bool = False,
    ) -> None:
        super().__init__(global_batch)
        self._register_width("sigma", sigma)
        self.scales, self.unbiased = as_scales(scales), unbiased

    def forward(
        self, x: Tensor, y: Tensor, weights_x: Tensor | None = None, weights_y: Tensor | None = None
    ) -> Tensor:
        if self._spans_ranks():
            x, y, weights_x, weights_y = gather_two_sets(x, y, weights_x, weights_y)
        return functional.mmd(
            x,
            y,
            self.sigma,
            scales=self.scales,
            unbiased=self.unbiased,
            weights_x=weights_x,
            weights_y=weights_y,
        )


class HSICLoss(KernelLoss):
    """The `functional.hsic` of two variables, or of samples and class labels; by default unbiased.

    Shape:
        x and y are (N,), (N, d) or (..., N, d), each with its own d; labels are (..., N). The
        result is (...). Pass feature maps as `x.flatten(1)`.

    Example:
        >>> dependence = HSICLoss(discrete_y=True)
        >>> dependence(torch.tensor([0.0, 0.5, 3.0, 4.0]), torch.tensor([0, 0, 1, 1]))
        tensor(0.4904)
    """

    sigma: Sigma
    sigma_y: Sigma | None

    def __init__(
        self,
        sigma: Sigma = "robust_rms",
        *,
        sigma_y: Sigma | None = None,
        unbiased: bool = True,
        discrete_y: bool = False,
        global_batch: bool = False,
    ) -> None:
        super().__init__(global_batch)
        self._register_width("sigma", sigma)
        self._register_width("sigma_y", sigma_y, optional=True)
        self.unbiased, self.discrete_y = unbiased, discrete_y

    def forward(self, x: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
        if self._spans_ranks():
            x, y, weights = gather_paired(x, y, weights, discrete_y=self.discrete_y)
        return functional.hsic(
            x,
            y,
            self.sigma,
            sigma_y=self.sigma_y,
            unbiased=self.unbiased,
            discrete_y=self.discrete_y,
            weights=weights,
        )
