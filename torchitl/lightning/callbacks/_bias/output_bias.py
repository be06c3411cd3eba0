"""Which bias shifts the errors, and by how much, read from the autograd graph of one step.

The order of a model's attributes does not tell: a head may be defined first, and its output may be
reshaped, scaled back to the target's units, or squashed by a function that is no module.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from torchitl.lightning.callbacks._listening import read_call

_TOLERANCE = 0.03  # of a gradient in bfloat16


class _Eager:
    """Switches `torch.compile` off. Unlike `set_stance`, several users may leave in any order."""

    def __init__(self) -> None:
        self.users, self.stance = 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        if not self.users:
            self.stance.enter_context(torch.compiler.set_stance("force_eager"))
        self.users += 1

    def __exit__(self, *exception: object) -> None:
        self.users -= 1
        if not self.users:
            self.stance.close()


EAGER = _Eager()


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
        return _rows(errors, self.axis, len(self.slope))


def _has_bias(module: nn.Module) -> bool:
    bias = getattr(module, "bias", None)
    return isinstance(bias, nn.Parameter) and bias.requires_grad


class OutputSearch:
    """Looks for the bias behind each call of a loss that trains, from `start` to `stop`."""

    def __init__(
        self, loss: nn.Module, layers: Iterable[tuple[str, nn.Module]], on_found: Callable[[], None]
    ) -> None:
        self.loss, self.on_found = loss, on_found
        self.candidates = [(name, layer) for name, layer in layers if _has_bias(layer)]
        self.output: OutputBias | None = None  # the first one found
        self.moved: list[bool] = []  # for each call, whether `output` moves its errors
        self._hooks = contextlib.ExitStack()

    def start(self) -> None:
        self.stop()
        recorder = _OutputRecorder(self.candidates)
        self.moved = []

        def examine(loss: nn.Module, args: tuple, kwargs: dict, value: Any) -> None:
            errors, _, trains = read_call(args, kwargs)
            if trains and errors.numel():
                found = recorder.find_bias(errors)
                self.moved.append(found is not None and self._adopt(found))

        self._hooks.enter_context(EAGER)  # a compiled graph has no layers
        hook = _UncopiedHook(examine)
        self._hooks.enter_context(self.loss.register_forward_hook(hook, with_kwargs=True))
        for _, layer in self.candidates:
            self._hooks.enter_context(layer.register_forward_hook(_UncopiedHook(recorder)))

    def stop(self) -> None:
        self._hooks.close()

    def _adopt(self, found: OutputBias) -> bool:
        """Whether this bias acts as the first one found does."""
        if self.output is None:
            self.output = found
            self.on_found()
        if found.layer is not self.output.layer:
            raise ValueError(
                f"BiasCorrection found the output layers {self.output.name!r} and {found.name!r} "
                "behind one loss; give each its own callback, with layer=<name>"
            )
        same_slope = found.slope.allclose(self.output.slope, _TOLERANCE, 0)
        return same_slope and found.axis == self.output.axis


class _UncopiedHook:
    """A hook that does nothing in a copy of its model."""

    def __init__(self, hook: Callable[..., None] | None = None) -> None:
        self.hook = hook

    def __call__(self, *arguments: Any) -> None:
        if self.hook is not None:
            self.hook(*arguments)

    def __reduce__(self) -> tuple:
        return _UncopiedHook, ()


class _OutputRecorder:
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


def _rows(errors: Tensor, axis: int | None, outputs: int) -> Tensor:
    return (errors if axis is None else errors.movedim(axis, -1)).reshape(-1, outputs)


def _slope(
    errors: Tensor, axis: int | None, bias: Tensor, edges: list[GradientEdge]
) -> Tensor | None:
    size = bias.numel()
    rows = _rows(errors, axis, size)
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
