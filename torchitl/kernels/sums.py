"""The differentiable kernel sums, with `K_ij = exp(-|x_i - y_j|² / 4σ²)`.

x is (..., N, d) and y is (..., M, d), or None for x itself. Weights are (..., N) and (..., M) and
sum to 1; None is uniform. Batch axes are already equal. The derivative of a kernel sum is another
kernel sum, so a back end is only ever asked for moments.

A logarithm that may be huge is returned in float64, as its rounding would show in the gradient of
whatever is made of it.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl._core.autograd import (
    must_rebuild,
    needs_gradient,
    rebuilt_gradients,
    save,
    saved,
    solved,
)
from torchitl._core.devices import can_read, is_transformed
from torchitl.kernels import backends
from torchitl.kernels.log_sum import LogSum, State
from torchitl.kernels.pairs import Width
from torchitl.kernels.torch import tiled

NEAR_ONE = -0.02  # a logarithm of which float32 still holds five digits

_ARGUMENTS = len(LogSum._fields)
_NOTHING_WANTED = (False,) * _ARGUMENTS


def log_mean_kernel(
    x: Tensor,
    y: Tensor | None,
    sigma: Width,
    weights_x: Tensor | None = None,
    weights_y: Tensor | None = None,
    leave_one_out: bool = False,
) -> Tensor:
    """`log Σ_ij a_i b_j K_ij`, (...). Where y is None, `weights_x` serves for both."""
    plain = y is None and weights_x is None and not leave_one_out and type(sigma) is float
    if plain and (solvers := backends.solvers_for(x)):
        return solved(solvers.plain_total, _differentiable_plain_total, x, sigma)
    return _log_sum(x, y, sigma, weights_x, None if y is None else weights_y, False, leave_one_out)


def log_mean_kernel_near_one(x: Tensor, sigma: Width) -> Tensor:
    """`log_mean_kernel` of a set with itself, for measures that vanish as the kernel widens.

    float32 holds it to 1e-7, however near 0 it is. Where that can be seen, float64 takes over.
    """
    value = log_mean_kernel(x, None, sigma)
    readable = x.dtype == torch.float32 and can_read(value)
    if readable and np.count_nonzero(value.numpy(force=True) > NEAR_ONE):
        wide = sigma.double() if isinstance(sigma, Tensor) else sigma
        return log_mean_kernel(x.double(), None, wide).float()
    return value


def log_kernel_field(
    x: Tensor,
    y: Tensor | None,
    sigma: Width,
    weights: Tensor | None = None,
    leave_one_out: bool = False,
) -> Tensor:
    """`log Σ_j b_j K_ij`, (..., N)."""
    return _log_sum(x, y, sigma, None, weights, True, leave_one_out)


def _log_sum(*arguments: Any) -> Tensor:
    if solvers := backends.solvers_for(arguments[0]):
        value = solved(solvers.log_sum, _differentiable_log_sum, *arguments)
        if value is not None:
            return value
    if is_transformed():
        return _differentiable_log_sum(*arguments)
    backend = backends.backend_for(arguments[0])
    if needs_gradient(arguments):
        return _Sum.apply(*arguments, backend)
    moments = functools.partial(backends.moments, backend)
    return LogSum(*arguments).forward(moments, _NOTHING_WANTED)[0]


def _differentiable_log_sum(*arguments: Any) -> Tensor:
    """A `LogSum` in operations that every autograd mode can follow."""
    return LogSum(*arguments).forward(tiled.differentiable_moments, _NOTHING_WANTED)[0]


def _differentiable_plain_total(x: Tensor, sigma: float) -> Tensor:
    return _differentiable_log_sum(x, None, sigma, None, None, False, False)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        job, ctx.backend = LogSum(*arguments[:-1]), arguments[-1]
        moments = functools.partial(backends.moments, ctx.backend)
        value, state = job.forward(moments, ctx.needs_input_grad)
        save(ctx, (*job, *state))
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values = saved(ctx)
        job, state = LogSum(*values[:_ARGUMENTS]), State(*values[_ARGUMENTS:])
        if must_rebuild(grad):
            return rebuilt_gradients(ctx, _differentiable_log_sum, job, grad)
        moments = functools.partial(backends.moments, ctx.backend)
        return *job.gradients(moments, state, grad, ctx.needs_input_grad), None, None, None
