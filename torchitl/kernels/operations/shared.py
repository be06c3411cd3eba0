"""Fields that share their distances. Shapes and kernels are as in `sums`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchitl._core.order import Values
from torchitl.kernels.engine import Operation
from torchitl.kernels.operations.sums import log_kernel_field
from torchitl.kernels.pairs import Width


class SharedFields(NamedTuple):
    """The arguments of `log_channel_fields` or, with `sigma_y`, of `log_joint_fields`."""

    x: Values
    y: Values | None
    sigma: Values
    column_weights: Values | None
    sigma_y: Values | None = None
    leave_one_out: bool = False


def log_channel_fields(
    x: Tensor, y: Tensor | None, sigma: Width, weights: Tensor, leave_one_out: bool = False
) -> Tensor:
    """`log_kernel_field` under each of several weights (..., C, M), as (..., C, N)."""
    fields = SharedFields(x, y, sigma, weights, leave_one_out=leave_one_out)
    found = _at_once(fields, optional=True)
    return _one_by_one(fields) if found is None else found


def log_joint_fields(
    x: Tensor, y: Tensor, sigma_x: Width, sigma_y: Width, weights: Tensor | None
) -> Tensor | None:
    """The log fields of two paired variables and of both together, (..., 3, N).

    Weights (..., C, N) give (..., 3, C, N). None means that separate sums are no slower, so the
    caller should take only those that it needs.
    """
    return _at_once(SharedFields(x, y, sigma_x, weights, sigma_y), optional=True)


def concatenated(variables: list[Tensor], sigmas: list[Width]) -> tuple[Tensor, Width]:
    """A product of Gaussian kernels is one kernel on concatenated coordinates."""
    points = torch.cat(variables, -1)
    if all(isinstance(sigma, float) and sigma == sigmas[0] for sigma in sigmas):
        return points, sigmas[0]
    widths = [
        torch.ones_like(x[..., :1, :]) * sigma for x, sigma in zip(variables, sigmas, strict=True)
    ]
    return points, torch.cat(widths, -1)


def _one_by_one(fields: SharedFields) -> Tensor:
    x, y, sigma, weights, sigma_y, leave_one_out = fields
    if sigma_y is not None:
        variables = (x, sigma), (y, sigma_y), concatenated([x, y], [sigma, sigma_y])  # type: ignore[list-item]
        each = [_one_by_one(SharedFields(z, None, own, weights)) for z, own in variables]
        return torch.stack(each, x.ndim - 2)
    if weights is None or weights.ndim < x.ndim:
        return log_kernel_field(x, y, sigma, weights, leave_one_out)

    def per_channel(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.unsqueeze(-3).expand(*weights.shape[:-1], -1, -1)

    return log_kernel_field(
        per_channel(x), per_channel(y), per_channel(sigma), weights, leave_one_out
    )


_at_once = Operation(SharedFields, reference=_one_by_one, result=None)
