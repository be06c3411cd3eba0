"""From the weights that users pass in to weights that sum to 1."""

import math

import numpy as np
import torch
from torch import Tensor

from torchitl._core.devices import can_read, numpy_view
from torchitl._core.inputs import check_device, check_tensor, result_dtype

# The gradient by a weight of 0, or a tiny one, may pass float32's range. A softmax would make that
# NaN, so it is capped.
MAX_FLOAT32_GRADIENT = 1e36

# Gradients divide by a product of two weights. Smaller ones need float64, or else count as 0.
LEAST_WEIGHT = {torch.float32: 1e-15, torch.float64: 1e-140}


def as_weights(name: str, weights: Tensor, points: Tensor) -> Tensor:
    """Weights that sum to 1, in the dtype of the points, or in float64 if some are extreme."""
    check_tensor(name, weights)
    check_device(name, weights, "its samples", points)
    if weights.shape[-1:] != points.shape[-2:-1]:
        raise ValueError(
            f"{name} must be shaped (..., {points.shape[-2]}), one per sample, "
            f"got {tuple(weights.shape)}"
        )
    weights, dtype = weights.to(result_dtype(weights, points)), points.dtype
    if not (can_read(weights) and weights.numel()):
        total = weights.sum(-1, keepdim=True)
        valid = (weights.amin(-1, keepdim=True) >= 0) & (total > 0) & (total < math.inf)
        return _without_tiny(weights / total.where(valid, math.nan), dtype)
    if _checked_least(name, weights) >= LEAST_WEIGHT[dtype]:
        return (weights / weights.sum(-1, keepdim=True)).to(dtype)
    wide = weights.double()
    if wide.requires_grad and weights.dtype == torch.float32:
        wide.register_hook(_cap_gradient)
    return _without_tiny(wide / wide.sum(-1, keepdim=True), torch.float64)


def _checked_least(name: str, weights: Tensor) -> float:
    """A lower bound of the positive weights, raw or normalised, and of 1 over their total."""
    values = numpy_view(weights)
    least, total = float(values.min()), float(values.max()) * values.shape[-1]
    if not (least >= 0 and total < math.inf and (least or values.any(-1).all())):
        raise ValueError(
            f"{name} must be finite, not negative, and not all 0 in any set, "
            f"got values from {least:g} to {values.max():g}"
        )
    least = least or float(values.min(where=values > 0, initial=np.inf))
    return min(least, 1) / max(total, 1)


def _without_tiny(weights: Tensor, dtype: torch.dtype) -> Tensor:
    return (weights * ((weights >= LEAST_WEIGHT[dtype]) | (weights == 0))).to(dtype)


def _cap_gradient(gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    return gradient.clamp(-MAX_FLOAT32_GRADIENT, MAX_FLOAT32_GRADIENT)
