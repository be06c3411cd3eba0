"""The width of two sets, without its gradient where one is far from a target that has none.

There the set could lower a divergence by spreading out, which widens the kernel, and would never
arrive.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.devices import can_read
from torchitl._core.private import is_tracing
from torchitl.kernels.engine import Operation
from torchitl.kernels.interface import Backend, Result, Wanted
from torchitl.kernels.operations.rms_width import rms_width

MAX_WIDENING = 1.25  # of the pooled width over the target's own, while it is differentiated


class SharedWidth(NamedTuple):
    width: Tensor  # (..., 1, 1) or (..., 1, d)
    pooled: Tensor  # the `rms_width` of both sets
    x: Tensor
    y: Tensor
    weights_x: Tensor | None
    weights_y: Tensor | None

    def is_near(self, target_is_y: bool) -> Tensor:
        target, weights = (self.y, self.weights_y) if target_is_y else (self.x, self.weights_x)
        own = rms_width(target, None if weights is None else weights.detach())
        return self.pooled <= MAX_WIDENING * own


def held_far_from_target(shared: SharedWidth) -> Tensor:
    """`shared.width`, which is a constant to autograd where a set is far from its target."""
    # A compiled graph is guarded on which set has a gradient. Others learn it in the backward pass.
    if is_tracing() and (torch.compiler.is_exporting() or not torch.compiler.is_compiling()):
        return _shared_width(shared)
    return _reference(shared)


def _reference(shared: SharedWidth) -> Tensor:
    width, _, x, y, *_ = shared
    if x.requires_grad == y.requires_grad:
        return width
    near = shared.is_near(target_is_y=x.requires_grad)
    return width if can_read(near) and near.all() else width.where(near, width.detach())


def _portable(shared: SharedWidth, wanted: Wanted, _: Backend) -> Result:
    def pullback(grad: Tensor) -> dict[str, Tensor]:
        if ("x" in wanted) == ("y" in wanted):
            return {"width": grad.clone()}
        return {"width": grad * shared.is_near(target_is_y="x" in wanted)}

    return shared.width.clone(), pullback


_shared_width = Operation(
    SharedWidth,
    reference=_reference,
    result=lambda shared: shared.width.new_empty(shared.width.shape),
    portable=_portable,
)
