"""A fast form of `operations.cauchy_schwarz`, which visits each pair at most once."""

import math

import numpy as np
import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl._core.jit import jit_helper, jit_reordered
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba import schedule
from torchitl.kernels.numba.arrays import Array, Job, Sums, as_array, as_widths
from torchitl.kernels.numba.direct.log_domain import LEAST_MEAN_TERM
from torchitl.kernels.numba.direct.sums import add_tiles
from torchitl.kernels.numba.moments import array_moments
from torchitl.kernels.numba.series.series import series_pays
from torchitl.kernels.operations.cauchy_schwarz import CSDivergence
from torchitl.kernels.pairs import Need

_TRIAL_PAIRS = 16


def cauchy_schwarz(arguments: CSDivergence, wanted: Wanted) -> Result | None:
    """It declines weights, and sets that barely overlap."""
    x, y, sigma, weights_x, weights_y = arguments
    batch, sets = x.shape[:-2], math.prod(x.shape[:-2])
    if not sets or weights_x is not None or weights_y is not None:
        return None
    p = as_array(x, (sets, -1, x.shape[-1]), keep=False)
    q = as_array(y, (sets, -1, x.shape[-1]), keep=False)
    widths, least = as_widths(sigma, sets), LEAST_MEAN_TERM[p.itemsize]
    if not _seem_to_overlap(p, q, widths, -math.log(least)):
        return None
    found = _sums(Job(p, q, widths), wanted)
    if found is None:
        return None
    of_x, of_y, between, pull_on_y = found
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


def _sums(job: Job, wanted: Wanted) -> tuple[Sums, Sums, Sums, Array] | None:
    """Within x, within y, and from x to y; and the first moments from y to x, if wanted."""
    x, y, widths, extent = job.x, job.columns, job.sigma, job.extent
    order_x, order_y = (2, 2) if "sigma" in wanted else ("x" in wanted, "y" in wanted)
    pull_on_y = np.zeros(y.shape if "y" in wanted else (len(y), 0, 0), y.dtype)
    if extent.rows * extent.columns < thresholds.SKIP_TILES_MIN_PAIRS and not series_pays(
        extent, float32_rows=False
    ):
        between = Sums.zeros(job, max(order_x, order_y))
        schedule.sweep(add_tiles, extent, job, (*between, pull_on_y))
    else:
        between, shifts = array_moments(job, Need(order_x, rows=False, logs=True))
        if shifts is None and "y" in wanted:
            (_, pull_on_y, _), shifts = array_moments(
                Job(y, x, widths), Need(1, rows=False, logs=True)
            )
        if shifts is not None:
            return None
    of_x, _ = array_moments(Job(x, None, widths), Need(order_x, rows=False, logs=False))
    of_y, _ = array_moments(Job(y, None, widths), Need(order_y, rows=False, logs=False))
    return of_x, of_y, between, pull_on_y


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
        xx, yy, xy = _total(zeroth_x[s]), _total(zeroth_y[s]), _total(zeroth_xy[s])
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
        for k in range(min(first.shape[1], across.shape[1])):
            pull = across[i, k] * (2 / between) - first[i, k] * (2 / own)
            first[i, k] = pull / sigma[k] if len(sigma) > 1 else pull * (1 / sigma[0])
