"""The first moment as a differentiable quantity of its own: the gradient of the field."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchitl._core.autograd import must_rebuild, needs_gradient, rebuilt_gradients, save, saved
from torchitl._core.devices import can_read, is_transformed, widest_float
from torchitl.kernels import backends
from torchitl.kernels.pairs import Moments, Need, Pairs, Width
from torchitl.kernels.shared import log_channel_fields
from torchitl.kernels.torch import tiled

_NEED = Need(order=1, rows=True, logs=True)
# In σ. Within it, float64 fields have digits to spare for a gradient of this dtype.
_MAX_EXTENT = {torch.float32: 1e5, torch.float64: 1e2}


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
        save(ctx, arguments[:-1])
        ctx.backend = backend
        pairs = _pairs(*sums)
        return _scaled(pairs, backends.moments(backend, pairs, _NEED), log_scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # This needs mixed second moments, which no back end has.
        arguments = saved(ctx)
        x, y, sigma = arguments[:3]
        if not must_rebuild(grad) and _fields_are_exact(x, y, sigma):
            with torch.enable_grad(), backends.use_backend(ctx.backend):
                found = _gradients_through_fields(arguments, ctx.needs_input_grad, grad)
            # A sample with no other beside it has a field of 0, and that has no logarithm.
            if all(each is None or each.isfinite().all() for each in found):
                return found
        totals: tuple[Tensor | None, ...] = ()
        for rows in tiled.row_tiles(x, (x if y is None else y).numel()):  # for linear memory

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


def _fields_are_exact(x: Tensor, y: Tensor | None, sigma: Width) -> bool:
    if not (can_read(x) and x.numel()):
        return False
    least, greatest = (x if y is None else y).aminmax(dim=-2, keepdim=True)
    return bool(((greatest - least) / sigma).max() < _MAX_EXTENT[x.dtype])


def _gradients_through_fields(
    arguments: list[Any], wanted: Sequence[bool], grad: Tensor
) -> tuple[Tensor | None, ...]:
    """`Σ_j b_j K_ij (y_j - x_i)` is d + 1 fields, with the coordinates among the weights."""
    leaves = [
        each.detach().double().requires_grad_(needed) if isinstance(each, Tensor) else each
        for each, needed in zip(arguments, wanted, strict=False)
    ]
    x, y, sigma, weights, log_scale = leaves
    columns = x if y is None else y
    origin = (columns.amin(-2, keepdim=True) - sigma).detach()
    masses = torch.cat([torch.ones_like(columns[..., :1]), columns - origin], -1).mT
    masses = masses * (1 / columns.shape[-2] if weights is None else weights[..., None, :])
    totals = masses.sum(-1, keepdim=True)
    logs = log_channel_fields(x, y, sigma, masses / totals, y is None)
    logs = logs + (log_scale[..., None, None] if isinstance(log_scale, Tensor) else log_scale)
    fields = (logs.exp() * totals).mT
    pull = (fields[..., 1:] - fields[..., :1] * (x - origin)) / (2 * sigma**2)
    found = iter(
        torch.autograd.grad(
            pull,
            [each for each, needed in zip(leaves, wanted, strict=False) if needed],
            grad.double(),
        )
    )
    return tuple(next(found) if needed else None for needed in wanted)
