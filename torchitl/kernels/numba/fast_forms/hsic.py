"""HSIC and the CS mutual information: three fields in one pass, and all gradients in another."""

import math

import numpy as np
import torch
from torch import Tensor

from torchitl._core.jit import jit_reordered
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array, Extent, as_array, as_widths
from torchitl.kernels.numba.series.series import series_pays
from torchitl.kernels.numba.two_pass.fields import Fields
from torchitl.kernels.operations.hsic import HSIC, coefficients
from torchitl.kernels.operations.measures import CSInformation


def dependence(arguments: HSIC | CSInformation, wanted: Wanted) -> Result | None:
    """It declines weights, a learned width per coordinate, and sets that the series serves."""
    x, y, sigma, sigma_y = arguments[:4]
    weights, unbiased = arguments[4:] if isinstance(arguments, HSIC) else (None, False)
    batch, count = x.shape[:-2], x.shape[-2]
    sets = math.prod(batch)
    extent = Extent(sets, count, count, x.shape[-1] + y.shape[-1], True)
    if not sets or weights is not None or series_pays(extent, x.dtype == torch.float32):
        return None
    widths = [as_widths(sigma, sets), as_widths(sigma_y, sets)]
    if ("sigma" in wanted or "sigma_y" in wanted) and widths[0].size + widths[1].size > 2 * sets:
        return None
    points = [as_array(each, (sets, count, -1)) for each in (x, y)]
    path = Fields.of(points, widths, None, bool(wanted))
    fields = np.ascontiguousarray(path.forward(leave_one_out=unbiased))
    values = np.empty(sets, path.x.dtype)
    if isinstance(arguments, HSIC):
        _finish_hsic(fields, *coefficients(count, unbiased), values)
    else:
        _finish_information(fields, values)

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        by_fields = fields * as_array(grad, (sets, 1, 1, 1))
        gradients = path.backward(by_fields, unbiased, wanted)
        return {
            name: torch.from_numpy(gradient.reshape(getattr(arguments, name).shape))
            for name, gradient in gradients.items()
        }

    return torch.from_numpy(values.reshape(batch)), pullback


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
