"""The pull of each sample on each other, (..., N, N, d)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchitl.kernels.engine import Operation
from torchitl.kernels.pairs import Width


class PairwiseForces(NamedTuple):
    x: Tensor
    sigma: Width
    log_normaliser: Tensor | float  # (...)


def _reference(arguments: PairwiseForces) -> Tensor:
    x, sigma, unit = arguments
    width = sigma[..., None, :] if isinstance(sigma, Tensor) else sigma
    t = (x[..., None, :, :] - x[..., :, None, :]) / (2 * width)
    exponent = (unit[..., None, None] if isinstance(unit, Tensor) else unit) - (t * t).sum(-1)
    # The normaliser may overflow, and a sample must still not pull on itself.
    kernel = exponent.clamp(max=math.log(torch.finfo(t.dtype).max) - 1).exp().to(t.dtype)
    return kernel[..., None] * t / width


forces_of_pairs = Operation(
    PairwiseForces,
    reference=_reference,
    result=lambda each: each.x.new_empty((*each.x.shape[:-1], *each.x.shape[-2:])),
)
