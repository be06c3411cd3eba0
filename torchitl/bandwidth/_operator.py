"""To compilers and `vmap` a rule is one operator, inside which it may read values and sizes."""

import importlib
from typing import Any

import torch
from torch import Tensor

from torchitl._core.autograd import batch_first
from torchitl._core.devices import can_read, is_tracing, is_transformed
from torchitl._core.inputs import as_floats, as_points
from torchitl._core.operators import define_operator
from torchitl.bandwidth._shared import as_width, detached_points
from torchitl.kernels.backends import choice
from torchitl.kernels.engine import from_backend
from torchitl.kernels.operations.rule_width import RuleWidth


def quick_width(rule: str, x: Tensor, weights: Tensor | None) -> Tensor | None:
    """The finished width of plain samples, if the back end has a fast form of the rule."""
    if weights is not None or not (isinstance(x, Tensor) and x.is_floating_point() and can_read(x)):
        return None
    (points,) = as_floats(as_points("x", x).detach())
    found = from_backend(RuleWidth(points, None, rule, None, None), (), choice.name, x.device)
    return found and (found[0].view(()) if x.ndim == 1 else found[0])


def apply_rule(module: str, x: Tensor, weights: Tensor | None, per_dimension: bool) -> Tensor:
    """The finished `width_of(points, present)` of a module. See `detached_points`."""
    points, present = detached_points(x, weights)
    if is_tracing() or is_transformed():
        width = torch.ops.torchitl.bandwidth(module, points, present)
    else:
        width = importlib.import_module(module).width_of(points, present)
    return as_width(width if per_dimension else width[..., :1], x)


def _operator(module: str, points: Tensor, present: Tensor | None) -> Tensor:
    width = importlib.import_module(module).width_of(points, present)
    return _operator_shapes(module, points, present).copy_(width)


def _operator_shapes(module: str, points: Tensor, present: Tensor | None) -> Tensor:
    return points.new_empty((*points.shape[:-2], 1, points.shape[-1]))


def _batched_operator(
    info: Any, axes: tuple[int | None, ...], module: str, *tensors: Tensor | None
) -> tuple[Tensor, int]:
    moved = batch_first(info.batch_size, axes[1:], tensors)
    return torch.ops.torchitl.bandwidth(module, *moved), 0


define_operator(
    "bandwidth",
    "(str module, Tensor points, Tensor? present) -> Tensor",
    _operator,
    _operator_shapes,
)
torch.library.register_vmap("torchitl::bandwidth", _batched_operator)
