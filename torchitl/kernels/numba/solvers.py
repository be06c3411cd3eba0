"""Whole sums with their pullbacks, in NumPy, for eager mode on the CPU. See `autograd.Solver`.

On a few hundred points a torch operation costs as much as the sum, and a NumPy one a fifth.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl._core.autograd import Solution
from torchitl._core.jit import jit_reordered
from torchitl.kernels.log_sum import LogSum
from torchitl.kernels.numba import backend
from torchitl.kernels.numba.arrays import Array, Job, as_array, as_widths
from torchitl.kernels.numba.two_pass.fields import ByArgument
from torchitl.kernels.numba.two_pass.log_fields import LogFields
from torchitl.kernels.pairs import TOTAL_NEED


def plain_total(wanted: Sequence[bool], x: Tensor, sigma: float) -> Solution:
    """The commonest sum, `log_mean_kernel(x, None, sigma)`, with the least bookkeeping."""
    shape = x.shape
    points = as_array(x, (-1, shape[-2], shape[-1]))
    job = Job(points, None, as_widths(sigma, len(points)))
    sums, _ = backend.array_moments(job, TOTAL_NEED[wanted[0]])
    values = np.empty(len(points), points.dtype)
    _finish_plain(sums.zeroth, sums.first.reshape(len(points), -1), sigma, values)

    def pullback(grad: Tensor) -> list[Tensor | None]:
        slopes = torch.from_numpy(sums.first.reshape(shape))
        return [slopes.mul_(grad[..., None, None] if grad.ndim else grad), None]

    return torch.from_numpy(values.reshape(shape[:-2])), pullback


@jit_reordered
def _finish_plain(zeroth: Array, first: Array, sigma: float, values: Array) -> None:
    for s in range(len(values)):
        total = 0.0
        for i in range(zeroth.shape[1]):
            total += zeroth[s, i]
        values[s] = math.log(total / zeroth.shape[1] / zeroth.shape[1])
        for i in range(first.shape[1]):
            first[s, i] *= -2 / (sigma * total)


def log_sum(wanted: Sequence[bool], *arguments: Any) -> Solution | None:
    """Any `LogSum`, unless it is so large that torch's operations around it are the quicker."""
    job = LogSum._make(_as_arrays(arguments))
    x, y, sigma, row_weights, column_weights, per_row, leave_one_out = job
    if job.needs_columns(wanted):  # the fused path would take two passes as well
        shares = None if per_row else 1 / x.shape[-2] if row_weights is None else row_weights
        fields = LogFields(x, y, sigma, shares, column_weights, None, leave_one_out)
        if found := fields.solve(ByArgument(*wanted[:5])):
            return _solution(*found)
    if x.size > thresholds.NUMPY_MAX_ELEMENTS:
        return None
    with np.errstate(all="ignore"):  # NaN and inf pass silently, as in torch
        value, state = job.forward(backend.moments, wanted)
    return _solution(value, lambda grad: job.gradients(backend.moments, state, grad, wanted))


def log_fields(wanted: Sequence[bool], *arguments: Any) -> Solution | None:
    """Any `LogFields`, unless separate sums are the quicker."""
    found = LogFields._make(_as_arrays(arguments)).solve(ByArgument(*wanted[:6]))
    return found and _solution(*found)


def _as_arrays(arguments: Sequence[Any]) -> list[Any]:
    return [each.numpy(force=True) if hasattr(each, "numpy") else each for each in arguments]


def _solution(value: Any, pullback: Callable[[Array], Sequence[Array | None]]) -> Solution:
    def on_tensors(grad: Tensor) -> list[Tensor | None]:
        with np.errstate(all="ignore"):
            gradients = pullback(grad.numpy(force=True))
        return [None if each is None else torch.from_numpy(each) for each in gradients]

    return torch.from_numpy(np.asarray(value)), on_tensors
