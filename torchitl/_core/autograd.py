"""Gradients of plain torch functions, for code that runs inside a backward pass or an operator."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torchitl._core.private import autograd_enabled, is_legacy_batched, is_transformed


def needs_gradient(arguments: Iterable[object]) -> bool:
    if torch.is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return False


def needs_plain_torch(grad: Tensor) -> bool:
    """Whether a backward pass is itself differentiated, or vectorised as by `is_grads_batched`.

    A gradient that was computed in the forward pass would make second derivatives silently 0.
    """
    return torch.is_grad_enabled() or is_transformed() or is_legacy_batched(grad)


def vjp(
    function: Callable[[Any], Tensor], arguments: Any, wanted: Iterable[str]
) -> tuple[Tensor, Callable[[Tensor], dict[str, Tensor]]]:
    """A function of a named tuple, and its pullback to the wanted fields.

    If grad mode is on when the pullback is called, its results can be differentiated again.
    Unlike `torch.func.vjp`, this works under checkpointing.
    """
    with autograd_enabled():
        leaves = {name: own_leaf(getattr(arguments, name)) for name in wanted}
        value = function(arguments._replace(**leaves))

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        if not value.requires_grad:  # as a median's by the weights
            return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
        again = torch.is_grad_enabled()
        with autograd_enabled():
            gradients = torch.autograd.grad(
                value, list(leaves.values()), grad, create_graph=again, materialize_grads=True
            )
        return dict(zip(leaves, gradients, strict=True))

    return value.detach(), pullback


def second_vjp(
    function: Callable[[Any], Tensor], arguments: Any, wanted: Iterable[str], along: dict[str, Any]
) -> dict[str, Tensor]:
    """The second derivative of the function's sum, along a direction for some of the fields."""

    def gradients(arguments: Any) -> Tensor:
        value, pullback = vjp(function, arguments, along)
        return torch.cat([each.reshape(-1) for each in pullback(torch.ones_like(value)).values()])

    direction = torch.cat([each.reshape(-1) for each in along.values()])
    return vjp(gradients, arguments, wanted)[1](direction)


def own_leaf(tensor: Tensor) -> Tensor:
    """A view keeps apart inputs of which one was computed from another."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def batch_first(size: int, axes: Iterable[int | None], tensors: Iterable[Any]) -> list[Any]:
    """For a `vmap` rule: the tensors with the mapped axis as one more batch axis. None stays."""
    return [
        each
        if each is None
        else each.expand(size, *each.shape)
        if axis is None
        else each.movedim(axis, 0)
        for each, axis in zip(tensors, axes, strict=True)
    ]
