"""The one autograd engine: it takes an operation to a back end, under each of torch's modes.

mode                        route
eager                       one autograd node around a value and its pullback
second derivatives          that node's backward pass is rebuilt from references and `slope` forms
`torch.func`, forward mode  the reference, which takes large sums `by_rows`
compile, export, `make_fx`  one opaque operator, with a second for its gradients (`traced`)
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchitl._core.autograd import needs_plain_torch, second_vjp, vjp
from torchitl._core.private import is_tracing, is_transformed, saved_tensor_hooks
from torchitl.kernels import backends, traced
from torchitl.kernels.interface import Backend, Result, Wanted, per_set_factor

Arguments = TypeVar("Arguments", bound=NamedTuple)


class _Mode(threading.local):
    rebuilding = False  # a backward pass, which will be differentiated in turn
    recomputing = False  # see `recomputed`


_mode = _Mode()


@contextlib.contextmanager
def recomputed(enabled: bool) -> Iterator[None]:
    """Within it, an operation keeps only its arguments, and its backward pass starts anew."""
    before, _mode.recomputing = _mode.recomputing, enabled
    try:
        yield
    finally:
        _mode.recomputing = before


class Operation(Generic[Arguments]):
    """A differentiable function that a back end may compute in its own way.

    It is tried as the back end's fast form, then by `portable`, and last by `reference`.

    Args:
        arguments: A named tuple of tensors, numbers, tuples of numbers, flags, names, dtypes and
            None. The first is a tensor, whose device decides the back end.
        reference: The definition, in operations that every autograd mode can follow.
        result: Gives an empty tensor of the value's shape and dtype, for tracers. With None they
            follow the reference.
        portable: Like a fast form, but it takes the back end too, and works with any.
        per_set: Whether the value has one entry for each set of a batch, and all tensors have
            those batch axes. A traced graph then takes the gradients from its forward pass, as it
            does for a scalar; otherwise its backward pass computes the value again.
        slope: The class by which a back end may offer the second derivative of a value `per_set`,
            as `TotalSlope` is.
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
        slope: type | None = None,
        backend: str | None = None,
    ) -> None:
        self.name, self.arguments = arguments.__name__, arguments
        self.reference, self.result, self.portable = reference, result, portable
        self.per_set, self.slope, self.backend = per_set, slope, backend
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
                if not _mode.rebuilding:
                    value = _apply(call, arguments, *tensors.values())
                elif self._has_slope(arguments, choice):
                    value = _apply_twice(call, arguments, *tensors.values())[0]
            elif result := self.compute(arguments, (), choice):
                value = result[0]
        return self.reference(arguments) if value is None and not optional else value

    def compute(self, arguments: Arguments, wanted: Wanted, choice: str) -> Result | None:
        """The value and its pullback from the chosen back end, or None if it has no way."""
        return from_backend(arguments, wanted, choice, arguments[0].device, self)

    def by_reference(self, arguments: Any, wanted: Wanted, choice: str) -> tuple[Tensor, Any]:
        """The value and its pullback from autograd."""
        with backends.use_backend(choice):
            return vjp(self.reference, arguments, wanted)

    def rebuilt(self, arguments: Any, wanted: Wanted, choice: str) -> Any:
        """A pullback that can be differentiated. The operations within take no node that would
        have to be rebuilt too."""
        before, _mode.rebuilding = _mode.rebuilding, True
        try:
            with backends.use_backend(choice):
                return vjp(self if self.slope else self.reference, arguments, wanted)[1]
        finally:
            _mode.rebuilding = before

    def _has_slope(self, arguments: Any, choice: str) -> bool:
        if self.slope is None or not self.per_set(arguments):
            return False
        return not backends.lacks(choice, arguments[0].device, self.slope)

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
    arguments: Any, wanted: Wanted, choice: str, device: torch.device, operation: Any = None
) -> Result | None:
    """By the back end's fast form, or else by the operation's `portable`."""
    try:
        backend = backends.serving(choice, device)
        form = backend.fast_forms.get(type(arguments))
        result = form and form(arguments, wanted)
        portable = operation and operation.portable
        return result or (portable and portable(arguments, wanted, backend)) or None
    except Exception as error:
        if not backends.can_give_way(choice, device, error):
            raise
        # If this raises too, the input is at fault.
        result = from_backend(arguments, wanted, "torch", device, operation)
        if operation and not result:
            with backends.use_backend("torch"), torch.no_grad():
                operation.reference(arguments)
        backends.give_way(device, error)
        return result


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], arguments: Any, *tensors: Tensor) -> Tensor | None:
        operation, choice, wanted, _, _ = ctx.call = call
        recomputing = _mode.recomputing
        result = operation.compute(arguments, () if recomputing else wanted, choice)
        if result is None:
            return None
        ctx.save_for_backward(*tensors)
        # Checkpointing and other hooks must govern all that is kept, and cannot see into a closure.
        ctx.pullback = None if recomputing or saved_tensor_hooks(False) else result[1]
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
            gradients = operation.rebuilt(arguments, wanted, choice)(grad)
        else:
            gradients = operation.gradients(arguments, wanted, choice, grad)
        return None, None, *map(gradients.get, names)


class _TwiceDifferentiable(torch.autograd.Function):
    """A value per set, and its gradients as further results. The backward pass multiplies those,
    so its own derivative arrives here again, as a direction for each."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], arguments: Any, *tensors: Tensor) -> Any:
        operation, choice, wanted, _, _ = ctx.call = call
        value, pullback = operation.compute(arguments, wanted, choice) or (None, None)
        if value is None:
            return (None,)
        ctx.ones = torch.ones_like(value)
        gradients = operation.gradients(arguments, wanted, choice, ctx.ones, pullback)
        results = value, *map(gradients.get, wanted)
        ctx.save_for_backward(*tensors, *results)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *directions: Tensor | None) -> Any:
        operation, choice, wanted, names, constants = ctx.call
        saved, found = ctx.saved_tensors, {}
        value, *firsts = saved[len(names) :]
        gradients = dict(zip(wanted, firsts, strict=True))
        along = {k: each for k, each in zip(wanted, directions, strict=True) if each is not None}
        if along:
            arguments = operation.arguments(**constants, **dict(zip(names, saved, strict=False)))
            slope = operation.slope(arguments, along, value, gradients)
            plain = any(map(needs_plain_torch, along.values()))
            result: Any = not plain and from_backend(slope, wanted, choice, value.device)
            if result:
                found = result[1](ctx.ones)
            else:
                with backends.use_backend(choice):
                    found = second_vjp(operation.reference, arguments, wanted, along)
        if grad is not None:
            for name, first in gradients.items():
                term = first * per_set_factor(grad, first)
                found[name] = term + found[name] if along else term
        return None, None, *map(found.get, names)


# Without `Function.apply`'s own checks, which serve `torch.func` and take 2 µs.
_apply = super(torch.autograd.Function, _Node).apply
_apply_twice = super(torch.autograd.Function, _TwiceDifferentiable).apply
