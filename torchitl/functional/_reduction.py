"""Weights and reductions, as the losses on errors share them."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from torchitl._core.autograd import needs_gradient
from torchitl._core.devices import can_read
from torchitl._core.inputs import check_device, check_tensor
from torchitl._core.private import is_tracing
from torchitl.kernels.backends import use_backend
from torchitl.kernels.engine import Operation
from torchitl.kernels.interface import Backend, Result, Wanted
from torchitl.kernels.operations.error_statistics import as_shares, kept_errors

Reduction = Literal["mean", "sum", "none"]

# Of a named tuple with the fields input, target, weights and sigma.
Loss = Callable[[Any], Tensor]
# From such a tuple to an operation and its arguments, in which a rule has become a width.
Prepare = Callable[[Any], tuple[Operation[Any], Any]]

_DIFFERENTIABLE = ("input", "target", "sigma")


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def element_weights(weights: Tensor, input: Tensor) -> Tensor:
    """Checked weights, in the input's shape and dtype."""
    check_tensor("weights", weights)
    check_device("weights", weights, "input", input)
    if weights.shape != input.shape:
        sizes = zip(reversed(weights.shape), reversed(input.shape), strict=False)
        if weights.ndim > input.ndim or any(own != 1 and own != size for own, size in sizes):
            raise ValueError(
                f"weights must broadcast to input's shape {tuple(input.shape)}, got "
                f"{tuple(weights.shape)}; for one weight per sample, add axes of length 1 after it"
            )
    if weights.dtype != torch.bool and can_read(weights) and weights.numel():
        least, most = map(Tensor.item, weights.detach().aminmax())
        if not (least >= 0 and most < math.inf):
            raise ValueError(
                f"weights must be finite and not negative, got values from {least:g} to {most:g}"
            )
        limits = None if weights.dtype == input.dtype else torch.finfo(input.dtype)
        if limits and most and not limits.tiny <= most <= limits.max:
            raise ValueError(
                f"weights must lie in the range of {input.dtype}, which the loss works in, but "
                f"the largest is {most:g}; divide them by it"
            )
    weights = weights if weights.dtype == input.dtype else weights.to(input.dtype)
    return weights if weights.shape == input.shape else weights.expand_as(input)


def sample_weights(weights: Tensor, requirement: str) -> Tensor:
    """From the weights of elements, (N,) or (..., N, d), to those of samples, (..., N)."""
    if weights.ndim < 2:
        return weights.reshape(-1)
    if weights.shape[-1] == 1:
        return weights.squeeze(-1)
    alike = (weights == weights[..., :1]).all(-1)
    if can_read(alike) and not alike.all() and weights.isfinite().all():
        raise ValueError(f"weights must {requirement}")
    return weights.mean(-1).where(alike, math.nan)


def is_ready_width(sigma: Tensor, input: Tensor, outputs: int) -> bool:
    """Whether it is one valid width, or one for each output. Reshaping costs an autograd node."""
    if sigma.ndim > 1 or sigma.dtype != input.dtype or not (input.is_cpu and can_read(sigma)):
        return False
    widths = sigma.tolist() if sigma.ndim else [sigma.item()]
    return len(widths) in (1, outputs) and min(widths) > 0 and sum(widths) < math.inf


def summed(loss: Tensor, input: Tensor, weights: Tensor | None) -> Tensor:
    return loss * (input.numel() if weights is None else weights.sum())


def reduced(prepare: Prepare, arguments: Any) -> Tensor:
    """The weighted mean loss. Only its reference has a gradient by the weights."""
    operation, prepared = prepare(arguments)
    if arguments.weights is not None and needs_gradient([arguments.weights]):
        return operation.reference(prepared)
    return operation(prepared)


class Unreduced:
    """A loss for each element, of a criterion whose statistics are those of the whole batch.

    Frameworks multiply such losses by a mask or by weights, and average them. Padding has by then
    entered the statistics. But the gradient that comes back is those very weights, so the backward
    pass returns the gradient of the loss with them as its weights.

    Args:
        arguments: A class of named tuples that no other `Operation` takes.
        prepare: Gives the operation of the weighted mean loss, and leaves tensors as they are.
        elements: Values in the input's shape whose weighted mean is the loss.
    """

    def __init__(self, arguments: type, prepare: Prepare, elements: Loss) -> None:
        self.arguments, self.prepare, self.elements = arguments, prepare, elements
        self.operation: Operation[Any] = Operation(
            arguments,
            reference=self._reference,
            result=lambda each: each.input.new_empty(each.input.shape),
            portable=self._portable,
        )

    def __call__(self, arguments: Any, *, separable: bool = False) -> Tensor:
        """Values in the input's shape whose plain mean is the loss.

        If `separable`, no element depends on another, and autograd follows `elements` itself.
        """
        weights = arguments.weights
        arguments = self.arguments(*arguments)
        if weights is not None:
            arguments = arguments._replace(weights=weights.detach())
        if separable:
            values = self._values(arguments)
        elif is_tracing() and not isinstance(arguments.sigma, (float, Tensor, type(None))):
            values = torch.compiler.disable(self.operation)(arguments)  # an operator takes no rule
        else:
            values = self.operation(arguments)
        return values if weights is None else values * (as_shares(weights) * weights.numel())

    def _values(self, arguments: Any) -> Tensor:
        """As under any elementwise loss, a missing target spoils only its own element."""
        errors = kept_errors(arguments.input, arguments.target, arguments.weights)
        if can_read(errors) and math.isfinite(errors.detach().sum().item()):
            return self.elements(arguments)
        finite = errors.isfinite()
        weights = finite.to(errors.dtype) * (1 if arguments.weights is None else arguments.weights)
        values = self.elements(arguments._replace(weights=weights))
        return values.where(finite, errors.detach().abs())

    def _portable(self, arguments: Any, wanted: Wanted, backend: Backend) -> Result:
        def pullback(grad: Tensor) -> Mapping[str, Tensor | None]:
            has_signs = not (can_read(grad) and grad.min().item() >= 0)
            weights = grad.abs() if has_signs else grad
            with use_backend(backend.name):
                loss, weighted = self.prepare(arguments._replace(weights=weights))
            gradients = loss.gradients(weighted, wanted, backend.name, weights.sum())
            return _with_signs(gradients, grad) if has_signs else gradients

        with use_backend(backend.name), torch.no_grad():
            return self._values(arguments), pullback

    def _reference(self, arguments: Any) -> Tensor:
        tensors = (arguments.input, arguments.target, arguments.weights, arguments.sigma)
        constants = arguments._replace(input=None, target=None, weights=None, sigma=None)
        return _Reweighted.apply(self, lambda **named: constants._replace(**named), *tensors)


class _Reweighted(torch.autograd.Function):
    """`Unreduced` for `torch.func` and second derivatives."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        unreduced: Unreduced, build: Any, input: Tensor, target: Tensor, weights: Any, sigma: Any
    ) -> Tensor:
        return unreduced._values(build(input=input, target=target, weights=weights, sigma=sigma))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.unreduced, ctx.build, input, target, _, sigma = inputs
        ctx.constants = {} if isinstance(sigma, Tensor) else {"sigma": sigma}
        ctx.save_for_backward(input, target, *([] if ctx.constants else [sigma]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        def loss(tensors: dict[str, Tensor]) -> Tensor:
            arguments = ctx.build(weights=grad.abs(), **tensors, **ctx.constants)
            return reduced(ctx.unreduced.prepare, arguments)

        saved = dict(zip(_DIFFERENTIABLE, ctx.saved_tensors, strict=False))
        found = _with_signs(torch.func.vjp(loss, saved)[1](grad.abs().sum())[0], grad)
        return None, None, found["input"], found["target"], None, found.get("sigma")


def _with_signs(gradients: Mapping[str, Any], grad: Tensor) -> dict[str, Tensor]:
    """An element that is maximised counts in the statistics like any other, but pulls away."""
    return {
        name: gradient * (grad.sum().sign() if name == "sigma" else grad.sign())
        for name, gradient in gradients.items()
    }
