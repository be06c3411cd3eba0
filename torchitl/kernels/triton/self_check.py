"""Each path proves itself against the torch back end, once per process and card.

Its case is small, has odd sizes, and is of the kind of the job at hand, so that the code that it
compiles is the code that will run.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from torchitl._core.devices import can_synchronise
from torchitl.kernels.interface import FastForm, NotYetChecked, Wanted
from torchitl.kernels.pairs import Width
from torchitl.kernels.traced import OPERATIONS

# Of one quantity: what the path found, and what the torch back end did.
Comparisons = Iterable[tuple[Tensor, Tensor]]

ROWS, COLUMNS = 139, 45
_TOLERANCE = 1e-4

_proven: set[tuple[object, torch.device]] = set()


def prove(path: str, like: Tensor, compare: Callable[[], Comparisons]) -> None:
    """Raise unless this path agrees with the torch back end on the device of `like`."""
    if (path, like.device) in _proven:
        return
    if not can_synchronise(like):
        raise NotYetChecked(
            f"the triton back end must check its {path} before a CUDA graph can hold it: "
            "run the same step once before the capture"
        )
    # A new thread has none of the caller's modes, such as autocast or a checkpoint's hooks.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_assert_agreement, path, compare).result()
    _proven.add((path, like.device))


def prove_form(
    path: str, like: Tensor, form: FastForm, case: Callable[[], Any], wanted: Wanted
) -> None:
    """`prove` a fast form's value and gradients, on the arguments that `case` makes."""

    def compare() -> Comparisons:
        arguments = case()
        # Autograd has one thread per card, which may be the one that waits for this check.
        on_cpu = arguments._make(_in_float64_on_cpu(each) for each in arguments)
        operation = OPERATIONS[type(arguments).__name__]
        expected, expected_pullback = operation.by_reference(on_cpu, wanted, "torch")
        value, pullback = form(arguments, wanted)  # type: ignore[misc]
        yield value, expected
        if wanted:
            gradients = pullback(torch.full_like(value, 0.75))  # type: ignore[misc]
            for name, gradient in expected_pullback(torch.full_like(expected, 0.75)).items():
                yield gradients[name], gradient  # type: ignore[misc]

    prove(path, like, compare)


def _in_float64_on_cpu(value: Any) -> Any:
    return value.to("cpu", torch.float64) if isinstance(value, Tensor) else value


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


def points_and_width(x: Tensor, sigma: Width) -> tuple[Tensor, Width]:
    """Two sets in the dimension of x, with a width in the form of σ."""
    draw, dimensions = draws(x), x.shape[-1]
    points, width = draw(2, ROWS, dimensions), 0.6 * dimensions**0.5
    if isinstance(sigma, float):
        return points, width
    return points, width * (draw(2, 1, sigma.shape[-1]) / 9).exp()
