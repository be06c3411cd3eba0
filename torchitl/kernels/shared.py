"""Fields that share their distances. Shapes and kernels are as in `sums`."""

from typing import Any

import torch
from torch import Tensor

from torchitl._core.autograd import solved
from torchitl.kernels import backends
from torchitl.kernels.pairs import Width
from torchitl.kernels.sums import log_kernel_field


def log_channel_fields(
    x: Tensor, y: Tensor | None, sigma: Width, weights: Tensor, leave_one_out: bool = False
) -> Tensor:
    """`log_kernel_field` under each of several weights (..., C, M), as (..., C, N)."""
    found = _at_once(x, y, sigma, None, weights, None, leave_one_out)
    return _channels(x, y, sigma, weights, leave_one_out) if found is None else found


def log_joint_fields(
    x: Tensor, y: Tensor, sigma_x: Width, sigma_y: Width, weights: Tensor | None
) -> Tensor | None:
    """The log fields of two paired variables and of both together, (..., 3, N).

    Weights (..., C, N) give (..., 3, C, N). None means that separate sums are no slower, so the
    caller should take only those that it needs.
    """
    return _at_once(x, y, sigma_x, None, weights, sigma_y, False)


def concatenated(variables: list[Tensor], sigmas: list[Width]) -> tuple[Tensor, Width]:
    """A product of Gaussian kernels is one kernel on concatenated coordinates."""
    points = torch.cat(variables, -1)
    if all(isinstance(sigma, float) and sigma == sigmas[0] for sigma in sigmas):
        return points, sigmas[0]
    widths = [
        torch.ones_like(x[..., :1, :]) * sigma for x, sigma in zip(variables, sigmas, strict=True)
    ]
    return points, torch.cat(widths, -1)


def _at_once(*arguments: Any) -> Tensor | None:
    """The arguments are those of `cpu.log_fields.LogFields`."""
    solvers = backends.solvers_for(arguments[0])
    return solved(solvers.log_fields, _one_by_one, *arguments) if solvers else None


def _one_by_one(*arguments: Any) -> Tensor:
    x, y, sigma, _, weights, sigma_y, leave_one_out = arguments
    if sigma_y is None:
        return _channels(x, y, sigma, weights, leave_one_out)
    field = log_kernel_field if weights is None or weights.ndim < x.ndim else _channels
    variables = (x, sigma), (y, sigma_y), concatenated([x, y], [sigma, sigma_y])
    return torch.stack([field(z, None, own, weights, False) for z, own in variables], x.ndim - 2)


def _channels(
    x: Tensor, y: Tensor | None, sigma: Width, weights: Tensor, leave_one_out: bool
) -> Tensor:
    """Each channel as a set of its own."""

    def repeated(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.unsqueeze(-3).expand(*weights.shape[:-1], -1, -1)

    return log_kernel_field(repeated(x), repeated(y), repeated(sigma), weights, leave_one_out)
