"""The linear kernel's matrix, `rows @ rows.mT`, for half the work of a general product."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchitl._core.devices import numpy_view, without_autocast
from torchitl.kernels.engine import Operation
from torchitl.kernels.interface import Backend, Result, Wanted


class InnerProducts(NamedTuple):
    rows: Tensor


def inner_products(rows: Tensor) -> Tensor:
    """Of (..., N, d) rows in float32 or float64, (..., N, N)."""
    return _inner_products(InnerProducts(rows))


def _by_torch(arguments: InnerProducts) -> Tensor:
    with without_autocast(arguments.rows):
        return arguments.rows @ arguments.rows.mT


def _with_pullback(arguments: InnerProducts, wanted: Wanted, backend: Backend) -> Result:
    rows = arguments.rows

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        with without_autocast(rows):
            return {"rows": (grad + grad.mT) @ rows}

    if not rows.is_cpu:
        return _by_torch(arguments), pullback
    array = numpy_view(rows)
    with np.errstate(all="ignore"):  # NumPy sees the symmetry, and computes only one triangle
        return torch.from_numpy(array @ array.mT), pullback


_inner_products = Operation(
    InnerProducts, reference=_by_torch, result=None, portable=_with_pullback, backend="torch"
)
