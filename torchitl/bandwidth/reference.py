"""The width that would be best if the data were normal."""

import math
from typing import Any

import torch
from torch import Tensor

from torchitl._core.order import quartile, sort_values
from torchitl.bandwidth._operator import apply_rule, quick_width
from torchitl.kernels.operations.rule_width import NORMAL_IQR, silverman_factor


def silverman(x: Tensor, *, weights: Tensor | None = None) -> Tensor:
    """Silverman's rule of thumb, for each dimension.

        σ = (4 / (d + 2) N)^(1 / (d + 4)) · min(std, IQR / 1.349)

    The std stands alone where the interquartile range is 0. In many dimensions the rule is too
    narrow to leave a gradient; use `robust_rms` there.

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        weights: (..., N). Samples of weight 0 are ignored.

    Returns:
        (..., 1, d), or a scalar for (N,) samples.

    Example:
        >>> silverman(torch.tensor([0.0, 0.5, 3.0]))
        tensor(0.9455)
    """
    width = quick_width("silverman", x, weights)
    return apply_rule(__name__, x, weights, per_dimension=True) if width is None else width


def width_of(points: Tensor, present: Tensor | None) -> Tensor:
    size: Any = points.shape[-2]
    if present is not None:
        count = present.sum(-1)[..., None, None]
        spread = _spread(sort_values(points.mT.where(present[..., None, :], math.inf)), count)
        size = count.to(points.dtype)
    else:
        spread = _spread(sort_values(points.mT), None)
    return (spread * silverman_factor(size, points.shape[-1])).mT


def _spread(ordered: Tensor, count: Tensor | None) -> Tensor:
    """Of sorted values, or of the first `count`."""
    lower = quartile(ordered, 1, count)
    robust = (quartile(ordered, 3, count) - lower) / NORMAL_IQR
    offsets = ordered - lower
    size: Any = ordered.shape[-1]
    reach = torch.maximum(-offsets[..., :1], quartile(offsets, 4, count))
    if count is not None:
        size, offsets = count, offsets.where(torch.arange(size, device=count.device) < count, 0)
    offsets /= reach + (reach == 0)  # at unit scale, squares neither overflow nor vanish
    squares = (offsets**2).sum(-1, keepdim=True) - offsets.sum(-1, keepdim=True) ** 2 / size
    std = torch.sqrt(squares / (size - 1 + (size == 1))) * reach
    return torch.where(robust > 0, torch.minimum(std, robust), std)
