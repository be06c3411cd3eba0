"""Which bias shifts the errors, and by how much, read from the autograd graph of one step.

The order of a model's attributes does not tell: a head may be defined first, and its output may be
reshaped, scaled back to the target's units, or squashed by a function that is no module.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from torchitl.lightning.callbacks._listening import EAGER, Call, Recorder, read_call

_TOLERANCE = 0.03  # of a gradient in bfloat16


class OutputBias(NamedTuple):
    layer: nn.Module
    bias: Tensor
    axis: int  # of the errors, along which the bias runs
    slope: Tensor  # (K,), each output's change of error for a unit of bias

    def rows(self, errors: Tensor) -> Tensor:
        """(N, K)."""
        return errors.movedim(self.axis, -1).reshape(-1, len(self.slope))


class Search:
    """Looks for the bias behind each call of the loss that trains, while it has `hooks`."""

    def __init__(self, layers: Iterable[tuple[str, nn.Module]]) -> None:
        self.names = {
            layer: name
            for name, layer in layers
            if not isinstance(layer, torch.jit.ScriptModule)  # which takes no hooks
            if isinstance(bias := getattr(layer, "bias", None), nn.Parameter) and bias.requires_grad
        }
        self.output: OutputBias | None = None
        self.moved: list[bool] = []  # for each call, whether `output` moves its errors
        self.hooks = contextlib.ExitStack()

    def start(self, loss: nn.Module, on_found: Callable[[Call], None]) -> None:
        layer_calls: list[tuple[nn.Module, GradientEdge]] = []

        def note(layer: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
            if isinstance(output, Tensor) and output.requires_grad:
                layer_calls.append((layer, get_gradient_edge(output)))

        def examine(loss: nn.Module, args: tuple, kwargs: dict, value: Any) -> None:
            call = read_call(loss, args, kwargs)
            if call.trains and call.errors.numel():
                found = _find_bias(call.errors, layer_calls)
                self.moved.append(found is not None and self._acts_as_first(found))
                if self.moved[-1]:
                    on_found(call)

        self.moved = []
        self.hooks.enter_context(EAGER)  # a compiled graph has no layers
        for module in [*self.names, loss]:
            hook = Recorder(examine if module is loss else note, is_on=True)
            self.hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))

    def _acts_as_first(self, found: OutputBias) -> bool:
        first = self.output = self.output or found
        if found.layer is not first.layer:
            raise ValueError(
                f"BiasCorrection found the output layers {self.names[first.layer]!r} and "
                f"{self.names[found.layer]!r} behind one loss; give each its own callback, "
                "with layer=<name>"
            )
        return found.axis == first.axis and found.slope.allclose(first.slope, _TOLERANCE, 0)


def _find_bias(
    errors: Tensor, calls: Sequence[tuple[nn.Module, GradientEdge]]
) -> OutputBias | None:
    """Of the layers that were called, the last whose bias moves the errors by a fixed amount."""
    for layer in dict.fromkeys(layer for layer, _ in reversed(calls)):
        bias: Tensor = layer.bias  # type: ignore[assignment]
        edges = [edge for called, edge in calls if called is layer]
        axes = [axis for axis, size in enumerate(errors.shape[:-1]) if size == bias.numel() > 1]
        for axis in [-1, *reversed(axes)] if errors.numel() % bias.numel() == 0 else []:
            slope = _slope(errors.movedim(axis, -1).reshape(-1, bias.numel()), bias, edges)
            if slope is not None:
                return OutputBias(layer, bias, axis, slope)
    return None


def _slope(rows: Tensor, bias: Tensor, edges: list[GradientEdge]) -> Tensor | None:
    scale = 2.0 ** -(len(rows).bit_length() // 2)  # keeps terms and sum within float16's range
    # Unequal marks on the outputs show whether bias k moves output k alone.
    marks = 1 + torch.arange(rows.shape[1], device=rows.device, dtype=rows.dtype) % 7
    plain, marked = (
        _constant_gradient(rows, (scale * each).expand_as(rows), bias, edges)
        for each in (torch.ones_like(marks), marks)
    )
    if plain is None or marked is None or not plain.all():
        return None
    return plain / (scale * len(rows)) if marked.allclose(plain * marks, _TOLERANCE, 0) else None


def _constant_gradient(
    errors: Tensor, weights: Tensor, bias: Tensor, edges: list[GradientEdge]
) -> Tensor | None:
    """A gradient that itself has one passed through an activation, or a layer that learns."""
    gradient, *at_outputs = torch.autograd.grad(
        errors, [get_gradient_edge(bias), *edges], weights, create_graph=True, allow_unused=True
    )
    if gradient is not None and gradient.requires_grad:
        # That of a convolution's or a norm's bias always has one. There the layer's outputs are
        # asked, provided that the bias was simply added to them.
        pulls = [pull for pull in at_outputs if pull is not None]
        gap = sum(pull.sum(dtype=errors.dtype) for pull in pulls) - gradient.sum()
        if any(pull.requires_grad for pull in pulls):
            return None
        if not gap.abs() <= _TOLERANCE * gradient.abs().sum():
            return None
    return None if gradient is None else gradient.detach().flatten().to(errors)
