"""The commonest sum, of an unweighted set with itself, and the entropies that are made of it."""

import math

import numpy as np
import torch
from torch import Tensor

from torchitl._core.jit import jit_reordered
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array, Job, as_array, as_widths
from torchitl.kernels.numba.fast_forms.rms_width import add_through_width, widths_and_gradients
from torchitl.kernels.numba.moments import array_moments
from torchitl.kernels.operations.measures import LOG_2_ROOT_PI, EntropyAtOwnWidth, QuadraticEntropy
from torchitl.kernels.operations.rms_width import LEAST_WIDTH
from torchitl.kernels.operations.sums import NEAR_ONE
from torchitl.kernels.pairs import Need, Width

_NEEDS = [Need(order, rows=False, logs=False) for order in range(3)]


def plain_total(x: Tensor, sigma: Width, wanted: Wanted, entropy: bool = False) -> Result | None:
    """The log of the mean kernel, or the quadratic entropy. It declines a width per coordinate."""
    if not x.numel() or (type(sigma) is not float and sigma.shape[-1] > 1):  # type: ignore[union-attr]
        return None
    points = as_array(x, (-1, *x.shape[-2:]), keep=False)
    order = 2 if "sigma" in wanted else int("x" in wanted)
    widths = as_widths(sigma, len(points))
    return _result(x, wanted, *_totals(points, widths, order, -1.0 if entropy else 1.0, entropy))


def quadratic_entropy(arguments: QuadraticEntropy, wanted: Wanted) -> Result | None:
    """See `FastForm`."""
    return plain_total(*arguments, wanted, entropy=True)


def entropy_at_own_width(arguments: EntropyAtOwnWidth, wanted: Wanted) -> Result | None:
    """It declines a matrix entropy so near 0 that it needs float64."""
    x, matrix = arguments
    if not x.numel():
        return None
    points, factor = as_array(x, (-1, *x.shape[-2:]), keep=False), 0.5 if matrix else 1.0
    widths, slopes = widths_and_gradients(points, None, LEAST_WIDTH[x.dtype], bool(wanted))
    widths = np.multiply(widths[:, None], factor, dtype=np.float64)
    values, by_points, by_width = _totals(points, widths, 2 * bool(wanted), -1.0, not matrix)
    if matrix and points.itemsize == 4 and np.count_nonzero(values < -NEAR_ONE):
        return None
    if wanted:
        add_through_width(by_points.reshape(slopes.shape), by_width * factor, slopes)
    return _result(x, wanted, values, by_points, by_width)


def _totals(
    points: Array, widths: Array, order: int, sign: float, normalised: bool
) -> tuple[Array, Array, Array]:
    """`sign * log V` for each set, with its gradients by the points, (B, N d), and by the width."""
    sets, _, dimensions = points.shape
    (zeroth, first, second), _ = array_moments(Job(points, None, widths), _NEEDS[order])
    values, by_width = np.empty((2, sets), points.dtype)
    first, second = first.reshape(sets, -1), second.reshape(sets, -1)
    _finish(zeroth, first, second, widths, sign, dimensions * normalised, values, by_width)
    return values, first, by_width


def _result(x: Tensor, wanted: Wanted, values: Array, by_points: Array, by_width: Array) -> Result:
    shape = x.shape

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        factors, gradients = grad[..., None, None] if grad.ndim else grad, {}
        if "x" in wanted:
            gradients["x"] = torch.from_numpy(by_points.reshape(shape)).mul_(factors)
        if "sigma" in wanted:
            gradients["sigma"] = torch.from_numpy(by_width.reshape(*shape[:-2], 1, 1)) * factors
        return gradients

    return torch.from_numpy(values.reshape(shape[:-2])), pullback


@jit_reordered
def _finish(
    zeroth: Array, first: Array, second: Array, widths: Array,
    sign: float, normalised_dimensions: int, values: Array, by_width: Array,
) -> None:  # fmt: skip
    """Fill the values and the gradients by the width, and turn `first` into those by the points."""
    for s in range(len(values)):
        sigma, count, total, spread = widths[s, 0], zeroth.shape[1], 0.0, 0.0
        for i in range(count):
            total += zeroth[s, i]
        for i in range(second.shape[1]):
            spread += second[s, i]
        log_normaliser = -normalised_dimensions * (math.log(sigma) + LOG_2_ROOT_PI)
        values[s] = sign * (math.log(total / count / count) + log_normaliser)
        by_width[s] = sign * (2 * spread / total - normalised_dimensions) / sigma
        for i in range(first.shape[1]):
            first[s, i] *= -2 * sign / (sigma * total)
