"""Order statistics along the last axis, without gradient and without a host synchronisation."""

from typing import Any

import torch
from torch import Tensor

from torchitl._core.devices import can_read, is_tracing, to_numpy

Values = Any  # a tensor, or an array where NumPy's quicker operations count


def sort_values(values: Tensor) -> Tensor:
    """In ascending order, with NaN last."""
    if can_read(values):  # NumPy sorts in SIMD registers and tracks no indices: 20 times faster
        ordered = to_numpy(values)
        ordered.sort()
        return torch.from_numpy(ordered)
    return values.detach().sort().values


def quartile(ordered: Tensor, quarters: int, count: Tensor | None = None) -> Tensor:
    """The interpolated quartile, (..., 1), of sorted values or of the first `count` (..., 1)."""
    if count is None and is_tracing():  # one graph must serve every size
        count = torch.full((1,), ordered.shape[-1], device=ordered.device)
    if count is None:
        rank, rest = divmod(quarters * (ordered.shape[-1] - 1), 4)
        low = ordered[..., rank : rank + 1]
        return low + (ordered[..., rank + 1 : rank + 2] - low) * (rest / 4) if rest else low
    place = ((count - 1).clamp(min=0) * quarters).expand(*ordered.shape[:-1], 1)
    low, high = ordered.gather(-1, place // 4), ordered.gather(-1, (place + 3) // 4)
    return low.lerp(high, (place % 4).to(ordered.dtype) / 4)


def median_of_sorted(ordered: Tensor, count: Tensor | None = None) -> Tensor:
    return quartile(ordered, 2, count)


def median_of_positive(values: Tensor) -> Tensor:
    """The median of the values above 0, (..., 1), or 0 if there are none."""
    ordered = -sort_values(-values)
    return median_of_sorted(ordered, (ordered > 0).sum(-1, keepdim=True))


def robust_centre(points: Tensor) -> Tensor:
    """The median of a few of the points, (..., 1, d), as one outlier would ruin a mean."""
    # On CUDA, `median` along an axis raises under deterministic algorithms.
    ordered = sort_values(points[..., :: points.shape[-2] // 32 + 1, :].mT)
    return ordered.narrow(-1, ordered.shape[-1] // 2, 1).mT
