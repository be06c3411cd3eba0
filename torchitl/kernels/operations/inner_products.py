"""The linear kernel's matrix, `rows @ rows.mT`, for half the work of a general product."""

from typing import NamedTuple

from torch import Tensor

from torchitl._core.devices import without_autocast
from torchitl.kernels.engine import Operation
from torchitl.kernels.interface import Pullback


class InnerProducts(NamedTuple):
    rows: Tensor


def inner_products(rows: Tensor) -> Tensor:
    """Of (..., N, d) rows in float32 or float64, (..., N, N)."""
    return _inner_products(InnerProducts(rows))


def _by_torch(arguments: InnerProducts) -> Tensor:
    with without_autocast(arguments.rows):
        return arguments.rows @ arguments.rows.mT


def pullback_to(rows: Tensor) -> Pullback:
    def pullback(grad: Tensor) -> dict[str, Tensor]:
        with without_autocast(rows):
            return {"rows": (grad + grad.mT) @ rows}

    return pullback


_inner_products = Operation(
    InnerProducts,
    reference=_by_torch,
    result=None,
    portable=lambda arguments, *_: (_by_torch(arguments), pullback_to(arguments.rows)),
)
