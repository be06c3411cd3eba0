"""Fast forms for devices, where a small job's time is its number of launches.

They hold the whole N x M matrix from the forward to the backward pass, so that every gradient
comes from the one set of distances. A back end supplies the `Geometry`.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl._core.devices import device_kind, widest_float
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.operations.gram import Exponents
from torchitl.kernels.operations.log_sum import LogSum
from torchitl.kernels.operations.shared import SharedFields
from torchitl.kernels.pairs import Geometry, Pairs

# From the pairs, and whether their exponents will be shifted. None declines.
GeometryOf = Callable[[Pairs, bool], Geometry | None]


def log_sum(geometry_of: GeometryOf, arguments: LogSum, wanted: Wanted) -> Result | None:
    """See `FastForm`."""
    x, y, sigma, row_weights, column_weights, per_row, leave_one_out = arguments
    pairs, in_logs = Pairs(x, y, sigma), arguments.may_underflow()
    if "row_weights" in wanted or "column_weights" in wanted:
        return None
    if not is_small(x, x.shape[-2], (x if y is None else y).shape[-2]):
        return None
    geometry = geometry_of(pairs, in_logs)
    if geometry is None:
        return None
    symmetric = y is None and not per_row
    column_weights = row_weights if symmetric else column_weights
    weights = [] if row_weights is None else [row_weights[..., None]]
    weights += [] if column_weights is None else [column_weights[..., None, :]]

    axes = (-1,) if per_row else (-2, -1)
    terms, peak = geometry.exponents(slice(0, x.shape[-2])), None
    if in_logs:
        # Adding -inf keeps NaN, which filling would hide.
        if leave_one_out:
            terms.diagonal(0, -2, -1).add_(-math.inf)
        for each in weights:
            terms += torch.where(each == 0, -math.inf, 0.0)
        peak = terms.amax(axes, keepdim=True)
        if weights:  # a sample may have no other beside it
            peak.nan_to_num_(neginf=0, nan=math.nan)
        terms = torch.sub(
            terms, peak, out=terms if terms.dtype == x.dtype else x.new_empty(terms.shape)
        )
    terms.exp_()
    for each in weights:
        terms *= each
    total = terms.sum(axes)
    count = 1 if column_weights is not None else terms.shape[-1]
    count *= 1 if per_row or row_weights is not None else terms.shape[-2]
    value = total.div(count).log_()

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        scale = grad.to(x.dtype) / total
        if not per_row:
            return _gradients(geometry, pairs, terms, wanted, scale)
        slopes = terms.mul_(scale[..., None])
        return _gradients(geometry, pairs, _symmetrised(slopes) if y is None else slopes, wanted)

    if peak is None:
        return value, pullback
    return peak.view(total.shape).to(widest_float(x.device)) + value, pullback


def joint_fields(geometry_of: GeometryOf, fields: SharedFields, wanted: Wanted) -> Result | None:
    """See `FastForm`. It takes two variables without weights."""
    x, y, sigma, weights, sigma_y, _ = fields
    if sigma_y is None or y is None or weights is not None:
        return None
    if not is_small(x, x.shape[-2], x.shape[-2]):
        return None
    of_x, of_y = Pairs(x, None, sigma), Pairs(y, None, sigma_y)
    geometry_x, geometry_y = geometry_of(of_x, False), geometry_of(of_y, False)
    if geometry_x is None or geometry_y is None:
        return None
    rows = slice(0, x.shape[-2])
    kernel_x, kernel_y = geometry_x.exponents(rows).exp_(), geometry_y.exponents(rows).exp_()
    kernel_both = kernel_x * kernel_y
    totals = torch.stack([each.sum(-1) for each in (kernel_x, kernel_y, kernel_both)], -2)

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        by_x, by_y, by_both = (grad / totals)[..., None].unbind(-3)
        shared = kernel_both.mul_(by_both)
        gradients: dict[str, Tensor] = {}
        for geometry, pairs, kernel, own, names in [
            (geometry_x, of_x, kernel_x, by_x, {"x": "x", "sigma": "sigma"}),
            (geometry_y, of_y, kernel_y, by_y, {"x": "y", "sigma": "sigma_y"}),
        ]:
            if roles := [role for role, name in names.items() if name in wanted]:
                slopes = _symmetrised(torch.addcmul(shared, kernel, own, out=kernel))
                found = _gradients(geometry, pairs, slopes, roles)
                gradients |= {names[role]: found[role] for role in roles}
        return gradients

    return totals.div(x.shape[-2]).log_(), pullback


def exponents(geometry_of: GeometryOf, arguments: Exponents, wanted: Wanted) -> Result | None:
    """See `FastForm`."""
    x, sigma = arguments
    pairs = Pairs(x, None, sigma)
    # Float32 products would be too coarse for eigenvalues.
    suits = device_kind(x) == "gpu" and x.dtype == torch.float64 and x.numel()
    geometry = geometry_of(pairs, False) if suits else None
    if geometry is None:
        return None
    return geometry.exponents(slice(0, x.shape[-2])), (
        lambda grad: _gradients(geometry, pairs, _symmetrised(grad), wanted)
    )


def is_small(x: Tensor, rows: int, columns: int) -> bool:
    """Whether to keep a matrix of this size for each set of x."""
    pairs = math.prod(x.shape[:-2]) * rows * columns
    return 0 < pairs <= thresholds.WHOLE_MATRIX_MAX_PAIRS[device_kind(x)]


def _symmetrised(slopes: Tensor) -> Tensor:
    return torch.lerp(slopes, slopes.mT, 0.5, out=slopes.new_empty(slopes.shape))


def _gradients(
    geometry: Geometry, pairs: Pairs, slopes: Tensor, wanted: Wanted, scale: Tensor | None = None
) -> dict[str, Tensor]:
    """From the gradient by the exponents, `scale * slopes`. It is symmetric if y is None."""
    sigma, rows, gradients = pairs.sigma, slice(0, slopes.shape[-2]), {}
    # A point of a symmetric sum is a row and a column.
    roles = 2 if pairs.y is None else 1
    factor = (-roles if scale is None else scale[..., None, None] * -roles) / sigma
    if "x" in wanted or "sigma" in wanted:
        first, *second = geometry.moments(slopes, rows, 2 if "sigma" in wanted else 1)
        if "x" in wanted:
            gradients["x"] = first.mul_(factor)
        if isinstance(sigma, Tensor) and second:
            gradients["sigma"] = second[0].sum_to_size(sigma.shape).mul_(factor).mul_(-2 / roles)
    if "y" in wanted:
        gradients["y"] = geometry.moments(slopes, rows, 1, transposed=True)[0].mul_(factor)
    return gradients
