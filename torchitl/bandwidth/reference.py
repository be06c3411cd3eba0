"""The width that would be best if the data were normal."""

import math

import torch
from torch import Tensor

from torchitl._order import quartile, sort_values
from torchitl.bandwidth._shared import as_width, detached_points

_NORMAL_IQR = 1.349


def silverman(x: Tensor, *, weights: Tensor | None = None) -> Tensor:
    """Silverman's rule of thumb, for each dimension.

        σ = (4 / (d + 2) N)^(1 / (d + 4)) · min(std, IQR / 1.349)

    The std stands alone where the interquartile range is 0. In many dimensions the rule is too
    narrow to leave a gradient; use `median` there.

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        weights: (..., N). Samples of weight 0 are ignored.

    Returns:
        (..., 1, d), or a scalar for (N,) samples.

    Example:
        >>> silverman(torch.tensor([0.0, 0.5, 3.0]))
        tensor(0.9455)
    """
    points, present = detached_points(x, weights)
    columns, dimensions = points.mT, points.shape[-1]
    count = None if present is None else present.sum(-1)[..., None, None]
    if present is not None:
        columns = columns.where(present[..., None, :], math.inf)
    ordered = sort_values(columns)
    lower = quartile(ordered, 1, count)
    robust = (quartile(ordered, 3, count) - lower) / _NORMAL_IQR
    size = points.shape[-2] if count is None else count.to(points.dtype)
    std = _std(ordered - lower, size)
    spread = torch.where(robust > 0, torch.minimum(std, robust), std)
    return as_width((spread * (4 / (dimensions + 2) / size) ** (1 / (dimensions + 4))).mT, x)


def _std(ordered: Tensor, size: Tensor | int) -> Tensor:
    """Of the first `size` values, which include one near 0. Squares are taken at unit scale."""
    if isinstance(size, Tensor):
        ordered = ordered.where(torch.arange(ordered.shape[-1], device=size.device) < size, 0)
    reach = ordered.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(ordered.dtype).tiny)
    unit = ordered / reach
    squares = (unit * unit).sum(-1, keepdim=True) - unit.sum(-1, keepdim=True) ** 2 / size
    return (squares / (size - 1 + (size == 1))).sqrt() * reach
