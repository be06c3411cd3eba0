"""The width under which the other samples explain each sample best."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchitl._core.devices import widest_float
from torchitl.bandwidth._operator import apply_rule
from torchitl.bandwidth._shared import search_each_set
from torchitl.bandwidth.distance import median
from torchitl.kernels import log_kernel_field

_OUTLIER_LOG_FIELD = -16.0  # at the median rule's width: four median distances from all others
_MAX_HALVINGS = 60


def cross_validation(x: Tensor, *, weights: Tensor | None = None) -> Tensor:
    """The width with the best leave-one-out likelihood.

        σ = argmax mean_i log mean_j G(x_i - x_j; σ²),   over j ≠ i

    With ties this score grows without bound as σ falls to 0, so its widest peak is taken; if it
    has none, a sample's ties are left out with it. Samples that lie more than about four median
    distances from all others are not scored, or a single one would set the width.
    It costs 15 to 35 kernel sums, and waits for the device.

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        weights: (..., N). Samples of weight 0 are ignored.

    Returns:
        (..., 1, 1), or a scalar for (N,) samples.

    Example:
        >>> cross_validation(torch.tensor([0.0, 2.0]))
        tensor(2.000...)
    """
    return apply_rule(__name__, x, weights, per_dimension=False)


def width_of(points: Tensor, present: Tensor | None) -> Tensor:
    return search_each_set(_search, points, present)


def _search(points: Tensor) -> Tensor | float:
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

    def score(octaves: float, with_ties: bool = False) -> float:
        fields = log_fields(start * 2**octaves / math.sqrt(2))
        if with_ties:
            fields = fields.logaddexp(((counts - 1) / len(points)).log().to(fields))
        return float((fields * scored).sum()) - points.shape[1] * octaves * math.log(2)

    peak = _first_peak(score, 2, 1, _MAX_HALVINGS) or 0.0
    if tied:  # leaving a whole bin of rounded data out asks for a wider kernel than the data does
        peak = _first_peak(functools.partial(score, with_ties=True), peak + 0.5, 0.5, 9) or peak
    return min(start * 2**peak, torch.finfo(points.dtype).max)


def _distinct_rows(points: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.unique(dim=0)` compares rows one by one, which is a hundred times slower."""
    rows = np.ascontiguousarray(points.numpy(force=True) + 0.0)  # the sum turns -0 into 0
    keys = rows[:, 0] if rows.shape[1] == 1 else rows.view(f"V{rows[0].nbytes}")[:, 0]
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    order = np.argsort(first)  # the order of the bytes would depend on the unit
    return points[first[order]], torch.as_tensor(counts[order], device=points.device)


def _first_peak(
    score: Callable[[float], float], start: float, stride: float, steps: int
) -> float | None:
    """Step down until the score falls, and then fit parabolas. None if it never does."""
    peak, best = start, score(start)
    for _ in range(steps):
        if (lower := score(peak - stride)) < best:
            break
        peak, best = peak - stride, lower
    else:
        return None
    for step in (stride / 2, stride / 10, stride / 50):
        below, middle, above = (score(peak + side * step) for side in (-1, 0, 1))
        if (bend := 2 * middle - below - above) > 0:
            peak += max(-stride, min(stride, step * (above - below) / (2 * bend)))
    return peak
