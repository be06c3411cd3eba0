"""The choice of back end."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torchitl._core.devices import can_read, widest_float
from torchitl._core.operators import define_operator
from torchitl.kernels.pairs import Backend, Moments, Need, Pairs

_MODULES = {
    "torch": "torchitl.kernels.torch.tiled",
    "numba": "torchitl.kernels.numba.backend",
    "triton": "torchitl.kernels.triton.backend",
}


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


_choice = _Choice()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Compute kernel sums with one back end in this thread, and in their backward passes.

    A checkpointed function runs again later, perhaps on another thread, so enter it inside one.

    Args:
        name: ``"auto"`` (numba for CPU tensors, torch for others), ``"torch"``, ``"numba"``
            or ``"triton"``. A back end that cannot serve a tensor raises a `RuntimeError`.

    Example:
        >>> import torch, torchitl
        >>> with torchitl.use_backend("torch"):
        ...     torchitl.functional.quadratic_entropy(torch.tensor([0.0, 0.5, 3.0]), 1.0)
        tensor(1.7564)
    """
    if name != "auto" and name not in _MODULES:
        raise ValueError(f"name must be one of {['auto', *_MODULES]}, got {name!r}")
    previous, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = previous


def backend_for(tensor: Tensor) -> str:
    """The name of the back end that is to serve this tensor."""
    name = _choice.name
    if name == "auto":
        return "numba" if tensor.is_cpu else "torch"
    if name == "numba" and not tensor.is_cpu:
        raise RuntimeError(f"the numba back end takes CPU tensors, got one on {tensor.device}")
    return name


def solvers_for(tensor: Tensor) -> ModuleType | None:
    """`cpu.solvers`, if this tensor is theirs to serve."""
    served = can_read(tensor) and _choice.name in ("auto", "numba") and tensor.numel()
    return _solvers() if served else None


@functools.cache
def _solvers() -> ModuleType:
    return importlib.import_module("torchitl.kernels.numba.solvers")


def moments(backend: str, pairs: Pairs, need: Need) -> Moments:
    """Run a back end. `torch.compile` sees one opaque operator, whose width must be a tensor."""
    if not torch.compiler.is_compiling():
        return load(backend)(pairs, need)
    zeroth, *optional = torch.ops.torchitl.moments(backend, *pairs, *need)
    return Moments(
        zeroth,
        optional[0] if need.order > 0 else None,
        optional[1] if need.order > 1 else None,
        optional[-1] if need.logs else None,
    )


@functools.cache
def load(backend: str) -> Backend:
    return importlib.import_module(_MODULES[backend]).moments


def _operator(backend: str, *arguments: Any) -> list[Tensor]:
    pairs, need = Pairs(*arguments[:-3]), Need(*arguments[-3:])
    zeroth, first, second, shift = load(backend)(pairs, need)
    if second is not None and arguments[2].shape[-1] == 1:
        second = second.sum(-1, keepdim=True)
    results = [each.contiguous() for each in (zeroth, first, second) if each is not None]
    if need.logs:
        wide = widest_float(zeroth.device)
        results.append(
            zeroth.new_zeros(zeroth.shape, dtype=wide)
            if shift is None
            else shift.to(wide).contiguous()
        )
    return results


def _operator_shapes(
    backend: str, x: Tensor, y: Tensor | None, sigma: Tensor, *others: Any
) -> list[Tensor]:
    need = Need(*others[-3:])
    shifts = [x.new_empty(x.shape[:-1], dtype=widest_float(x.device))] if need.logs else []
    shapes = [x.shape[:-1], x.shape, (*x.shape[:-1], sigma.shape[-1])]
    return [*(x.new_empty(shape) for shape in shapes[: need.order + 1]), *shifts]


define_operator(
    "moments",
    "(str backend, Tensor x, Tensor? y, Tensor sigma, Tensor? weights, Tensor? offsets, "
    "bool leave_one_out, int order, bool rows, bool logs) -> Tensor[]",
    _operator,
    _operator_shapes,
)
