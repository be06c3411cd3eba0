"""What all rules do before and after their own work."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchitl._core.inputs import as_floats, as_points, batch_shape, result_dtype, with_batch
from torchitl._core.weights import as_weights
from torchitl.kernels.operations.rms_width import LEAST_WIDTH

_SHRINK = 4  # exact, and then no difference of finite samples overflows


def detached_points(x: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The shrunk samples as (..., N, d) floats, and which of them are no padding, (..., N)."""
    points, shares = with_weights(as_floats(as_points("x", x).detach())[0] / _SHRINK, weights)
    return points, None if shares is None else shares != 0


def with_weights(points: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The points and their checked weights, which sum to 1, with equal batch axes."""
    if weights is None:
        return points, None
    shares = as_weights("weights", weights, points)
    batch = batch_shape({"x": points.shape[:-2], "weights": shares.shape[:-1]})
    return with_batch(points, batch, 2), with_batch(shares, batch, 1)


def search_each_set(
    search: Callable[[Tensor], Any], points: Tensor, present: Tensor | None
) -> Tensor:
    """Apply a search to each finite (N, d) set, without its padding: (..., 1, d)."""
    widths = points.new_full((*points.shape[:-2], 1, points.shape[-1]), math.nan)
    for index in itertools.product(*map(range, points.shape[:-2])):
        kept = points[index] if present is None else points[index][present[index]]
        if len(kept) and all(bound.isfinite() for bound in kept.aminmax()):
            widths[index] = search(kept)
    return widths


def as_width(width: Tensor, x: Tensor) -> Tensor:
    """Finish a (..., 1, 1) or (..., 1, d) width of the shrunk samples `x`.

    A constant column has no scale, so it takes the widest column's. A constant set takes the
    least width, so that total collapse has the lowest entropy.
    """
    shape = width.shape[:-2] if x.ndim == 1 and width.ndim == 2 else width.shape
    width = (width * _SHRINK).to(result_dtype(x))
    if width.shape[-1] > 1:
        width = torch.where(width == 0, width.amax(-1, keepdim=True), width)
    limits = torch.finfo(width.dtype)
    width = width.masked_fill(width == 0, LEAST_WIDTH[width.dtype])
    return width.clamp(limits.tiny, limits.max).reshape(shape)
