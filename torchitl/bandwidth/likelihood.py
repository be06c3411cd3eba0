"""The width under which the other samples explain each sample best."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchitl.bandwidth._search import search_each_set
from torchitl.bandwidth._shared import as_width
from torchitl.bandwidth.distance import median
from torchitl.kernels import log_kernel_field
from torchitl.kernels.devices import widest_float

_OUTLIER_LOG_FIELD = -16.0  # at the median rule's width: four median distances from all others
_MAX_HALVINGS = 60


def cross_validation(x: Tensor, *, weights: Tensor | None = None) -> Tensor:
    """The width with the best leave-one-out likelihood.

        σ = argmax mean_i log mean_j G(x_i - x_j; σ²),   over j with x_j ≠ x_i

    A sample's ties are left out with it, or the width would collapse to 0. Samples that lie more
    than about four median distances from all others are not scored, or one would set the width.
    It costs about 20 kernel sums, and waits for the device.

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        weights: (..., N). Samples of weight 0 are ignored.

    Returns:
        (..., 1, 1), or a scalar for (N,) samples.

    Example:
        >>> cross_validation(torch.tensor([0.0, 2.0]))
        tensor(2.000...)
    """
    return as_width(search_each_set(__name__, x, weights)[..., :1], x)


def search(points: Tensor) -> Tensor | float:
    distinct, counts = _distinct_rows(points)
    if len(distinct) < 2:
        return 0.0
    start = median(distinct).item()
    shares = (counts / counts.sum()).to(points.dtype)
    tied = len(distinct) < len(points)

    def log_fields(sigma: float) -> Tensor:
        fields = log_kernel_field(
            distinct, None, sigma, shares if tied else None, leave_one_out=True
        )
        return fields.to(widest_float(points.device))

    scored = counts * (log_fields(start) + math.log(len(points)) > _OUTLIER_LOG_FIELD)
    scored = scored / scored.sum()

    def score(octaves: float) -> float:
        fields = log_fields(start * 2**octaves / math.sqrt(2))
        return float((fields * scored).sum()) - points.shape[1] * octaves * math.log(2)

    return start * 2 ** _best(score)


def _distinct_rows(points: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.unique(dim=0)` compares rows one by one, which is a hundred times slower."""
    rows = np.ascontiguousarray(points.numpy(force=True) + 0.0)  # the sum turns -0 into 0
    keys = rows[:, 0] if rows.shape[1] == 1 else rows.view(f"V{rows[0].nbytes}")[:, 0]
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    order = np.argsort(first)  # the order of the bytes would depend on the unit
    return points[first[order]], torch.as_tensor(counts[order], device=points.device)


def _best(score: Callable[[float], float]) -> float:
    """Step down by octaves until the score has fallen twice, then fit parabolas."""
    scores = {2: score(2)}
    best = 2
    for octaves in range(1, -_MAX_HALVINGS, -1):
        scores[octaves] = score(octaves)
        best = octaves if scores[octaves] > scores[best] else best
        if best - octaves == 2:
            break
    peak = float(best)
    for step in (0.5, 0.1, 0.02):
        below, middle, above = (score(peak + side * step) for side in (-1, 0, 1))
        if (bend := 2 * middle - below - above) > 0:
            peak += max(-1, min(1, step * (above - below) / (2 * bend)))
    return peak
