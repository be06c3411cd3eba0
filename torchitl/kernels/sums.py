"""The differentiable kernel sums, with `K_ij = exp(-|x_i - y_j|² / 4σ²)`.

x is (..., N, d) and y is (..., M, d), or None for x itself. Weights are (..., N) and (..., M) and
sum to 1; None is uniform. Batch axes are already equal. The derivative of a kernel sum is another
kernel sum, so a back end is only ever asked for moments.

A logarithm that may be huge is returned in float64, as its rounding would show in the gradient of
whatever is made of it.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl.kernels import backends, thresholds, tiled
from torchitl.kernels.autograd import must_rebuild, needs_gradient, rebuilt_gradients, save, saved
from torchitl.kernels.devices import can_read, is_transformed
from torchitl.kernels.log_sum import LogSum, State
from torchitl.kernels.pairs import Width

_ARGUMENTS = len(LogSum._fields)
_DIFFERENTIABLE = 5  # the first arguments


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
    if plain and backends.backend_for(x) == "numba" and can_read(x) and x.numel():
        if x.requires_grad and torch.is_grad_enabled():
            return _PlainSum.apply(x, sigma)
        return _plain().value_and_gradient(x, sigma, False)[0]
    return _log_sum(x, y, sigma, weights_x, None if y is None else weights_y, False, leave_one_out)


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
    if is_transformed():
        return _differentiable_log_sum(*arguments)
    backend = backends.backend_for(arguments[0])
    small = (
        backend == "numba"
        and not torch.compiler.is_compiling()
        and 0 < arguments[0].numel() <= thresholds.NUMPY_MAX_ELEMENTS
    )
    if needs_gradient(arguments):
        return _ArraySum.apply(*arguments) if small else _TensorSum.apply(*arguments, backend)
    if small:
        return _as_tensor(_array_forward(_as_arrays(arguments), 0)[0])
    return LogSum(*arguments).forward(functools.partial(backends.moments, backend), 0)[0]


def _differentiable_log_sum(*arguments: Any) -> Tensor:
    return LogSum(*arguments).forward(tiled.differentiable_moments, 0)[0]


def _order(ctx: Any) -> int:
    """The highest moment that the wanted gradients need."""
    wanted = ctx.needs_input_grad
    return 2 if wanted[2] else int(wanted[0])


class _TensorSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        job, ctx.backend = LogSum(*arguments[:-1]), arguments[-1]
        value, state = job.forward(functools.partial(backends.moments, ctx.backend), _order(ctx))
        save(ctx, *job, *state)
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values = saved(ctx)
        job, state = LogSum(*values[:_ARGUMENTS]), State(*values[_ARGUMENTS:])
        if must_rebuild(grad):
            return rebuilt_gradients(ctx, _differentiable_log_sum, job, grad)
        backend = functools.partial(backends.moments, ctx.backend)
        return (
            *job.gradients(backend, state, grad, ctx.needs_input_grad[:_DIFFERENTIABLE]),
            None,
            None,
            None,
        )


class _ArraySum(torch.autograd.Function):
    """The same in NumPy, for small sums on the CPU."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        save(ctx, *arguments)
        job = _as_arrays(arguments)
        value, state = _array_forward(job, _order(ctx))
        ctx.arrays = job, state
        return _as_tensor(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if must_rebuild(grad):
            return rebuilt_gradients(ctx, _differentiable_log_sum, saved(ctx), grad)
        ctx.saved_tensors  # noqa: B018  # raises if an input was changed in place
        # Like autograd's own buffers, the arrays must not live as long as a kept loss does.
        arrays, ctx.arrays = ctx.arrays, None
        job = arrays[0] if arrays else _as_arrays(saved(ctx))
        state = arrays[1] if arrays else _array_forward(job, _order(ctx))[1]
        wanted = ctx.needs_input_grad[:_DIFFERENTIABLE]
        with np.errstate(all="ignore"):
            gradients = job.gradients(backends.load("numba"), state, grad.numpy(force=True), wanted)
        return *[None if each is None else torch.from_numpy(each) for each in gradients], None, None


class _PlainSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sigma: float) -> Tensor:
        value, gradient = _plain().value_and_gradient(x, sigma, True)
        ctx.save_for_backward(x, gradient)
        ctx.sigma = sigma
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():
            job = LogSum(x, None, ctx.sigma, None, None, per_row=False, leave_one_out=False)
            return rebuilt_gradients(ctx, _differentiable_log_sum, job, grad)
        return gradient * (grad[..., None, None] if grad.ndim else grad), None


@functools.cache
def _plain() -> ModuleType:
    return importlib.import_module("torchitl.kernels.cpu.plain")


def _as_arrays(arguments: Any) -> LogSum:
    return LogSum._make(
        [each.numpy(force=True) if isinstance(each, Tensor) else each for each in arguments]
    )


def _array_forward(job: LogSum, order: int) -> tuple[Any, State]:
    with np.errstate(all="ignore"):  # NaN and inf pass silently, as in torch
        return job.forward(backends.load("numba"), order)


def _as_tensor(value: Any) -> Tensor:
    return torch.from_numpy(np.asarray(value))
