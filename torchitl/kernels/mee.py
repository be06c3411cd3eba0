"""The MEE loss in one call of a back end.

As small torch operations its robust statistics cost more than its kernel sum. The formula is
stated in `functional.error`, and a test holds each fused form equal to it.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchitl._core.autograd import needs_gradient, rebuilt_gradients
from torchitl._core.devices import is_transformed
from torchitl._core.operators import define_operator
from torchitl.kernels.backends import backend_for

SHORTEST_TWO_THIRDS = 1.935  # of a normal distribution, in standard deviations
MAD_TO_STD = 1.4826
BIWEIGHT_WINDOW = 9.0  # in spreads
BIWEIGHT_STEPS = 3
HUBER_MIN_DELTA = 3.0  # in spreads

_MODULES = {"numba": "torchitl.kernels.numba.mee", "triton": "torchitl.kernels.triton.mee"}
_MAX_FUSED_ERRORS = 2**29  # sums of two indices must fit in 32 bits


class Settings(NamedTuple):
    sigma: float | None
    width: float
    tail: float
    output_dim: int | None  # not negative


# (input, target, settings) to the loss.
Statement = Callable[[Tensor, Tensor, Any], Tensor]
# (input, target, settings, whether a gradient is wanted) to the loss and its gradient by input.
Fused = Callable[[Tensor, Tensor, Settings, bool], tuple[Tensor, Tensor]]


def least_spread(dtype: torch.dtype) -> float:
    """A floor for the spread, at which its square and its inverse are still in range."""
    return float(torch.finfo(dtype).tiny ** 0.5)


def fused_or(statement: Statement, input: Tensor, target: Tensor, settings: Settings) -> Tensor:
    """The loss from the back end's fused form if it has one, or else from `statement`."""
    backend = backend_for(input)
    if backend not in _MODULES or is_transformed() or input.numel() > _MAX_FUSED_ERRORS:
        return statement(input, target, settings)
    if needs_gradient((input, target)):
        return _FusedLoss.apply(input, target, settings, statement, backend)
    return _run(backend, input, target, settings, False)[0]


def _run(
    backend: str, input: Tensor, target: Tensor, settings: Settings, gradient: bool
) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_compiling():
        # As tensors, numbers that are annealed need no new graph for each value.
        sigma, width, tail, output_dim = settings
        one = torch.ones((), dtype=torch.float64, device="cpu")
        numbers = torch.stack([one * (0.0 if sigma is None else sigma), one * width, one * tail])
        return torch.ops.torchitl.mee(backend, input, target, numbers, output_dim)
    return _load(backend)(input, target, settings, gradient)


@functools.cache
def _load(backend: str) -> Fused:
    return importlib.import_module(_MODULES[backend]).loss_and_gradient


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        settings: Settings,
        statement: Statement,
        backend: str,
    ) -> Tensor:
        loss, gradient = _run(backend, input, target, settings, True)
        ctx.settings, ctx.statement = settings, statement
        ctx.save_for_backward(input, target, gradient)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, target, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():
            return rebuilt_gradients(ctx, ctx.statement, (input, target, ctx.settings), grad)
        gradient = gradient * grad
        return gradient, -gradient if ctx.needs_input_grad[1] else None, None, None, None


def _operator(
    backend: str, input: Tensor, target: Tensor, numbers: Tensor, output_dim: int | None
) -> tuple[Tensor, Tensor]:
    sigma, width, tail = numbers.tolist()
    return _load(backend)(input, target, Settings(sigma or None, width, tail, output_dim), True)


def _operator_shapes(backend: str, input: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return input.new_empty(()), input.new_empty(input.shape)


define_operator(
    "mee",
    "(str backend, Tensor input, Tensor target, Tensor numbers, int? output_dim) "
    "-> (Tensor, Tensor)",
    _operator,
    _operator_shapes,
)
