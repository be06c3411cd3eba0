"""The direct path: every pair's difference is taken in registers, in any dimension."""

import numpy as np

from torchitl._core import thresholds
from torchitl._core.threads import split
from torchitl.kernels.numba import schedule, tiles
from torchitl.kernels.numba.arrays import Array, Extent, Job, Sums, of_sets
from torchitl.kernels.numba.direct.products import products_pay, sum_by_products
from torchitl.kernels.numba.direct.sweeps import add_moments, raise_shifts

_LIKE: dict[int, Array] = {size: np.empty((0, 0, 0), f"f{size}") for size in (4, 8)}


def direct_sums(job: Job, sums: Sums) -> None:
    """Fill `sums`, which start at 0.

    If the job has `shifts`, they are filled with each row's largest exponent, and the row's sums
    are divided by that term.
    """
    extent, in_logs = job.extent, job.shifts is not None or job.offsets is not None
    # In the log domain, a row on a line or plane feels only the few tiles nearest to it.
    few_partners = in_logs and extent.dimensions <= 2
    advantage = thresholds.LOG_DOMAIN_ADVANTAGE if in_logs else thresholds.PLANE_ADVANTAGE
    pairs = extent.rows * extent.columns * (advantage if extent.dimensions <= 2 else 1)
    skips = pairs >= thresholds.SKIP_TILES_MIN_PAIRS
    multiplies = not in_logs and job.skip is None and products_pay(extent)
    if not (skips or multiplies):
        _sum_tiles(job, extent, sums, ordered=False)
    else:
        for one in split(len(job.x), len(job.x)):
            own, own_sums = of_sets(job, one), of_sets(sums, one)
            if multiplies and sum_by_products(own, own_sums):
                continue
            if skips and tiles.is_finite(own) and (few_partners or tiles.mostly_out_of_reach(own)):
                _sum_in_spatial_order(own, own_sums)
            else:
                _sum_tiles(own, own.extent, own_sums, ordered=False)
    if job.y is None and not job.leave_one_out:  # the diagonal comes last, as it may dwarf the rest
        np.add(sums.zeroth, 1.0 if job.weights is None else job.weights, sums.zeroth)


def _sum_tiles(job: Job, extent: Extent, sums: Sums, ordered: bool) -> None:
    """If the points are `ordered` in space, visit only the tiles that matter."""
    if job.shifts is not None:
        job.shifts.fill(-np.inf)
        lists = tiles.tiles_with_nearest(job) if ordered else None
        schedule.sweep(_raise_shifts, extent, job, (job.shifts,), merge=np.maximum, lists=lists)
        job.shifts[np.isinf(job.shifts)] = 0
    lists = tiles.tiles_in_reach(job) if ordered else None
    schedule.sweep(add_tiles, extent, job, sums, lists=lists)


def add_tiles(
    job: Job,
    size: int,
    listed: Array,
    zeroth: Array,
    first: Array,
    second: Array,
    first_of_y: Array | None = None,
) -> None:
    """A `schedule.Visit`. It leaves out the diagonal. See `add_moments` for `first_of_y`."""
    x, y, sigma, weights, _, shifts, offsets, skip = job
    # A float32 exponent of 100 is uncertain by 1e-5, so the log domain needs float64. So do
    # the indices to skip, which are packed like coordinates.
    like = _LIKE[x.itemsize if shifts is None and offsets is None and skip is None else 8]
    of_y = _LIKE[x.itemsize] if first_of_y is None else first_of_y
    # The compiler knows an argument that is None, but not one that is False.
    mirrored = y is None or of_y.size > 0 or None
    radial, squared = second.shape[2] == 1 or None, second.shape[2] > 1 or None
    add_moments(
        x, x if y is None else y, y is None, sigma, weights, shifts, offsets, skip,
        mirrored, radial, squared, like, size, listed, zeroth[:, :, None], first, second, of_y,
    )  # fmt: skip


def _raise_shifts(job: Job, size: int, listed: Array, shifts: Array) -> None:
    barrier = np.where(job.present, 0, np.inf)
    raise_shifts(job.x, job.y, job.sigma, barrier, job.skip, size, listed, shifts)


def _sum_in_spatial_order(job: Job, sums: Sums) -> None:
    rows = tiles.spatial_order(job.x[0], job.sigma[0])
    columns = rows if job.y is None else tiles.spatial_order(job.y[0], job.sigma[0])
    ordered = job._replace(
        x=job.x.take(rows, axis=1),
        y=None if job.y is None else job.y.take(columns, axis=1),
        weights=None if job.weights is None else job.weights[:, columns],
        offsets=None if job.offsets is None else job.offsets[:, columns],
        skip=None if job.skip is None else np.append(np.argsort(columns), -1)[job.skip[:, rows]],
    )
    _sum_tiles(ordered, ordered.extent, sums, ordered=True)
    for result in sums if job.shifts is None else (*sums, job.shifts):
        result[:, rows] = result.copy()
