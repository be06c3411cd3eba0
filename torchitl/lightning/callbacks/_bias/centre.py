"""The centre of samples that may drift."""

import math

import torch
from torch import Tensor

from torchitl._core.order import median_of_sorted, quartile, sort_values

_SHORTEST_WINDOW = 64
_AGREEMENT = 1.5  # in standard errors


def recent_centre(samples: Tensor, statistic: str, simultaneous: int) -> Tensor:
    """Each column's centre, over the longest window at the end that agrees with all shorter ones.

    A short window is noisy, and a long one lags while the other weights still move the offset.
    This is the rule of intersecting confidence intervals.

    Args:
        samples: (N, K), the newest last.
        statistic: "mean" or "median".
        simultaneous: How many samples came from the same weights, and so cannot drift.
    """
    count = len(samples)
    doublings = max(round(math.log2(count / max(_SHORTEST_WINDOW, simultaneous))), 0)
    sizes = [count >> halvings for halvings in range(doublings, -1, -1)]
    columns = samples.T.contiguous()
    estimates = [_centre_and_error(columns[:, -size:], statistic) for size in sizes]
    centres, errors = (torch.cat(each, 1) for each in zip(*estimates, strict=True))
    low = (centres - _AGREEMENT * errors).cummax(1).values
    high = (centres + _AGREEMENT * errors).cummin(1).values
    longest = ((low <= high).sum(1, keepdim=True) - 1).clamp(min=0)
    return centres.gather(1, longest).squeeze(1)


def _centre_and_error(columns: Tensor, statistic: str) -> tuple[Tensor, Tensor]:
    """The statistic of each row and its standard error, (K, 1)."""
    root = math.sqrt(columns.shape[1])
    if statistic == "mean":
        std, mean = torch.std_mean(columns, 1, correction=0, keepdim=True)
        return mean, std / root
    ordered = sort_values(columns)
    # For normal data the median's standard error is 0.93 interquartile ranges over √n.
    return median_of_sorted(ordered), (quartile(ordered, 3) - quartile(ordered, 1)) / root
