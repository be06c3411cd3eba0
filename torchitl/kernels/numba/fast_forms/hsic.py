"""HSIC and the CS mutual information: three fields in one pass, and all gradients in another."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl._core.jit import jit_reordered
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array, Extent, as_array, as_widths
from torchitl.kernels.numba.fast_forms.rms_width import add_through_width, widths_and_gradients
from torchitl.kernels.numba.series.series import series_pays
from torchitl.kernels.numba.two_pass.fields import Fields
from torchitl.kernels.operations.hsic import HSIC, coefficients
from torchitl.kernels.operations.measures import CSInformation, DependenceAtOwnWidths
from torchitl.kernels.operations.rms_width import LEAST_WIDTH

_Pullback = Callable[[Array], dict[str, Array]]
_WIDTH_OF = {"x": "sigma", "y": "sigma_y"}


def dependence(arguments: HSIC | CSInformation, wanted: Wanted) -> Result | None:
    """It declines weights, a learned width per coordinate, and sets that the series serves."""
    x, y, sigma, sigma_y = arguments[:4]
    weights, unbiased = arguments[4:] if isinstance(arguments, HSIC) else (None, False)
    points = _as_variables(x, y) if weights is None else None
    if points is None:
        return None
    sets = len(points[0])
    widths = [as_widths(sigma, sets), as_widths(sigma_y, sets)]
    if ("sigma" in wanted or "sigma_y" in wanted) and widths[0].size + widths[1].size > 2 * sets:
        return None
    found = _measure(points, widths, wanted, isinstance(arguments, HSIC), unbiased)
    return _as_tensors(arguments, wanted, *found)


def dependence_at_own_widths(arguments: DependenceAtOwnWidths, wanted: Wanted) -> Result | None:
    """It declines too few samples for the unbiased form, and sets that the series serves."""
    x, y, sigma_y, hsic, unbiased = arguments
    points = None if unbiased and x.shape[-2] < 4 else _as_variables(x, y)
    if points is None:
        return None
    widths: list[Array] = []
    slopes: dict[str, Array] = {}
    for name, own, fixed in zip("xy", points, (None, sigma_y), strict=True):
        if fixed is None:
            width, slope = widths_and_gradients(own, None, LEAST_WIDTH[x.dtype], name in wanted)
            slopes |= {name: slope} if name in wanted else {}
        widths.append(as_widths(fixed or width, len(own)))
    with_widths = [*wanted, *(_WIDTH_OF[name] for name in slopes)]
    values, gradients_of = _measure(points, widths, with_widths, hsic, unbiased)

    def through_widths(grad: Array) -> dict[str, Array]:
        gradients = gradients_of(grad)
        for name, slope in slopes.items():
            by_width = gradients[_WIDTH_OF[name]].ravel().astype(slope.dtype)
            add_through_width(gradients[name], by_width, slope)
        return gradients

    return _as_tensors(arguments, wanted, values, through_widths)


def _as_variables(x: Tensor, y: Tensor) -> list[Array] | None:
    """(B, N, d) copies, or None if there is no set or the series is the quicker."""
    sets, count = math.prod(x.shape[:-2]), x.shape[-2]
    extent = Extent(sets, count, count, x.shape[-1] + y.shape[-1], True)
    if not sets or series_pays(extent, x.dtype == torch.float32):
        return None
    return [as_array(each, (sets, count, -1)) for each in (x, y)]


def _measure(
    points: list[Array], widths: list[Array], wanted: Wanted, hsic: bool, unbiased: bool
) -> tuple[Array, _Pullback]:
    path = Fields.of(points, widths, None, bool(wanted))
    fields = np.ascontiguousarray(path.forward(leave_one_out=unbiased))
    values = np.empty(len(fields), path.x.dtype)
    if hsic:
        _finish_hsic(fields, *coefficients(fields.shape[-1], unbiased), values)
    else:
        _finish_information(fields, values)
    return values, lambda grad: path.backward(fields * grad, unbiased, wanted)


def _as_tensors(arguments: Any, wanted: Wanted, values: Array, gradients_of: _Pullback) -> Result:
    def pullback(grad: Tensor) -> dict[str, Tensor]:
        gradients = gradients_of(as_array(grad, (-1, 1, 1, 1), keep=False))
        return {
            name: torch.from_numpy(gradients[name].reshape(getattr(arguments, name).shape))
            for name in wanted
        }

    return torch.from_numpy(values.reshape(arguments.x.shape[:-2])), pullback


@jit_reordered
def _finish_hsic(fields: Array, a: float, b: float, c: float, values: Array) -> None:
    """Fill the values, and turn the (B, 3, 1, N) fields into the gradients by them."""
    for s in range(len(fields)):
        f, g, h = fields[s, 0, 0], fields[s, 1, 0], fields[s, 2, 0]
        total_f, total_g = f.sum(), g.sum()
        value = b * total_f * total_g
        for i in range(len(f)):
            value += a * h[i] - 2 * c * f[i] * g[i]
            f[i], g[i], h[i] = b * total_g - 2 * c * g[i], b * total_f - 2 * c * f[i], a
        values[s] = value


@jit_reordered
def _finish_information(fields: Array, values: Array) -> None:
    """As `_finish_hsic`."""
    for s in range(len(fields)):
        f, g, h = fields[s, 0, 0], fields[s, 1, 0], fields[s, 2, 0]
        of_f = of_g = of_h = cross = 0.0
        for i in range(len(f)):
            of_f, of_g, of_h, cross = of_f + f[i], of_g + g[i], of_h + h[i], cross + f[i] * g[i]
        values[s] = math.log(of_f * of_g * of_h / (len(f) * cross * cross))
        for i in range(len(f)):
            f[i], g[i], h[i] = 1 / of_f - 2 * g[i] / cross, 1 / of_g - 2 * f[i] / cross, 1 / of_h
