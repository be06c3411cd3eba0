"""The commonest sum in one call: all pairs of unweighted sets, at one fixed width.

On a few hundred points the general route's bookkeeping would cost more than the sum.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchitl._jit import jit_reordered
from torchitl.kernels.cpu.arrays import Array, Job
from torchitl.kernels.cpu.backend import array_moments, as_array
from torchitl.kernels.pairs import Need

# By whether a gradient is wanted.
TOTAL_NEED = {gradient: Need(int(gradient), rows=False, logs=False) for gradient in (False, True)}


def value_and_gradient(x: Tensor, sigma: float, gradient: bool) -> tuple[Tensor, Tensor | None]:
    """Of `log_mean_kernel(x, None, sigma)`."""
    shape = x.shape
    points = as_array(x, (-1, shape[-2], shape[-1]))
    sigmas, values = np.empty((len(points), 1)), np.empty(len(points), points.dtype)
    sigmas.fill(sigma)
    sums, _ = array_moments(Job(points, None, sigmas), TOTAL_NEED[gradient])
    _finish(sums.zeroth, sums.first.reshape(len(points), -1), sigma, values)
    slopes = torch.from_numpy(sums.first.reshape(shape)) if gradient else None
    return torch.from_numpy(values.reshape(shape[:-2])), slopes


@jit_reordered
def _finish(zeroth: Array, first: Array, sigma: float, values: Array) -> None:
    for s in range(len(values)):
        total = 0.0
        for i in range(zeroth.shape[1]):
            total += zeroth[s, i]
        values[s] = math.log(total / zeroth.shape[1] / zeroth.shape[1])
        for i in range(first.shape[1]):
            first[s, i] *= -2 / (sigma * total)
