"""Means of numbers that are held as logarithms."""

import math

import torch
from torch import Tensor

from torchitl.kernels.pairs import MAX_EXPONENT


def log_power_mean(logs: Tensor, *, power: float, weights: Tensor | None = None) -> Tensor:
    """`log (Σ weights · values^power)^(1/power)` along the last axis, continuous in `power`.

    Every Rényi measure is such a mean, with `power = α - 1`. The weights sum to 1.
    """
    if power == 0:
        return weighted_mean(logs, weights)
    if power == math.inf:
        return _present(logs, weights).amax(-1)
    if power == 1:
        return log_mean_exp(logs, weights)
    scaled = logs * power
    wide = logs.dtype == torch.float64 and (weights is None or weights.dtype == torch.float64)
    if abs(power) >= (0.005 if wide else 0.5):
        return log_mean_exp(scaled, weights) / power
    # Dividing by a small power magnifies any rounding, so the rough mean is corrected by a term
    # that is exact near 0. It cannot lie outside the range of its values.
    fixed = scaled.detach()
    rough = log_mean_exp(fixed, weights).detach()
    rough = rough.clamp(-_present(-fixed, weights).amax(-1), _present(fixed, weights).amax(-1))
    excess = (scaled - rough[..., None]).clamp(max=MAX_EXPONENT).expm1()
    return (rough + weighted_mean(excess, weights).log1p()) / power


def sum_of_others(values: Tensor) -> Tensor:
    """The total along the last axis less each entry, without cancellation."""
    before = torch.nn.functional.pad(values[..., :-1], (1, 0)).cumsum(-1)
    after = torch.nn.functional.pad(values.flip(-1)[..., :-1], (1, 0)).cumsum(-1)
    return before + after.flip(-1)


def weighted_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    return values.mean(-1) if weights is None else (values * weights).sum(-1)


def _present(values: Tensor, weights: Tensor | None) -> Tensor:
    return values if weights is None else values.where(weights != 0, -math.inf)


def log_mean_exp(logs: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        if torch.compiler.is_compiling():  # the logarithm of a number would fix the size
            return logs.logsumexp(-1) - logs.new_full((), logs.shape[-1]).log()
        return logs.logsumexp(-1) - math.log(logs.shape[-1])
    peak = _present(logs.detach(), weights).amax(-1)
    return (
        weighted_mean((logs - peak[..., None]).clamp(max=MAX_EXPONENT).exp(), weights).log() + peak
    )
