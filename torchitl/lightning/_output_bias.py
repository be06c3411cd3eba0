"""Which bias shifts the errors, and by how much, read from the autograd graph of one step.

The order of a model's attributes does not tell: a head may be defined first, and its output may be
reshaped, scaled back to the target's units, or squashed by a function that is no module.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

_TOLERANCE = 0.03  # of a gradient in bfloat16


class OutputBias(NamedTuple):
    name: str
    layer: nn.Module
    axis: int | None  # of the errors, along which the bias runs; None if it runs fastest
    slope: Tensor  # (K,), each output's change of error for a unit of bias

    @property
    def bias(self) -> Tensor:
        return self.layer.bias  # type: ignore[return-value]

    def rows(self, errors: Tensor) -> Tensor:
        """(N, K)."""
        moved = errors if self.axis is None else errors.movedim(self.axis, -1)
        return moved.reshape(-1, len(self.slope))

    def acts_like(self, other: "OutputBias") -> bool:
        same_place = self.layer is other.layer and self.axis == other.axis
        return same_place and self.slope.allclose(other.slope, _TOLERANCE, 0)


def has_bias(module: nn.Module) -> bool:
    bias = getattr(module, "bias", None)
    return isinstance(bias, nn.Parameter) and bias.requires_grad


class OutputRecorder:
    """A forward hook that notes where each layer's outputs enter the graph."""

    def __init__(self, layers: Iterable[tuple[str, nn.Module]]) -> None:
        self.names = {layer: name for name, layer in layers}
        self.outputs: dict[nn.Module, list[GradientEdge]] = {}

    def __call__(self, layer: nn.Module, args: tuple, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            earlier = self.outputs.pop(layer, [])  # the order is that of the calls
            self.outputs[layer] = [*earlier, get_gradient_edge(output)]

    def find_bias(self, errors: Tensor) -> OutputBias | None:
        """The last layer whose bias moves each output's errors by a fixed amount."""
        for layer, edges in reversed(self.outputs.items()):
            bias: Tensor = layer.bias  # type: ignore[assignment]
            if errors.numel() % bias.numel():
                continue
            axes = [axis for axis, size in enumerate(errors.shape[:-1]) if size == bias.numel() > 1]
            for axis in [None, *reversed(axes)]:
                slope = _slope(errors, axis, bias, edges)
                if slope is not None:
                    return OutputBias(self.names[layer], layer, axis, slope)
        return None


def _slope(
    errors: Tensor, axis: int | None, bias: Tensor, edges: list[GradientEdge]
) -> Tensor | None:
    size = bias.numel()
    rows = (errors if axis is None else errors.movedim(axis, -1)).reshape(-1, size)
    scale = 2.0 ** -(len(rows).bit_length() // 2)  # keeps terms and sum within float16's range

    def response(weights: Tensor) -> Tensor | None:
        """The gradient by the bias of Σ_k weights_k · (mean error of output k), if constant."""
        gradient = _constant_gradient(rows, (scale * weights).expand_as(rows), bias, edges)
        return None if gradient is None else gradient.flatten().to(rows) / (scale * len(rows))

    marks = 1 + torch.arange(size, device=errors.device, dtype=errors.dtype) % 7
    slope = response(torch.ones_like(marks))
    if slope is None or not (slope.abs() > 0).all():
        return None
    marked = response(marks)  # shows whether bias k moves output k alone
    return slope if marked is not None and marked.allclose(slope * marks, _TOLERANCE, 0) else None


def _constant_gradient(
    errors: Tensor, weights: Tensor, bias: Tensor, edges: list[GradientEdge]
) -> Tensor | None:
    """A gradient that itself has one passed through an activation, or a layer that learns."""
    inputs = [get_gradient_edge(bias), *edges]
    gradient, *at_outputs = torch.autograd.grad(
        errors, inputs, weights, create_graph=True, allow_unused=True
    )
    if gradient is None or not gradient.requires_grad:
        return gradient
    # That of a convolution's or a norm's bias always has one. There the layer's outputs are asked,
    # provided that the bias was simply added to them.
    pulls = [pull for pull in at_outputs if pull is not None]
    if any(pull.requires_grad for pull in pulls):
        return None
    gap = sum(pull.sum(dtype=errors.dtype) for pull in pulls) - gradient.sum()
    return gradient.detach() if gap.abs() <= _TOLERANCE * gradient.abs().sum() else None
