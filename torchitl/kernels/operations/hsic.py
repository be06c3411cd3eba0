"""The Hilbert-Schmidt independence criterion as one operation.

With K and L the kernels of x and y, and means over the indices under the product of their weights:

    HSIC = mean K_ij L_ij + mean K_ij L_qr - 2 mean K_ij L_iq

The unbiased form takes them over quadruples of distinct indices only.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.devices import widest_float
from torchitl.kernels.engine import Operation
from torchitl.kernels.operations.shared import concatenated
from torchitl.kernels.operations.sums import log_kernel_field, log_mean_kernel
from torchitl.kernels.pairs import Width

# Classes are laid this many σ apart on an axis, where the kernel between them is e^-256.
CLASS_DISTANCE = 32
# A variable's HSIC with itself is a difference of terms of about 1. Below this it is rounding.
LEAST_HSIC = {torch.float32: 1e-6, torch.float64: 1e-13}


class HSIC(NamedTuple):
    """Shapes are as in `sums`."""

    x: Tensor
    y: Tensor
    sigma: Width
    sigma_y: Width
    weights: Tensor | None
    unbiased: bool


class CKA(NamedTuple):
    """The cosine that three HSIC values make. Without widths, the kernels are linear."""

    x: Tensor
    y: Tensor
    sigma: Width | None
    sigma_y: Width | None
    weights: Tensor | None
    unbiased: bool


def coefficients(count: int, unbiased: bool) -> tuple[float, float, float]:
    """Without weights, `HSIC = a Σ h_i + b Σ f_i Σ g_i - 2c Σ f_i g_i`.

    f, g and h are the row sums of K, L and K ∘ L over N, without their diagonals if `unbiased`.
    """
    if not unbiased:
        return 1 / count, 1 / count**2, 1 / count
    c = count / (count - 2) / (count - 3)
    return 1 / (count - 3), c / (count - 1), c


def _reference(hsic: HSIC) -> Tensor:
    x, y, sigma, sigma_y, weights, unbiased = hsic
    if unbiased and weights is not None:
        return _weighted_reference(hsic, weights).to(x.dtype)
    both, sigma_both = concatenated([x, y], [sigma, sigma_y])
    f = log_kernel_field(x, None, sigma, weights, leave_one_out=unbiased).exp()
    g = log_kernel_field(y, None, sigma_y, weights, leave_one_out=unbiased).exp()
    joint = log_mean_kernel(both, None, sigma_both, weights, leave_one_out=unbiased).exp()
    if weights is not None:
        apart = (weights * f).sum(-1) * (weights * g).sum(-1)
        return (joint + apart - 2 * (weights * f * g).sum(-1)).to(x.dtype)
    count = x.shape[-2]
    a, b, c = coefficients(count, unbiased)
    return (a * count * joint + b * f.sum(-1) * g.sum(-1) - 2 * c * (f * g).sum(-1)).to(x.dtype)


def _weighted_reference(hsic: HSIC, weights: Tensor) -> Tensor:
    """The unbiased form cancels heavily under uneven weights, so it is worked in float64."""
    wide = widest_float(weights.device)
    x, y, w = hsic.x.to(wide), hsic.y.to(wide), weights.to(wide)
    sigma, sigma_y = (
        each.to(wide) if isinstance(each, Tensor) else each for each in (hsic.sigma, hsic.sigma_y)
    )
    w = w / w.sum(-1, keepdim=True)
    both, sigma_both = concatenated([x, y], [sigma, sigma_y])
    variables = (x, sigma), (y, sigma_y), (both, sigma_both)

    def row_sums(under: Tensor) -> list[Tensor]:
        total = under.sum(-1, keepdim=True)
        return [
            log_kernel_field(points, None, width, under / total, leave_one_out=True).exp() * total
            for points, width in variables
        ]

    return weighted_unbiased(w, row_sums(w), row_sums(w * w))


def weighted_unbiased(w: Tensor, sums: Sequence[Tensor], square_sums: Sequence[Tensor]) -> Tensor:
    """The mean of `K_ij (L_ij + L_qr - 2 L_iq)` over distinct indices, by inclusion and exclusion.

    The weights w sum to 1. `sums` are `Σ_j w_j` of K, L and K ∘ L over j ≠ i, and `square_sums`
    are the same under w².
    """
    (f, g, h), (f2, g2, h2), w2 = sums, square_sums, w * w
    p2, p3, p4 = ((w**power).sum(-1, keepdim=True) for power in (2, 3, 4))
    joint = w * h * (1 - p2 - 2 * w) + 2 * w2 * h2
    crossed = 2 * w * (f * g * (1 + w) - f2 * g - f * g2)
    apart = (w * f).sum(-1) * (w * g).sum(-1)
    quadruples = 1 - 6 * p2 + 3 * p2**2 + 8 * p3 - 6 * p4
    return ((joint - crossed).sum(-1) + apart) / quadruples[..., 0]


independence_criterion = Operation(
    HSIC,
    reference=_reference,
    result=lambda hsic: hsic.x.new_empty(hsic.x.shape[:-2]),
    per_set=lambda hsic: True,
)
