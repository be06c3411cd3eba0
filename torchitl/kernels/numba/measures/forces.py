"""`information_forces`. Along a direction they are a slope, whose gradients take one more pass."""

from collections.abc import Callable
from typing import Any

import numpy as np

from torchitl._core import thresholds
from torchitl.kernels.numba import tiles
from torchitl.kernels.numba.arrays import Array, Declined, Job, of_sets
from torchitl.kernels.numba.measures.space import Space
from torchitl.kernels.numba.moments import array_moments
from torchitl.kernels.numba.series.series import series_pays
from torchitl.kernels.numba.two_pass.slope import Slopes
from torchitl.kernels.pairs import Need

_NEED = Need(order=1, rows=True, logs=True)
_SERIES_HANDICAP = 4  # for these gradients, it takes so many times the points to win
_MAX_EXTENT = 1e7  # in σ. Within it, float64 has digits to spare for float32 points divided by σ.
# By bytes per number: it stands in for 0, and is too small to show.
_LEAST_WEIGHT: dict[int, Any] = {4: np.float32(1e-16), 8: np.float64(1e-100)}


def forces(space: Space, log_unit: Array) -> tuple[Array, Callable[[Array], Any]]:
    """On the last set, by the first. The pullback adds to the space, and returns the gradient by
    the logarithm of the unit."""
    columns, rows, alone = space.points[0], space.points[-1], len(space.points) == 1
    job = Job(rows, None if alone else columns, space.sigma, space.weights[0], alone)
    stretched = space.sigma.shape[1] > 1
    if (space.varies or True in space.moves) and (
        _can_skip_pairs(job) or (stretched and not _can_divide(space))
    ):
        raise Declined
    sums, shifts = array_moments(job, _NEED)
    unit, widths = np.exp(log_unit)[:, None], space.sigma[:, None]
    scales = unit if shifts is None else unit * np.exp(shifts)
    values = sums.first * (scales[:, :, None] / (-job.mass * widths))

    def pull_back(along: Array) -> Any:
        pairs, given = job, along
        if stretched:
            divided = [each / widths for each in space.points]
            pairs = job._replace(x=divided[-1], sigma=np.ones(unit.shape))
            pairs, along = pairs if alone else pairs._replace(y=divided[0]), along / widths
        itemsize = pairs.x.itemsize if shifts is None else 8
        shares: Any = 0.5 if alone else 1.0
        if alone and job.weights is not None:  # along g / b, one visit to a pair serves both ends
            weights = np.maximum(job.weights, _LEAST_WEIGHT[itemsize])
            pairs, shares = pairs._replace(weights=weights), weights / 2
            along = along / weights[:, :, None]
        found = Slopes.of(pairs, {"x": along}, itemsize).gradients(shares, 0.0, unit)
        by_points = [found["x"]] if alone else [found["y"], found["x"]]
        for index, each in enumerate(by_points):
            space.add(index, each / widths if stretched else each)
        if not space.varies:
            return None
        products = np.einsum("sik,sik->sk", given, values)
        by_log_unit, space.sigma_from_points = products.sum(1), False  # `by_sigma` is filled here
        if stretched:  # to widen σ along a coordinate is to draw all points together along it
            drawn = sum((a * b).sum(1) for a, b in zip(divided, by_points, strict=True))
            space.by_sigma = -(drawn + products) / space.sigma
        else:
            space.by_sigma = found["sigma"] - 2 * by_log_unit[:, None] / space.sigma
        return by_log_unit

    return values, pull_back


def _can_divide(space: Space) -> bool:
    limit = _MAX_EXTENT * space.sigma
    return all(each.itemsize == 4 and (abs(each) < limit[:, None]).all() for each in space.points)


def _can_skip_pairs(job: Job) -> bool:
    """As the series does, and the tiles under a narrow kernel."""
    extent = job.extent
    if extent.dimensions <= 2:
        rows, columns = (1 + count // _SERIES_HANDICAP for count in extent[1:3])
        if series_pays(extent._replace(rows=rows, columns=columns), float32_rows=True):
            return True
    if extent.rows * extent.columns < thresholds.SKIP_TILES_MIN_PAIRS:
        return False
    first = of_sets(job, slice(1))
    return tiles.is_finite(first) and tiles.mostly_out_of_reach(first)
