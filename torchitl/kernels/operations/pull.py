"""The first moment as a differentiable quantity of its own: the gradient of the field."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchitl._core.autograd import vjp
from torchitl._core.devices import can_read, widest_float
from torchitl._core.inputs import with_batch
from torchitl.kernels.backends import use_backend
from torchitl.kernels.by_rows import Run, by_rows, can_go_by_rows
from torchitl.kernels.engine import Operation
from torchitl.kernels.interface import Backend, Result, Wanted, map_tensors
from torchitl.kernels.operations.broadcast import against_shared, has_other_batch, width_for
from torchitl.kernels.operations.shared import log_channel_fields
from torchitl.kernels.pairs import Moments, Need, Pairs, Width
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
    if y is not None and has_other_batch(x, y):
        return against_shared(lambda rows: kernel_pull(rows, y, sigma, weights, log_scale), x, y)
    if isinstance(log_scale, Tensor):
        log_scale = with_batch(log_scale, x.shape[:-2], 0)
    return _pull(Pull(x, y, width_for(x, sigma), weights, log_scale))


class Pull(NamedTuple):
    """The arguments of `kernel_pull`."""

    x: Tensor
    y: Tensor | None
    sigma: Width
    weights: Tensor | None
    log_scale: Tensor | float

    def pairs(self) -> Pairs:
        """No sample pulls on itself."""
        return Pairs(self.x, self.y, self.sigma, self.weights, leave_one_out=self.y is None)

    def columns(self) -> Tensor:
        return self.x if self.y is None else self.y

    def from_moments(self, moments: Moments) -> Tensor:
        x, _, sigma, weights, log_scale = self
        zeroth, first, _, shift = moments
        assert first is not None
        if shift is None:
            shift = torch.zeros_like(zeroth, dtype=widest_float(x.device))
        exponent = shift + (log_scale[..., None] if isinstance(log_scale, Tensor) else log_scale)
        scale = exponent.exp().clamp(max=torch.finfo(shift.dtype).max)  # 0 times inf is NaN
        count = self.columns().shape[-2] if weights is None else 1
        return (first * scale[..., None] / (-count * sigma)).to(x.dtype)


def _reference(pull: Pull) -> Tensor:
    if not can_go_by_rows() or tiled.is_small(pull.x, pull.y):
        return _value(tiled.differentiable_moments, pull)
    return by_rows(_pull, pull, _runs)


def _value(moments: Any, pull: Pull) -> Tensor:
    return pull.from_moments(moments(pull.pairs(), _NEED))


def _runs(pull: Pull) -> list[Run]:
    runs = tiled.differentiable_runs(pull.pairs(), products=False)
    return [(rows, functools.partial(_value, moments)) for rows, moments in runs]


def _with_pullback(pull: Pull, wanted: Wanted, backend: Backend) -> Result:
    """The gradients need mixed second moments, which no back end has."""

    def pullback(grad: Tensor) -> Mapping[str, Tensor]:
        if _fields_are_exact(pull):
            wide = map_tensors(Tensor.double, pull)
            with use_backend(backend.name):
                gradients = vjp(_through_fields, wide, wanted)[1](grad.double())
            # A sample with no other beside it has a field of 0, and that has no logarithm.
            if all(each.isfinite().all() for each in gradients.values()):
                return gradients
        totals: dict[str, Any] = dict.fromkeys(wanted, 0)
        for rows, value in _runs(pull):  # for linear memory
            parts = vjp(value, pull, wanted)[1](grad[..., rows, :])
            totals = {name: totals[name] + part for name, part in parts.items()}
        return totals

    return pull.from_moments(backend.moments(pull.pairs(), _NEED)), pullback


def _fields_are_exact(pull: Pull) -> bool:
    if not (can_read(pull.x) and pull.x.numel()):
        return False
    least, greatest = pull.columns().aminmax(dim=-2, keepdim=True)
    return bool(((greatest - least) / pull.sigma).max() < _MAX_EXTENT[pull.x.dtype])


def _through_fields(pull: Pull) -> Tensor:
    """`Σ_j b_j K_ij (y_j - x_i)` is d + 1 fields, with the coordinates among the weights."""
    x, y, sigma, weights, log_scale = pull
    columns = pull.columns()
    origin = (columns.amin(-2, keepdim=True) - sigma).detach()
    masses = torch.cat([torch.ones_like(columns[..., :1]), columns - origin], -1).mT
    masses = masses * (1 / columns.shape[-2] if weights is None else weights[..., None, :])
    totals = masses.sum(-1, keepdim=True)
    logs = log_channel_fields(x, y, sigma, masses / totals, leave_one_out=y is None)
    logs = logs + (log_scale[..., None, None] if isinstance(log_scale, Tensor) else log_scale)
    fields = (logs.exp() * totals).mT
    return (fields[..., 1:] - fields[..., :1] * (x - origin)) / (2 * sigma**2)


_pull = Operation(
    Pull,
    reference=_reference,
    result=lambda pull: pull.x.new_empty(pull.x.shape),
    portable=_with_pullback,
)
