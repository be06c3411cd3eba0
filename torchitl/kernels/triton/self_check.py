"""Each path proves itself against the torch back end, once per process, card and variant.

Its case is small, has odd sizes, and is of the kind of the job at hand, so that the code that it
compiles is the code that will run. A variant is whatever else changes that code.
"""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from torchitl._core.devices import can_synchronise
from torchitl.kernels.interface import FastForm, NotYetChecked, Wanted, map_tensors
from torchitl.kernels.pairs import Width
from torchitl.kernels.traced import OPERATIONS

# Of one quantity: what the path found, and what the torch back end did.
Comparisons = Iterable[tuple[Tensor, Tensor]]

ROWS, COLUMNS = 139, 45
_MANY_DIMENSIONS = 512  # from here on, only the remainder by 32 changes the code
_TOLERANCE = 1e-4

_proven: set[Hashable] = set()


def prove(path: str, variant: Hashable, like: Tensor, compare: Callable[[], Comparisons]) -> None:
    """Raise unless this path agrees with the torch back end on the device of `like`."""
    key = path, variant, like.dtype, like.device
    if key in _proven:
        return
    if not can_synchronise(like):
        raise NotYetChecked(
            f"the triton back end must check its {path} before a CUDA graph can hold it: "
            "run the same step once before the capture"
        )
    # A new thread has none of the caller's modes, such as autocast or a checkpoint's hooks.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_assert_agreement, path, compare).result()
    _proven.add(key)


def prove_form(
    path: str,
    variant: Hashable,
    like: Tensor,
    form: FastForm,
    case: Callable[[], Any],
    wanted: Wanted,
) -> None:
    """`prove` a fast form's value and gradients, on the arguments that `case` makes."""

    def compare() -> Comparisons:
        arguments = case()
        # Autograd has one thread per card, which may be the one that waits for this check.
        on_cpu = map_tensors(lambda each: each.to("cpu", torch.float64), arguments)
        operation = OPERATIONS[type(arguments).__name__]
        expected, expected_pullback = operation.by_reference(on_cpu, wanted, "torch")
        value, pullback = form(arguments, wanted)  # type: ignore[misc]
        yield value, expected
        if wanted:
            gradients = pullback(torch.full_like(value, 0.75))  # type: ignore[misc]
            for name, gradient in expected_pullback(torch.full_like(expected, 0.75)).items():
                yield gradients[name], gradient  # type: ignore[misc]

    prove(path, (variant, *wanted), like, compare)


def _assert_agreement(path: str, compare: Callable[[], Comparisons]) -> None:
    for found, expected in compare():
        error = (
            (found.reshape(expected.shape).to(expected) - expected).norm() / expected.norm()
        ).item()
        if not error <= _TOLERANCE:
            raise RuntimeError(
                f"the triton back end's {path} is off by {error:.1e} on a test case, "
                "compared with the torch back end"
            )


def draws(like: Tensor) -> Callable[..., Tensor]:
    """A source of normal numbers by shape, which leaves torch's own generators as they are."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device="cpu").to(like)


def case_dimensions(x: Tensor) -> int:
    return min(x.shape[-1], _MANY_DIMENSIONS + x.shape[-1] % 32)


def variant_of(x: Tensor, sigma: Width) -> Hashable:
    """All that `points_and_width` takes from its arguments."""
    return case_dimensions(x), None if isinstance(sigma, float) else sigma.shape[-1] > 1


def points_and_width(x: Tensor, sigma: Width) -> tuple[Tensor, Width]:
    """Two sets of the kind of x, with a width in the form of σ."""
    draw, dimensions = draws(x), case_dimensions(x)
    points, width = draw(2, ROWS, dimensions), 0.6 * dimensions**0.5
    if isinstance(sigma, float):
        return points, width
    return points, width * (draw(2, 1, min(sigma.shape[-1], dimensions)) / 9).exp()
