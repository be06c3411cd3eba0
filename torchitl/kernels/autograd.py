"""What the custom autograd functions share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchitl.kernels.devices import is_transformed


def needs_gradient(arguments: Iterable[object]) -> bool:
    if torch.is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return False


def save(ctx: Any, *values: object) -> None:
    """`save_for_backward` for a mixture of tensors and other values."""
    ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in values])
    ctx.constants = [None if isinstance(value, Tensor) else value for value in values]


def saved(ctx: Any) -> list[Any]:
    return [
        constant if tensor is None else tensor
        for tensor, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)
    ]


def must_rebuild(grad: Tensor) -> bool:
    """Whether a backward pass is itself differentiated, or vectorised as by `is_grads_batched`."""
    if torch.compiler.is_compiling():
        return False
    return (
        torch.is_grad_enabled()
        or is_transformed()
        or torch._C._functorch.is_legacy_batchedtensor(grad)
    )


def rebuilt_gradients(
    ctx: Any, statement: Callable[..., Tensor], arguments: Sequence[Any], grad: Tensor
) -> tuple[Tensor | None, ...]:
    """The gradients of `statement(*arguments)`, as a graph that can be differentiated again.

    A gradient that was computed in the forward pass would make second derivatives silently 0.
    """
    wanted = [index for index, needed in enumerate(ctx.needs_input_grad) if needed]

    def of_wanted(*tensors: Tensor) -> Tensor:
        replaced = dict(zip(wanted, tensors, strict=True))
        return statement(*(replaced.get(index, value) for index, value in enumerate(arguments)))

    # Unlike `autograd.grad`, this keeps apart arguments of which one was computed from another.
    gradients = torch.func.vjp(of_wanted, *(arguments[index] for index in wanted))[1](grad)
    found = dict(zip(wanted, gradients, strict=True))
    return tuple(found.get(index) for index in range(len(ctx.needs_input_grad)))
