"""The centre of weighted samples that may drift."""

import math

import torch
from torch import Tensor

_SHORTEST_WINDOW = 64
_AGREEMENT = 1.5  # in standard errors


def recent_centre(samples: Tensor, statistic: str, simultaneous: int) -> Tensor:
    """Each column's centre, over the longest window at the end that agrees with all shorter ones.

    A short window is noisy, and a long one lags while training still moves the offset. This is
    the rule of intersecting confidence intervals. `samples` is (N, K, 2), of values and weights,
    the newest last. Any `simultaneous` of them come from one step, and so cannot drift.
    """
    values, weights = samples.permute(2, 1, 0).double()
    doublings = max(round(math.log2(len(samples) / max(_SHORTEST_WINDOW, simultaneous))), 0)
    sizes = [len(samples) >> halvings for halvings in range(doublings, -1, -1)]
    estimates = [_estimate(values[:, -size:], weights[:, -size:], statistic) for size in sizes]
    centres, errors = (torch.cat(each, 1) for each in zip(*estimates, strict=True))
    low = (centres - _AGREEMENT * errors).nan_to_num(-math.inf).cummax(1).values
    high = (centres + _AGREEMENT * errors).nan_to_num(math.inf).cummin(1).values
    return centres.gather(1, (low <= high).sum(1, keepdim=True) - 1).squeeze(1)


def _estimate(values: Tensor, weights: Tensor, statistic: str) -> tuple[Tensor, Tensor]:
    """Each row's statistic and its standard error, (K, 1); NaN for a row without weight."""
    shares = weights / weights.sum(1, keepdim=True)
    if statistic == "mean":
        centre = (shares * values).sum(1, keepdim=True)
        spread = (shares * (values - centre).square()).sum(1, keepdim=True).sqrt()
    else:
        ordered, order = values.sort(1)
        below = shares.gather(1, order).cumsum(1)
        low, centre, high = (
            ordered.gather(1, (below < level).sum(1, keepdim=True)) for level in (0.25, 0.5, 0.75)
        )
        centre, spread = centre + 0 * below[:, :1], high - low  # about 1.25 std, as a median needs
    return centre, spread * shares.norm(dim=1, keepdim=True)
