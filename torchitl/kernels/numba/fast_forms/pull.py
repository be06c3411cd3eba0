"""A fast form of `Pull`. Forces along a direction are a slope, whose gradients take one pass."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba import tiles
from torchitl.kernels.numba.arrays import Extent, Job, as_array, as_widths, of_sets
from torchitl.kernels.numba.fast_forms.slopes import as_job, as_tensors, has_slopes
from torchitl.kernels.numba.moments import array_moments
from torchitl.kernels.numba.series.series import series_pays
from torchitl.kernels.numba.two_pass.slope import Slopes
from torchitl.kernels.operations.pull import NEED, Pull, portable_pullback

_MAX_LOG_SCALE = 55.0  # a larger factor would bring back terms that have underflowed
# By bytes per number: it stands in for 0, and is too small to show.
_LEAST_WEIGHT = {4: np.float32(1e-16), 8: np.float64(1e-100)}
_SERIES_HANDICAP = 4  # for these gradients it needs so many times the points to win


def pull(arguments: Pull, wanted: Wanted) -> Result | None:
    """See `FastForm`."""
    x, y, sigma, weights, log_scale = arguments
    if not x.numel():
        return None
    logs = as_widths(log_scale, math.prod(x.shape[:-2]))
    if np.count_nonzero(logs > _MAX_LOG_SCALE):
        return None
    job = as_job(x, y, sigma, weights, keep=bool(wanted))._replace(leave_one_out=y is None)
    sums, shifts = array_moments(job, NEED)
    with np.errstate(all="ignore"):  # NaN and inf pass silently, as in torch
        scales = np.exp(logs if shifts is None else logs + shifts)[:, :, None]
        forces = sums.first * (scales / (-job.mass * job.sigma[:, None]))
        value = torch.from_numpy(forces.astype(job.x.dtype).reshape(x.shape))
    if not wanted:
        return value, None
    if not has_slopes(x, sigma, wanted) or _can_skip_pairs(job):
        return value, portable_pullback(arguments, wanted, "numba")

    itemsize = x.itemsize if shifts is None else 8

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        along, total = as_array(grad, forces.shape, keep=False), np.zeros(logs.shape)
        if "sigma" in wanted or "log_scale" in wanted:
            total = np.einsum("sik,sik->s", along, forces)[:, None]
        pairs = job
        shares: Any = 0.5 if y is None else 1.0
        if y is None and job.weights is not None:  # along g / b, one visit serves both samples
            weights = np.maximum(job.weights, _LEAST_WEIGHT[itemsize])
            pairs, shares = job._replace(weights=weights), weights / 2
            along = along / weights[:, :, None]
        slopes = Slopes.of(pairs, {"x": along}, itemsize)
        found = slopes.gradients(shares, 0.0, total, np.exp(logs))
        return as_tensors(found | {"log_scale": total}, arguments, wanted)

    return value, pullback


def _can_skip_pairs(job: Job) -> bool:
    """As the series and the tiles of a narrow kernel do."""
    sets, rows, columns, *rest = job.extent
    fewer = (1 + count // _SERIES_HANDICAP for count in (rows, columns))
    if series_pays(Extent(sets, *fewer, *rest), float32_rows=True):  # type: ignore[arg-type]
        return True
    if rows * columns < thresholds.SKIP_TILES_MIN_PAIRS:
        return False
    first = of_sets(job, slice(1))
    return tiles.is_finite(first) and tiles.mostly_out_of_reach(first)
