"""What the custom autograd functions share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchitl._core.devices import is_transformed

# A value, and the function from its gradient to those of the first arguments. It is called once.
Solution = tuple[Tensor, Callable[[Tensor], Sequence[Tensor | None]]]
# Of (which arguments take a gradient, *arguments). It may decline with None.
Solver = Callable[..., Solution | None]


def needs_gradient(arguments: Iterable[object]) -> bool:
    if torch.is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return False


def save(ctx: Any, values: Iterable[object]) -> None:
    """`save_for_backward` for a mixture of tensors and other values."""
    tensors, ctx.constants = [], []
    for value in values:
        # `isinstance` takes several times as long to deny that something is a tensor.
        is_tensor = hasattr(value, "requires_grad")
        tensors.append(value if is_tensor else None)
        ctx.constants.append(None if is_tensor else value)
    ctx.save_for_backward(*tensors)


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


def solved(solver: Solver, statement: Callable[..., Tensor], *arguments: object) -> Any:
    """`statement(*arguments)` by way of the solver, as one autograd node; None if it declines."""
    enabled = torch.is_grad_enabled()
    wanted = [enabled and getattr(each, "requires_grad", False) for each in arguments]
    solution = solver(wanted, *arguments)
    if solution is None or not any(wanted):
        return solution and solution[0]
    return _Solved.apply(*arguments, (solver, statement, *solution))


class _Solved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        ctx.solver, ctx.statement, value, ctx.pullback = arguments[-1]
        save(ctx, arguments[:-1])
        # Checkpointing and other hooks must govern all that is kept, and cannot see into a closure.
        if torch._C._autograd._top_saved_tensors_default_hooks(False):
            ctx.pullback = None
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if must_rebuild(grad):
            return rebuilt_gradients(ctx, ctx.statement, saved(ctx), grad)
        # Like autograd's own buffers, its arrays must not live as long as a kept loss does.
        wanted, pullback, ctx.pullback = ctx.needs_input_grad, ctx.pullback, None
        if pullback is None:
            pullback = ctx.solver(wanted, *saved(ctx))[1]
        else:
            ctx.saved_tensors  # noqa: B018  # raises if an input was changed in place
        gradients = pullback(grad)
        return *gradients, *[None] * (len(wanted) - len(gradients))
