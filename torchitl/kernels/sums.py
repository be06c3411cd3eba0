"""The differentiable kernel sums, with `K_ij = exp(-|x_i - y_j|² / 4σ²)`.

x is (..., N, d) and y is (..., M, d), or None for x itself. Weights are (..., N) and (..., M) and
sum to 1; None is uniform. Batch axes are already equal. The derivative of a kernel sum is another
kernel sum, so a back end is only ever asked for moments.

A logarithm that may be huge is returned in float64, as its rounding would show in the gradient of
whatever is made of it.
"""

import functools
import importlib
import math
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchitl.kernels import backends, tiled
from torchitl.kernels.autograd import needs_gradient, rebuilt_gradients, save, saved
from torchitl.kernels.devices import is_transformed
from torchitl.kernels.pairs import MAX_EXPONENT, Moments, Need, Pairs, Width


def log_mean_kernel(
    x: Tensor,
    y: Tensor | None,
    sigma: Width,
    weights_x: Tensor | None = None,
    weights_y: Tensor | None = None,
    leave_one_out: bool = False,
) -> Tensor:
    """`log Σ_ij a_i b_j K_ij`, (...). Where y is None, `weights_x` serves for both."""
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


class _Sum(NamedTuple):
    """The arguments of a logarithmic sum."""

    x: Tensor
    y: Tensor | None
    sigma: Width
    row_weights: Tensor | None
    column_weights: Tensor | None
    per_row: bool
    leave_one_out: bool

    @property
    def symmetric(self) -> bool:
        return self.y is None and not self.per_row

    @property
    def plain(self) -> bool:
        x, y, sigma, row_weights, _, per_row, leave_one_out = self
        return (
            y is None
            and row_weights is None
            and type(sigma) is float
            and not (per_row or leave_one_out)
            and x.numel() > 0
        )

    def request(self, order: int) -> tuple[Pairs, Need]:
        x, y, sigma, row_weights, column_weights, per_row, leave_one_out = self
        weights = row_weights if self.symmetric else column_weights
        # A row's own term keeps its sum away from 0, unless that term is absent or weighs nothing.
        logs = y is not None or leave_one_out or (per_row and weights is not None)
        rows = per_row or (logs and row_weights is not None)
        return Pairs(x, y, sigma, weights, None, leave_one_out), Need(order, rows, logs)

    def reduce(self, moments: Moments) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The logarithm; and the sum, its shift and each row's factor in it, for the gradient."""
        x, y, _, row_weights, column_weights, per_row, _ = self
        total, _, _, shift = moments
        factors = None
        if not per_row:
            if shift is not None:
                present = shift if row_weights is None else shift.where(row_weights != 0, -math.inf)
                peak = present.amax(-1)
                factors = (shift - peak[..., None]).clamp(max=MAX_EXPONENT).exp().to(x.dtype)
                total, shift = total * factors, peak
            total = (total if row_weights is None else total * row_weights).sum(-1)
        uniform_columns = (row_weights if self.symmetric else column_weights) is None
        count = (x if y is None else y).shape[-2] if uniform_columns else 1
        count *= x.shape[-2] if row_weights is None and not per_row else 1
        value = (total / count).log()
        return value if shift is None else value + shift, total, shift, factors


def _log_sum(*arguments: Any) -> Tensor:
    if is_transformed():
        return _differentiable_log_sum(*arguments)
    backend = backends.backend_for(arguments[0])
    job = _Sum(*arguments)
    if backend == "numba" and job.plain and not torch.compiler.is_compiling():
        if job.x.requires_grad and torch.is_grad_enabled():
            return _PlainLogSum.apply(job.x, job.sigma)  # type: ignore[no-any-return]
        return _cpu().plain_log_sum(job.x, job.sigma, False)[0]  # type: ignore[no-any-return]
    if needs_gradient(arguments):
        return _LogSum.apply(*arguments, backend)  # type: ignore[no-any-return]
    return job.reduce(backends.moments(backend, *job.request(0)))[0]


def _differentiable_log_sum(*arguments: Any) -> Tensor:
    job = _Sum(*arguments)
    return job.reduce(tiled.differentiable_moments(*job.request(0)))[0]


@functools.cache
def _cpu() -> ModuleType:
    return importlib.import_module("torchitl.kernels.cpu.backend")


class _PlainLogSum(torch.autograd.Function):
    """The commonest sum. On a few hundred points, each torch operation costs as much as it does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sigma: float) -> Tensor:
        value, gradient = _cpu().plain_log_sum(x, sigma, True)
        ctx.save_for_backward(x, gradient)
        ctx.sigma = sigma
        return value  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():
            arguments = (x, ctx.sigma)
            return rebuilt_gradients(
                ctx, lambda x, sigma: log_mean_kernel(x, None, sigma), arguments, grad
            )
        return gradient * (grad[..., None, None] if grad.ndim else grad), None


class _LogSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        job, ctx.backend = _Sum(*arguments[:-1]), arguments[-1]
        wants_x, _, wants_sigma, *_ = ctx.needs_input_grad
        moments = backends.moments(ctx.backend, *job.request(2 if wants_sigma else int(wants_x)))
        value, *reduced = job.reduce(moments)
        save(ctx, *job, *moments[:3], *reduced)
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *arguments, zeroth, first, second, total, shift, factors = saved(ctx)
        if torch.is_grad_enabled():
            return rebuilt_gradients(ctx, _differentiable_log_sum, arguments, grad)
        job = _Sum(*arguments)
        x, y, sigma, row_weights, column_weights, per_row, leave_one_out = job
        wants_x, wants_y, wants_sigma, wants_rows, wants_columns, *_ = ctx.needs_input_grad
        grad_x = grad_y = grad_sigma = grad_rows = grad_columns = None
        # In a symmetric sum a sample's part as a column equals its part as a row.
        roles = 2 if job.symmetric else 1

        grad = grad if shift is None else grad.to(x.dtype)
        # The gradient is that of Σ_i share_i exp(-shift_i) Σ_j b_j K_ij.
        share = grad / total if per_row else (grad / total)[..., None]
        on_moments = share if factors is None else share * factors
        if wants_rows:
            grad_rows = on_moments * zeroth * roles
        if row_weights is not None:
            share, on_moments = share * row_weights, on_moments * row_weights
        if wants_x:
            grad_x = first * (on_moments[..., None] * (-roles / sigma))
        if wants_sigma:
            spread = (second * on_moments[..., None]).sum(-2, keepdim=True)
            grad_sigma = spread.sum_to_size(sigma.shape) * (2 / sigma)  # type: ignore[union-attr]

        wants_pull = wants_y or (wants_x and y is None and per_row)
        if wants_pull or wants_columns:
            shape = x.shape[:-1]
            offsets = (
                None if shift is None else -(shift if per_row else shift[..., None].expand(shape))
            )
            ends = (x, None) if y is None else (y, x)
            transposed = Pairs(*ends, sigma, share.expand(shape), offsets, leave_one_out)
            columns = backends.moments(ctx.backend, transposed, Need(int(wants_pull), True, False))
            grad_columns = columns.zeroth if wants_columns else None
            if columns.first is not None:
                pull = (
                    columns.first
                    if column_weights is None
                    else columns.first * column_weights[..., None]
                )
                grad_x, grad_y = (
                    (grad_x - pull / sigma, None) if y is None else (grad_x, pull / -sigma)
                )
        return grad_x, grad_y, grad_sigma, grad_rows, grad_columns, None, None, None
