"""A fast form of `kernels.cauchy_schwarz`: value and gradients from one visit to each pair."""

import math

import numpy as np
import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl._core.jit import jit_helper, jit_reordered
from torchitl.kernels.cauchy_schwarz import CSDivergence
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba import schedule
from torchitl.kernels.numba.arrays import Array, Extent, Job, Sums, as_array, as_widths
from torchitl.kernels.numba.direct.log_domain import LEAST_MEAN_TERM
from torchitl.kernels.numba.direct.sums import add_tiles
from torchitl.kernels.numba.series.series import series_pays

_TRIAL_PAIRS = 16


def cauchy_schwarz(arguments: CSDivergence, wanted: Wanted) -> Result | None:
    """It declines weights, sets that barely overlap, and sizes at which pairs can be skipped."""
    x, y, sigma, weights_x, weights_y = arguments
    batch, (count, dimensions), others = x.shape[:-2], x.shape[-2:], y.shape[-2]
    sets, larger = math.prod(batch), max(count, others)
    if not sets or weights_x is not None or weights_y is not None:
        return None
    if larger * larger >= thresholds.SKIP_TILES_MIN_PAIRS:
        return None
    if series_pays(Extent(sets, larger, larger, dimensions, symmetric=False), float32_rows=False):
        return None
    p, q = as_array(x, (sets, count, dimensions)), as_array(y, (sets, others, dimensions))
    widths, least = as_widths(sigma, sets), LEAST_MEAN_TERM[p.itemsize]
    if not _seem_to_overlap(p, q, widths, -math.log(least)):
        return None

    order_x, order_y = (2, 2) if "sigma" in wanted else ("x" in wanted, "y" in wanted)
    jobs = Job(p, None, widths), Job(q, None, widths), Job(p, q, widths)
    of_x, of_y, between = map(Sums.zeros, jobs, (order_x, order_y, max(order_x, order_y)))
    pull_on_y = np.zeros(q.shape if "y" in wanted else (sets, 0, 0), q.dtype)
    schedule.sweep(add_tiles, Extent(sets, count, count, dimensions, True), jobs[0], of_x)
    schedule.sweep(add_tiles, Extent(sets, others, others, dimensions, True), jobs[1], of_y)
    extent = Extent(sets, count, others, dimensions, symmetric=False)
    schedule.sweep(add_tiles, extent, jobs[2], (*between, pull_on_y))
    values, by_sigma = np.empty(sets, p.dtype), np.empty(widths.shape, p.dtype)
    if not _finish(*of_x, *of_y, *between, pull_on_y, widths, least, values, by_sigma):
        return None

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        slopes, gradients = {"x": of_x.first, "y": of_y.first, "sigma": by_sigma[:, None]}, {}
        for name in wanted:
            slope = torch.from_numpy(slopes[name].reshape(batch + slopes[name].shape[1:]))
            gradients[name] = slope.mul_(grad[..., None, None] if grad.ndim else grad)
        return gradients

    return torch.from_numpy(values.reshape(batch)), pullback


@jit_reordered
def _seem_to_overlap(x: Array, y: Array, sigma: Array, reach: float) -> bool:
    """Whether, in each set, one of a few pairs has |t|² within reach. It spares a wasted pass."""
    for s in range(len(x)):
        for trial in range(_TRIAL_PAIRS + 1):
            if trial == _TRIAL_PAIRS:
                return False
            i, j, squared = trial * x.shape[1] // _TRIAL_PAIRS, trial % y.shape[1], 0.0
            for k in range(x.shape[2]):
                t = (x[s, i, k] - y[s, j, k]) / (2 * sigma[s, k if sigma.shape[1] > 1 else 0])
                squared += t * t
            if squared < 0.75 * reach:
                break
    return True


@jit_reordered
def _finish(
    zeroth_x: Array, first_x: Array, second_x: Array,
    zeroth_y: Array, first_y: Array, second_y: Array,
    zeroth_xy: Array, first_xy: Array, second_xy: Array, first_yx: Array,
    sigma: Array, least: float, values: Array, by_sigma: Array,
) -> bool:  # fmt: skip
    """Fill the values and the gradients by σ, and turn each set's first moments into its gradient.

    Return False if a mean term between the sets is below `least`, and so needs the log domain.
    """
    count, others = zeroth_x.shape[1], zeroth_y.shape[1]
    for s in range(len(values)):
        xx, yy = _total(zeroth_x[s]) + count, _total(zeroth_y[s]) + others  # with the diagonals
        xy = _total(zeroth_xy[s])
        if xy < least * count * others:
            return False
        values[s] = math.log(xx / xy * (yy / xy))
        _to_gradient(first_x[s], first_xy[s], xx, xy, sigma[s])
        _to_gradient(first_y[s], first_yx[s], yy, xy, sigma[s])
        for k in range(second_x.shape[2]):
            within = _total(second_x[s, :, k]) / xx + _total(second_y[s, :, k]) / yy
            by_sigma[s, k] = (within - 2 * _total(second_xy[s, :, k]) / xy) * 2 / sigma[s, k]
    return True


@jit_helper
def _total(values: Array) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i]
    return total


@jit_helper
def _to_gradient(first: Array, across: Array, own: float, between: float, sigma: Array) -> None:
    for i in range(len(across)):
        for k in range(first.shape[1]):
            pull = across[i, k] * (2 / between) - first[i, k] * (2 / own)
            first[i, k] = pull / sigma[k] if len(sigma) > 1 else pull * (1 / sigma[0])
