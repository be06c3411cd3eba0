"""The squared maximum mean discrepancy as one operation, so that all scales share the distances."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.devices import widest_float
from torchitl.kernels.engine import Operation
from torchitl.kernels.operations.sums import log_mean_kernel
from torchitl.kernels.pairs import Width


class MMD(NamedTuple):
    """`mean k(x, x) + mean k(y, y) - 2 mean k(x, y)`, with shapes as in `sums`.

    k is the mean over the scales s of `exp(-d² / 4(sσ)²)`.
    """

    x: Tensor
    y: Tensor
    sigma: Width
    weights_x: Tensor | None
    weights_y: Tensor | None
    scales: tuple[float, ...]
    unbiased: bool  # the means within a set are over pairs of distinct samples


class MMDSlope(NamedTuple):
    """As `TotalSlope`."""

    mmd: MMD
    along: Mapping[str, Tensor]
    value: Tensor
    gradients: Mapping[str, Tensor]


def distinct_pairs(points: Tensor, weights: Tensor | None) -> Tensor | float:
    """The total weight of the pairs i ≠ j of a set, (...)."""
    if weights is None:
        return 1 - 1 / points.shape[-2]
    wide = weights.to(widest_float(weights.device))
    return wide.sum(-1).square() - wide.square().sum(-1)


def _reference(mmd: MMD) -> Tensor:
    """The scales become a batch axis."""

    def per_scale(values: Tensor | None) -> Tensor:
        return values if values is None else values.expand(len(mmd.scales), *values.shape)  # type: ignore[return-value]

    x, y, a, b = map(per_scale, (mmd.x, mmd.y, mmd.weights_x, mmd.weights_y))
    sigma = mmd.sigma * mmd.scales[0]
    if len(mmd.scales) > 1:
        width = mmd.sigma * mmd.x.new_ones([1] * mmd.x.ndim)
        sigma = torch.stack([width * scale for scale in mmd.scales])
    elif isinstance(sigma, Tensor):
        sigma = sigma[None]
    value = -2 * log_mean_kernel(x, y, sigma, a, b).exp()
    for points, weights in ((x, a), (y, b)):
        within = log_mean_kernel(points, None, sigma, weights, leave_one_out=mmd.unbiased).exp()
        value = value + (within / distinct_pairs(points, weights) if mmd.unbiased else within)
    return value.mean(0).to(x.dtype)


squared_mmd = Operation(
    MMD,
    reference=_reference,
    result=lambda mmd: mmd.x.new_empty(mmd.x.shape[:-2]),
    per_set=lambda mmd: True,
    slope=MMDSlope,
)
