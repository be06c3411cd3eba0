"""Derivatives of any order in linear memory, for an operation that has a result for each row.

Autograd would keep the terms of every pair. But such a result is a sum over runs of rows, and the
derivative of a sum is the sum of the runs' derivatives. So one autograd function adds up runs, one
at a time, and its derivative is the same function on the differentiated runs. The value and the
first two derivatives come from the back end, where it has a way.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchitl._core.autograd import batch_first, own_leaf
from torchitl._core.devices import without_autocast
from torchitl._core.private import (
    autograd_enabled,
    is_functionalised,
    is_legacy_batched,
    is_tracing,
)
from torchitl.kernels import backends
from torchitl.kernels.engine import Operation, from_backend

# Some rows, and their result in plain torch from the operation's arguments.
Run = tuple[slice, Callable[[Any], Tensor]]
_Term = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def can_go_by_rows() -> bool:
    """A tracer fuses the plain form, and `functionalize` follows no autograd function."""
    return not (is_tracing() or is_functionalised())


def by_rows(
    operation: Operation,
    arguments: Any,
    runs: Callable[[Any], Iterable[Run]],
    slope: type | None = None,
) -> Tensor:
    """The operation's value, (..., N) or (..., N, k), in a form that every autograd mode follows.

    All tensors have the same batch axes, and the first is (..., N, d). `runs` is given the
    arguments with values that it may read. `slope` is the class by which a back end may offer the
    derivative along a direction, as `FieldSlope` is.
    """
    names = [name for name, each in arguments._asdict().items() if isinstance(each, Tensor)]
    constants, choice = arguments._replace(**dict.fromkeys(names)), backends.choice.name

    def filled(tensors: Sequence[Tensor]) -> Any:
        return constants._replace(**dict(zip(names, tensors, strict=True)))

    def padded(rows: slice, of_rows: Callable[[Any], Tensor], tensors: Sequence[Tensor]) -> Any:
        result, (*batch, count, _) = of_rows(filled(tensors)), tensors[0].shape
        margins = [0, 0] * (result.ndim - len(batch) - 1) + [rows.start, count - rows.stop]
        return [torch.nn.functional.pad(result, margins)]

    def terms(tensors: Sequence[Tensor]) -> Iterable[_Term]:
        return (functools.partial(padded, *run) for run in runs(filled(tensors)))

    def value(tensors: Sequence[Tensor]) -> Any:
        result = operation.compute(filled(tensors), (), choice)
        return [result[0].to(operation.result(filled(tensors)).dtype)]  # type: ignore[index, misc]

    def gradients(wanted: Sequence[int], tensors: Sequence[Tensor]) -> Any:
        *inputs, grad = tensors
        keys = [names[index] for index in wanted]
        found = operation.gradients(filled(inputs), keys, choice, grad)
        return _like(tensors, wanted, [found[key] for key in keys])

    def second(moved: Sequence[int], wanted: Sequence[int], tensors: Sequence[Tensor]) -> Any:
        count = len(names)
        if slope is None:
            return None
        grad, *directions = tensors[count:]
        along = {names[index]: each for index, each in zip(moved, directions, strict=True)}
        keys = [names[index] for index in wanted if index < count]
        result = from_backend(slope(filled(tensors[:count]), along), keys, choice, grad.device)
        if result is None:
            return None
        found = result[1](grad) if keys else {}  # type: ignore[misc]
        return _like(tensors, wanted, [*map(found.get, keys), result[0]])

    summed = _Sum(terms, [value, gradients, second] if operation.portable else [])
    return _Node.apply(summed, *(getattr(arguments, name) for name in names))[0]


def _like(tensors: Sequence[Tensor], wanted: Sequence[int], gradients: Sequence[Any]) -> Any:
    return [each.to(tensors[index].dtype) for index, each in zip(wanted, gradients, strict=False)]


class _Sum:
    """A function from tensors to tensors that is a sum of terms.

    Shortcut k takes the wanted indices of k derivatives and the tensors. It returns that
    derivative, or None to leave it to the terms.
    """

    def __init__(
        self, terms: Callable[[Sequence[Tensor]], Iterable[_Term]], shortcuts: Sequence[Any]
    ) -> None:
        self.terms, self.shortcuts = terms, shortcuts

    def add_up(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        results = (term(tensors) for term in self.terms(tensors))
        with without_autocast(tensors[0]):  # which would reach the products' backward passes
            return functools.reduce(lambda total, more: [*map(torch.add, total, more)], results)

    def derivative(self, count: int, wanted: Sequence[int]) -> "_Sum":
        """From its `count` tensors and the gradients by its results, to those by the wanted."""

        def terms(tensors: Sequence[Tensor]) -> Iterable[_Term]:
            own = self.terms(tensors[:count])
            return (functools.partial(_pull_back, term, count, wanted) for term in own)

        return _Sum(terms, [functools.partial(each, wanted) for each in self.shortcuts[1:]])


def _pull_back(
    term: _Term, count: int, wanted: Sequence[int], tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    again = torch.is_grad_enabled()
    with autograd_enabled():
        inputs = [own_leaf(each) if i in wanted else each for i, each in enumerate(tensors[:count])]
        leaves = [inputs[index] for index in wanted]
        pairs = zip(term(inputs), tensors[count:], strict=True)
        moving = [(result, grad.to(result.dtype)) for result, grad in pairs if result.requires_grad]
        if not moving:
            return [torch.zeros_like(leaf) for leaf in leaves]
        results, grads = zip(*moving, strict=True)
        return torch.autograd.grad(
            results, leaves, grads, create_graph=again, materialize_grads=True
        )


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(summed: _Sum, *tensors: Tensor) -> tuple[Tensor, ...]:
        detached = [each.detach() for each in tensors]
        results = summed.shortcuts and summed.shortcuts[0](detached)
        return tuple(results or summed.add_up(detached))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.summed, *tensors = inputs
        ctx.results = [(each.shape, each.dtype) for each in output]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        wanted = [index for index in range(len(tensors)) if needed[index]]
        derivative = ctx.summed.derivative(len(tensors), wanted)
        if any(map(is_legacy_batched, grads)):  # `is_grads_batched` follows no autograd function
            found = iter(derivative.add_up([*tensors, *grads]))
        else:
            found = iter(_Node.apply(derivative, *tensors, *grads))
        return None, *(next(found) if each else None for each in needed)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor, ...]:
        """The gradients are linear in those by the results, and this is that map's transpose."""
        tensors, count = ctx.saved_tensors, len(tangents)
        device = tensors[0].device
        grads = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in ctx.results]
        total = count + len(grads)
        transpose = ctx.summed.derivative(count, range(count)).derivative(
            total, range(count, total)
        )
        return _Node.apply(transpose, *tensors, *grads, *tangents)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], summed: _Sum, *tensors: Tensor) -> Any:
        results = _Node.apply(summed, *batch_first(info.batch_size, axes[1:], tensors))
        return results, (0,) * len(results)
