"""Which bias shifts the errors, and by how much, read from the autograd graph of one step.

The order of a model's attributes does not tell: a head may be defined first, and its output may be
reshaped, scaled back to the target's units, or squashed by a function that is no module.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

_CHANNELS_LAST = (nn.Linear, nn.Bilinear, nn.LayerNorm)
_TOLERANCE = 0.03  # of a gradient in bfloat16


class OutputBias(NamedTuple):
    name: str
    layer: nn.Module
    axis: int | None  # of the errors, along which the bias runs; None if it is one number
    slope: Tensor  # (K,), each output's change of error for a unit of bias

    @property
    def bias(self) -> Tensor:
        return self.layer.bias  # type: ignore[return-value]

    def rows(self, errors: Tensor) -> Tensor:
        """(N, K)."""
        moved = errors if self.axis is None else errors.movedim(self.axis, -1)
        return moved.reshape(-1, len(self.slope))


def has_bias(module: nn.Module) -> bool:
    bias = getattr(module, "bias", None)
    return isinstance(bias, nn.Parameter) and bias.requires_grad


class OutputRecorder:
    """A forward hook that notes where each layer's output enters the graph."""

    def __init__(self, layers: Iterable[tuple[str, nn.Module]]) -> None:
        self.names = {layer: name for name, layer in layers}
        self.outputs: dict[nn.Module, GradientEdge] = {}

    def __call__(self, layer: nn.Module, args: tuple, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            self.outputs.pop(layer, None)  # the order is that of the calls
            self.outputs[layer] = get_gradient_edge(output)

    def find_bias(self, errors: Tensor) -> OutputBias | None:
        """The last layer whose bias moves each output's errors by a fixed amount."""
        for layer, edge in reversed(self.outputs.items()):
            size = layer.bias.numel()  # type: ignore[operator]
            axes = [axis for axis in reversed(range(errors.ndim)) if errors.shape[axis] == size]
            for axis in [None] if size == 1 else axes:
                slope = _slope(errors, axis, layer, edge)
                if slope is not None:
                    return OutputBias(self.names[layer], layer, axis, slope)
        return None


def _slope(errors: Tensor, axis: int | None, layer: nn.Module, edge: GradientEdge) -> Tensor | None:
    size = layer.bias.numel()  # type: ignore[operator]

    def response(weights: Tensor) -> Tensor | None:
        """The gradient by the bias of Σ_k weights_k · (mean error of output k), if constant."""
        shape = [size if index == axis else 1 for index in range(errors.ndim)]
        spread = weights.reshape(shape).expand_as(errors)
        (pull,) = torch.autograd.grad(errors, [edge], spread, create_graph=True, allow_unused=True)
        # A gradient that itself has one passed through an activation, or a layer that learns.
        if pull is None or pull.requires_grad:
            return None
        last = isinstance(layer, _CHANNELS_LAST) or pull.ndim == 1 or pull.shape[1] != size
        channels = pull.flatten() if last else pull.movedim(1, -1)
        return channels.reshape(-1, size).sum(0, dtype=errors.dtype) * (size / errors.numel())

    marks = 1 + torch.arange(size, device=errors.device, dtype=errors.dtype) % 7
    slope = response(torch.ones_like(marks))
    if slope is None or not (slope.abs() > 0).all():
        return None
    marked = response(marks)  # shows whether bias k moves output k alone
    return slope if marked is not None and marked.allclose(slope * marks, _TOLERANCE, 0) else None
