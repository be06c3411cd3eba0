"""The first moment as a differentiable quantity of its own: the gradient of the field."""

from typing import Any

import torch
from torch import Tensor

from torchitl.kernels import backends, tiled
from torchitl.kernels.autograd import needs_gradient, rebuilt_gradients, save, saved
from torchitl.kernels.devices import is_transformed, widest_float
from torchitl.kernels.pairs import Moments, Need, Pairs, Width

_NEED = Need(order=1, rows=True, logs=True)


def kernel_pull(
    x: Tensor, y: Tensor | None, sigma: Width, weights: Tensor | None, log_scale: Tensor | float
) -> Tensor:
    """`exp(log_scale) ∂/∂x_i Σ_j b_j K_ij` for fixed columns, (..., N, d). See `sums`.

    The scale, a number or (...), is taken here because it may overflow where the sum underflows.
    """
    arguments = x, y, sigma, weights, log_scale
    if is_transformed() or (torch.compiler.is_compiling() and needs_gradient(arguments)):
        return _differentiable_pull(*arguments)
    return _Pull.apply(*arguments, backends.backend_for(x))


def _pairs(x: Tensor, y: Tensor | None, sigma: Width, weights: Tensor | None) -> Pairs:
    return Pairs(x, y, sigma, weights, leave_one_out=y is None)  # nothing pulls on itself


def _scaled(pairs: Pairs, moments: Moments, log_scale: Tensor | float) -> Tensor:
    x, y, sigma, weights, *_ = pairs
    zeroth, first, _, shift = moments
    assert first is not None
    if shift is None:
        shift = torch.zeros_like(zeroth, dtype=widest_float(x.device))
    exponent = shift + (log_scale[..., None] if isinstance(log_scale, Tensor) else log_scale)
    scale = exponent.exp().clamp(max=torch.finfo(shift.dtype).max)  # no pull stays no pull
    count = (x if y is None else y).shape[-2] if weights is None else 1
    return (first * scale[..., None] / (-count * sigma)).to(x.dtype)


def _differentiable_pull(*arguments: Any) -> Tensor:
    pairs = _pairs(*arguments[:-1])
    return _scaled(pairs, tiled.differentiable_moments(pairs, _NEED), arguments[-1])


class _Pull(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *sums, log_scale, backend = arguments
        save(ctx, *sums, log_scale)
        pairs = _pairs(*sums)
        return _scaled(pairs, backends.moments(backend, pairs, _NEED), log_scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # This needs mixed second moments, which no back end has. Tiles keep the memory linear.
        arguments = saved(ctx)
        x, y = arguments[:2]
        totals: tuple[Tensor | None, ...] = ()
        for rows in tiled.row_tiles(x, (x if y is None else y).numel()):

            def of_rows(*arguments: Any, rows: slice = rows) -> Tensor:
                pairs = _pairs(*arguments[:-1])
                return _scaled(
                    pairs, tiled.differentiable_moments(pairs, _NEED, rows), arguments[-1]
                )

            parts = rebuilt_gradients(
                ctx, of_rows, arguments, grad.narrow(-2, rows.start, rows.stop - rows.start)
            )
            totals = tuple(
                part if total is None or part is None else total + part
                for total, part in zip(totals or [None] * len(parts), parts, strict=True)
            )
        return totals
