"""The one autograd engine: it takes an operation to a back end, under each of torch's modes.

mode                        route
eager                       one autograd node around a value and its pullback
second derivatives          that node's backward pass is rebuilt from the reference
`torch.func`, forward mode  the reference, which takes large sums `by_rows`
compile, export, `make_fx`  one opaque operator, with a second for its gradients (`traced`)
"""

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchitl._core.autograd import needs_plain_torch, vjp
from torchitl._core.private import is_tracing, is_transformed, saved_tensor_hooks
from torchitl.kernels import backends, traced
from torchitl.kernels.interface import Backend, Result, Wanted

Arguments = TypeVar("Arguments", bound=NamedTuple)


class Operation(Generic[Arguments]):
    """A differentiable function that a back end may compute in its own way.

    It is tried as the back end's fast form, then by `portable`, and last by `reference`.

    Args:
        arguments: A named tuple of tensors, numbers, tuples of numbers, flags, dtypes and None.
            The first is a tensor, whose device decides the back end.
        reference: The definition, in operations that every autograd mode can follow.
        result: Gives an empty tensor of the value's shape and dtype, for tracers. With None they
            follow the reference.
        portable: Like a fast form, but it takes the back end too, and works with any.
        per_set: Whether the value has one entry for each set of a batch, and all tensors have
            those batch axes. A traced graph then takes the gradients from its forward pass, as it
            does for a scalar; otherwise its backward pass computes the value again.
        backend: The name of the only back end that serves it, if there is no choice.
    """

    def __init__(
        self,
        arguments: type[Arguments],
        *,
        reference: Callable[[Arguments], Tensor],
        result: Callable[[Arguments], Tensor] | None,
        portable: Callable[[Arguments, Wanted, Backend], Result | None] | None = None,
        per_set: Callable[[Arguments], bool] = lambda arguments: False,
        backend: str | None = None,
    ) -> None:
        self.name, self.arguments = arguments.__name__, arguments
        self.reference, self.result, self.portable = reference, result, portable
        self.per_set, self.backend = per_set, backend
        traced.OPERATIONS[self.name] = self

    def __call__(self, arguments: Arguments, *, optional: bool = False) -> Any:
        """The value. If `optional`, None wherever the reference would have to serve."""
        choice, value = self.backend or backends.choice.name, None
        if is_transformed():
            pass
        elif is_tracing():
            device = arguments[0].device
            if self.result and (self.portable or backends.may_offer(choice, device, self.name)):
                value = traced.call(self.name, arguments, choice)
        elif self.portable or not backends.lacks(choice, arguments[0].device, self.arguments):
            tensors, constants, wanted = {}, {}, []
            for name, argument in zip(arguments._fields, arguments, strict=True):
                # `isinstance` takes several times as long to deny that something is a tensor.
                if hasattr(argument, "requires_grad"):
                    tensors[name] = argument
                    if argument.requires_grad:
                        wanted.append(name)
                else:
                    constants[name] = argument
            if wanted and torch.is_grad_enabled():
                call = self, choice, wanted, tuple(tensors), constants
                value = _apply(call, arguments, *tensors.values())
            elif result := self.compute(arguments, (), choice):
                value = result[0]
        return self.reference(arguments) if value is None and not optional else value

    def compute(self, arguments: Arguments, wanted: Wanted, choice: str) -> Result | None:
        """The value and its pullback from the chosen back end, or None if it has no way."""
        return from_backend(arguments, wanted, choice, arguments[0].device, self.portable)

    def by_reference(self, arguments: Any, wanted: Wanted, choice: str) -> tuple[Tensor, Any]:
        """The value and its pullback from autograd."""
        with backends.use_backend(choice):
            return vjp(self.reference, arguments, wanted)

    def gradients(
        self, arguments: Arguments, wanted: Wanted, choice: str, grad: Tensor, pullback: Any = None
    ) -> Mapping[str, Tensor | None]:
        """From the pullback, which is computed anew if it was not kept."""
        try:
            if pullback is None:
                result = self.compute(arguments, wanted, choice)
                value, pullback = result or self.by_reference(arguments, wanted, choice)
                grad = grad.to(value.dtype)
            return pullback(grad)
        except Exception as error:  # a backward pass has kernels of its own
            if not backends.can_give_way(choice, grad.device, error):
                raise
            gradients = self.gradients(arguments, wanted, "torch", grad)
            backends.give_way(grad.device, error)
            return gradients


def from_backend(
    arguments: Any, wanted: Wanted, choice: str, device: torch.device, portable: Any = None
) -> Result | None:
    """By the back end's fast form, or else by `portable`. See `Operation`."""
    try:
        backend = backends.serving(choice, device)
        form = backend.fast_forms.get(type(arguments))
        result = form and form(arguments, wanted)
        return result or (portable and portable(arguments, wanted, backend)) or None
    except Exception as error:
        if not backends.can_give_way(choice, device, error):
            raise
        # If this raises too, the input is at fault.
        result = from_backend(arguments, wanted, "torch", device, portable)
        backends.give_way(device, error)
        return result


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], arguments: Any, *tensors: Tensor) -> Tensor | None:
        operation, choice, wanted, _, _ = ctx.call = call
        result = operation.compute(arguments, wanted, choice)
        if result is None:
            return None
        ctx.save_for_backward(*tensors)
        # Checkpointing and other hooks must govern all that is kept, and cannot see into a closure.
        ctx.pullback = None if saved_tensor_hooks(False) else result[1]
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operation, choice, wanted, names, constants = ctx.call
        tensors = ctx.saved_tensors  # this raises if one was changed in place
        plain = needs_plain_torch(grad)
        if ctx.pullback and not plain:
            # Like autograd's own buffers, the pullback's must not live as long as a kept loss.
            pullback, ctx.pullback = ctx.pullback, None
            try:
                return None, None, *map(pullback(grad).get, names)
            except Exception:  # it comes up again below, where the back end can give way
                pass
        arguments = operation.arguments(**constants, **dict(zip(names, tensors, strict=True)))
        if plain:
            gradients = operation.by_reference(arguments, wanted, choice)[1](grad)
        else:
            gradients = operation.gradients(arguments, wanted, choice, grad)
        return None, None, *map(gradients.get, names)


# Without `Function.apply`'s own checks, which serve `torch.func` and take 2 µs.
_apply = super(torch.autograd.Function, _Node).apply
