"""The differentiable kernel sums, with `K_ij = exp(-|x_i - y_j|² / 4σ²)`.

x is (..., N, d) and y is (..., M, d), or None for x itself. Weights are (..., N) and (..., M) and
sum to 1; None is uniform. A set's weights have its batch axes. Those of x and y may differ by
broadcasting, and those of σ broadcast to both.

A logarithm that may be huge is returned in float64, as its rounding would show in the gradient of
whatever is made of it.
"""

import functools
import math
from typing import Any

import numpy as np
from torch import Tensor

from torchitl._core.devices import can_read, device_kind, widest_float
from torchitl.kernels.by_rows import Run, by_rows, can_go_by_rows
from torchitl.kernels.engine import Operation
from torchitl.kernels.means import log_mean_exp
from torchitl.kernels.operations.broadcast import against_shared, has_other_batch, width_for
from torchitl.kernels.operations.log_sum import FieldSlope, LogSum, TotalSlope, from_moments
from torchitl.kernels.pairs import Pairs, Width
from torchitl.kernels.torch import tiled

NEAR_ONE = -0.02  # a logarithm of which float32 still holds five digits


def log_mean_kernel(
    x: Tensor,
    y: Tensor | None,
    sigma: Width,
    weights_x: Tensor | None = None,
    weights_y: Tensor | None = None,
    leave_one_out: bool = False,
) -> Tensor:
    """`log Σ_ij a_i b_j K_ij`, (...). Where y is None, `weights_x` serves for both."""
    if y is not None and has_other_batch(x, y):
        if math.prod(x.shape[:-2]) < math.prod(y.shape[:-2]):  # the shared set is the columns
            x, y, weights_x, weights_y = y, x, weights_y, weights_x
        return log_mean_exp(log_kernel_field(x, y, sigma, weights_y), weights_x)
    sigma, column_weights = width_for(x, sigma), None if y is None else weights_y
    return _log_sum(LogSum(x, y, sigma, weights_x, column_weights, leave_one_out=leave_one_out))


def log_mean_kernel_near_one(x: Tensor, sigma: Width) -> Tensor:
    """`log_mean_kernel` of a set with itself, for measures that vanish as the kernel widens.

    float32 holds it to 1e-7, however near 0 it is. There float64 takes over, and on a device it
    always does, as looking would mean waiting.
    """
    can_widen = x.dtype != widest_float(x.device)
    if not (can_widen and device_kind(x) == "gpu"):
        value = log_mean_kernel(x, None, sigma)
        readable = can_widen and can_read(value)
        if not (readable and np.count_nonzero(value.numpy(force=True) > NEAR_ONE)):
            return value
    wide = sigma.double() if isinstance(sigma, Tensor) else sigma
    return log_mean_kernel(x.double(), None, wide).float()


def log_kernel_field(
    x: Tensor,
    y: Tensor | None,
    sigma: Width,
    weights: Tensor | None = None,
    leave_one_out: bool = False,
) -> Tensor:
    """`log Σ_j b_j K_ij`, (..., N)."""
    if y is not None and has_other_batch(x, y):
        return against_shared(lambda rows: log_kernel_field(rows, y, sigma, weights), x, y)
    sigma = width_for(x, sigma)
    return _log_sum(
        LogSum(x, y, sigma, column_weights=weights, per_row=True, leave_one_out=leave_one_out)
    )


def _reference(log_sum: LogSum) -> Tensor:
    x, y, _, row_weights, column_weights, per_row, _ = log_sum
    if not can_go_by_rows() or tiled.is_small(x, y):
        return _value(tiled.differentiable_moments, log_sum)
    if per_row:
        return by_rows(_log_sum, log_sum, _runs, slope=FieldSlope)
    weights = row_weights if y is None else column_weights
    field = log_sum._replace(row_weights=None, column_weights=weights, per_row=True)
    return log_mean_exp(_reference(field), row_weights).to(_empty_result(log_sum).dtype)


def _value(moments: Any, log_sum: LogSum) -> Tensor:
    return from_moments(log_sum, (), moments)[0]


def _runs(field: LogSum) -> list[Run]:
    runs = tiled.differentiable_runs(Pairs(field.x, field.y, field.sigma), products=True)
    return [(rows, functools.partial(_value, moments)) for rows, moments in runs]


def _empty_result(log_sum: LogSum) -> Tensor:
    x = log_sum.x
    dtype = widest_float(x.device) if log_sum.may_underflow() else x.dtype
    return x.new_empty(x.shape[:-1] if log_sum.per_row else x.shape[:-2], dtype=dtype)


_log_sum = Operation(
    LogSum,
    reference=_reference,
    result=_empty_result,
    portable=lambda log_sum, wanted, backend: from_moments(log_sum, wanted, backend.moments),
    per_set=lambda log_sum: not log_sum.per_row,
    slope=TotalSlope,
)
