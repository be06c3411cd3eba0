"""Whole sums with their pullbacks, in NumPy.

On a few hundred points a torch operation costs as much as the sum, and a NumPy one a fifth.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl._core.devices import numpy_view, to_numpy
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.measures.forms import of_one_set
from torchitl.kernels.numba.two_pass.log_fields import TwoPass, log_sum_in_arrays, takes_second_pass
from torchitl.kernels.operations.log_sum import LogSum
from torchitl.kernels.operations.public import OfOneSet
from torchitl.kernels.operations.shared import SharedFields


def log_sum(arguments: LogSum, wanted: Wanted) -> Result | None:
    """It declines a sum so large that torch's operations around it are the quicker."""
    x, y, sigma, row_weights, _, per_row, leave_one_out = arguments
    if not x.numel():
        return None
    is_plain = y is None and row_weights is None and not (per_row or leave_one_out)
    if is_plain and (total := of_one_set(OfOneSet(x, sigma, name="log_mean_kernel"), wanted)):
        return total
    is_large = x.numel() > thresholds.NUMPY_MAX_ELEMENTS
    if is_large and not takes_second_pass(arguments, wanted):
        return None
    found = log_sum_in_arrays(_as_arrays(arguments), wanted, or_by_moments=not is_large)
    return found and _as_tensors(*found)


def shared_fields(arguments: SharedFields, wanted: Wanted) -> Result | None:
    """It declines where separate sums are the quicker."""
    if not arguments.x.numel():
        return None
    x, y, sigma, weights, sigma_y, leave_one_out = _as_arrays(arguments)
    found = TwoPass(x, y, sigma, None, weights, sigma_y, leave_one_out).log_fields(wanted)
    return found and _as_tensors(*found)


def _as_arrays(arguments: Any) -> Any:
    return arguments._make(
        [to_numpy(each) if hasattr(each, "numpy") else each for each in arguments]
    )


def _as_tensors(value: Any, pullback: Callable[[Array], Mapping[str, Array]]) -> Result:
    def on_tensors(grad: Tensor) -> dict[str, Tensor]:
        with np.errstate(all="ignore"):
            gradients = pullback(numpy_view(grad))
        return dict(zip(gradients, map(torch.from_numpy, gradients.values()), strict=True))

    return torch.from_numpy(np.asarray(value)), on_tensors
