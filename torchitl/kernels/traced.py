"""An `Operation` as an operator that tracers record, and do not look into.

Its gradient is registered with it, so it survives in an exported graph. An operator takes no named
tuple, so the arguments travel as their tensors, their floats, and a layout of the whole.
"""

import ast
import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchitl._core.autograd import needs_plain_torch
from torchitl._core.operators import define_operator
from torchitl._core.version import __version__
from torchitl.kernels.backends import use_backend
from torchitl.kernels.interface import per_set_factor

OPERATIONS: dict[str, Any] = {}  # each `Operation`, by the name of its arguments' class


def call(name: str, arguments: Any, backend: str) -> Tensor:
    tensors: list[Tensor] = []
    floats: list[Tensor] = []
    # torch keeps compiled graphs on disk, and must not take one that another release traced.
    layout = f"{_flatten(tuple(arguments), tensors, floats)}  # {__version__}"
    # `jit.trace` takes no list of bools, and insists on the same graph with and without autograd.
    training = torch.is_grad_enabled() and not torch.jit.is_tracing()
    wanted = [int(training and tensor.requires_grad) for tensor in tensors]
    numbers = torch.stack(floats) if floats else None
    is_compiled = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    operator = torch.ops.torchitl.compiled_value if is_compiled else torch.ops.torchitl.value
    return operator(name, backend, layout, tensors, numbers, wanted)[0]


def _flatten(value: Any, tensors: list[Tensor], floats: list[Tensor]) -> str:
    """A Python literal, with a placeholder for each tensor and float."""
    if isinstance(value, tuple):
        return "(" + "".join([_flatten(each, tensors, floats) + "," for each in value]) + ")"
    if isinstance(value, Tensor):
        tensors.append(value)
        return "'tensor'"
    if isinstance(value, (float, torch.SymFloat)):
        # As a tensor, a number that is annealed needs no new graph for each value.
        floats.append(torch.ones((), dtype=torch.float64, device="cpu") * value)  # type: ignore[operator]
        return "'float'"
    if isinstance(value, (torch.dtype, str)):
        return f"'{value}'"
    return str(value if value is None or isinstance(value, bool) else operator.index(value))


@functools.cache
def _parsed(name: str, layout: str) -> tuple[Any, list[Any], list[tuple[int, Any]], list[str]]:
    """The operation, its constants, the places and slots of the rest, and the tensors."""
    operation, slots = OPERATIONS[name], ast.literal_eval(layout)
    varying = [(place, slot) for place, slot in enumerate(slots) if _varies(slot)]
    constants = [None if _varies(slot) else _filled(slot, {}) for slot in slots]
    names = [operation.arguments._fields[place] for place, slot in varying if slot == "tensor"]
    return operation, constants, varying, names


def _varies(slot: Any) -> bool:
    return any(map(_varies, slot)) if isinstance(slot, tuple) else slot in ("tensor", "float")


def _filled(slot: Any, sources: Mapping[str, Iterator[Any]]) -> Any:
    if slot in sources:
        return next(sources[slot])
    if isinstance(slot, tuple):
        return tuple(_filled(each, sources) for each in slot)
    is_dtype = isinstance(slot, str) and slot.startswith("torch.")
    return getattr(torch, slot.removeprefix("torch.")) if is_dtype else slot


def _unflatten(
    name: str, layout: str, tensors: Sequence[Tensor], floats: Sequence[float], wanted: Any
) -> tuple[Any, Any, dict[str, Tensor]]:
    """The operation, its arguments, and those tensors that take a gradient by their names."""
    operation, constants, varying, names = _parsed(name, layout)
    values, sources = constants.copy(), {"tensor": iter(tensors), "float": iter(floats)}
    for place, slot in varying:
        values[place] = _filled(slot, sources)
    inputs = {names[index]: tensors[index] for index, needed in enumerate(wanted) if needed}
    return operation, operation.arguments._make(values), inputs


def _floats(numbers: Tensor | None) -> list[float]:
    return [] if numbers is None else numbers.tolist()


def _like(template: Tensor, values: Tensor | None) -> Tensor:
    """Exactly as the tracer was promised."""
    if values is None:
        return template.new_zeros(template.shape)
    if values.dtype != template.dtype or values.shape != template.shape:
        values = values.to(template.dtype).reshape(template.shape)
    values = values.contiguous()
    # Part of a buffer may be misaligned, and shares its storage with another result.
    return values if values.nbytes == values.untyped_storage().nbytes() else values.clone()


def _value(
    name: str, backend: str, layout: str, tensors: list[Tensor], numbers: Tensor | None, wanted: Any
) -> list[Tensor]:
    """The value, followed by the wanted gradients if they do not depend on the one coming back."""
    operation, arguments, inputs = _unflatten(name, layout, tensors, _floats(numbers), wanted)
    template = operation.result(arguments)
    inputs = inputs if template.ndim == 0 or operation.per_set(arguments) else {}
    result = operation.compute(arguments, inputs, backend)
    if result and not inputs:
        return [_like(template, result[0])]
    if not inputs:
        with use_backend(backend), torch.no_grad():
            return [_like(template, operation.reference(arguments))]
    value, pullback = result or operation.by_reference(arguments, inputs, backend)
    gradients = operation.gradients(arguments, inputs, backend, torch.ones_like(value), pullback)
    return [_like(template, value), *(_like(inputs[name], gradients.get(name)) for name in inputs)]


def _value_shapes(
    name: str, backend: str, layout: str, tensors: list[Tensor], numbers: Tensor | None, wanted: Any
) -> list[Tensor]:
    unknown = [math.nan] * layout.count("'float'")
    operation, arguments, inputs = _unflatten(name, layout, tensors, unknown, wanted)
    template = operation.result(arguments)
    inputs = inputs if template.ndim == 0 or operation.per_set(arguments) else {}
    return [template, *(tensor.new_empty(tensor.shape) for tensor in inputs.values())]


def _gradients(
    name: str,
    backend: str,
    layout: str,
    tensors: list[Tensor],
    numbers: Tensor | None,
    wanted: list[int],
    grad: Tensor,
) -> list[Tensor]:
    operation, arguments, inputs = _unflatten(name, layout, tensors, _floats(numbers), wanted)
    gradients = operation.gradients(arguments, inputs, backend, grad)
    return [_like(inputs[name], gradients.get(name)) for name in inputs]


def _gradient_shapes(*inputs: Any) -> list[Tensor]:
    _, _, _, tensors, _, wanted, _ = inputs
    return [
        each.new_empty(each.shape) for each, needed in zip(tensors, wanted, strict=True) if needed
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.name, ctx.backend, ctx.layout, tensors, numbers, ctx.foreseen = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(numbers, *tensors, *output[1:])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    return None, None, None, _by_tensors(ctx, grads[0], ctx.needs_input_grad[3]), None, None


def _by_tensors(ctx: Any, grad: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    wanted = list(map(int, needed))
    numbers, *saved = ctx.saved_tensors
    tensors, ready = saved[: len(wanted)], saved[len(wanted) :]
    if needs_plain_torch(grad):
        operation, arguments, inputs = _unflatten(
            ctx.name, ctx.layout, tensors, _floats(numbers), wanted
        )
        found = list(operation.by_reference(arguments, inputs, ctx.backend)[1](grad).values())
    elif ready and wanted == ctx.foreseen:  # a graph may have been exported without gradients
        found = [each * per_set_factor(grad, each).to(each) for each in ready]
    else:
        found = torch.ops.torchitl.gradients(
            ctx.name, ctx.backend, ctx.layout, tensors, numbers, wanted, grad
        )
    gradients = iter(found)
    return [next(gradients) if each else None for each in wanted]


class _CompiledValue(torch.autograd.Function):
    """`torch.compile` looks through this, and records an operator that has no gradient of its own.

    One that has passes through Python once more, which takes longer than a small sum.
    """

    @staticmethod
    def forward(ctx: Any, inputs: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        output = torch.ops.torchitl.bare_value(*inputs)
        _save(ctx, inputs, output)
        return tuple(output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_by_tensors(ctx, grads[0], ctx.needs_input_grad[1:])


_INPUTS = "str name, str backend, str layout, Tensor[] tensors, Tensor? numbers, int[] wanted"
define_operator("value", f"({_INPUTS}) -> Tensor[]", _value, _value_shapes)
define_operator("gradients", f"({_INPUTS}, Tensor grad) -> Tensor[]", _gradients, _gradient_shapes)
torch.library.register_autograd("torchitl::value", _backward, setup_context=_save)
define_operator("bare_value", f"({_INPUTS}) -> Tensor[]", _value, _value_shapes)
torch.library.define("torchitl::compiled_value", f"({_INPUTS}) -> Tensor[]")
torch.library.impl(
    "torchitl::compiled_value",
    "CompositeImplicitAutograd",
    lambda *inputs: list(_CompiledValue.apply(inputs, *inputs[3])),
)
