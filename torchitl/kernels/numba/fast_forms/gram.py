"""Kernel matrices in float64."""

import math

import numpy as np
import torch
from torch import Tensor

from torchitl._core.devices import numpy_view
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Declined, as_array, as_widths
from torchitl.kernels.numba.matrices.kernels import gaussian
from torchitl.kernels.numba.matrices.padded import (
    inner_products,
    is_mostly_padding,
    symmetrise,
    zeros,
)
from torchitl.kernels.operations.gram import MAX_NORM_FOR_PRODUCT, Gram
from torchitl.kernels.operations.inner_products import InnerProducts, pullback_to


def gram(arguments: Gram, wanted: Wanted) -> Result | None:
    """It declines points that are not finite."""
    x, sigma, result = arguments
    if not x.numel() or is_mostly_padding(math.prod(x.shape[:-2]), x.shape[-2]):
        return None
    points, count = as_array(x, (-1, *x.shape[-2:]), keep=False), x.shape[-2]
    sets, kind = len(points), points.dtype
    try:
        grams = gaussian(points, as_widths(sigma, sets), 2, MAX_NORM_FOR_PRODUCT[result])
    except Declined:
        return None

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        slopes, by_points = zeros(sets, count, count), np.empty((sets, *x.shape[-2:]), kind)
        np.multiply(numpy_view(grad).reshape(-1, count, count), 0.5, out=slopes[:, :count, :count])
        symmetrise(slopes)
        by_widths = torch.from_numpy(grams.pullback(slopes, by_points))
        found = {"x": torch.from_numpy(by_points).view(x.shape)}
        if isinstance(sigma, Tensor):
            found["sigma"] = by_widths.view(*x.shape[:-2], 1, -1).sum_to_size(sigma.shape)
        return found

    matrix = np.ascontiguousarray(grams.entries[:, :count, :count])
    return torch.from_numpy(matrix.reshape(*x.shape[:-1], count)), pullback


def linear_gram(arguments: InnerProducts, wanted: Wanted) -> Result | None:
    """It computes one triangle, and mirrors it."""
    rows = arguments.rows
    if not rows.numel() or is_mostly_padding(math.prod(rows.shape[:-2]), rows.shape[-2]):
        return None
    points, (count, dimensions) = numpy_view(rows), rows.shape[-2:]
    if rows.dtype == torch.float32:
        with np.errstate(all="ignore"):  # NumPy sees the symmetry
            return torch.from_numpy(points @ points.mT), pullback_to(rows)
    products = inner_products(points.reshape(-1, count, dimensions), count, dimensions)
    matrix = products[:, :count, :count].copy()
    return torch.from_numpy(matrix.reshape(*rows.shape[:-1], count)), pullback_to(rows)
