"""The kernel sum on the CPU: a fast path for most terms, and the log domain for the rest."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl._core.threads import split, thread_count, thread_map
from torchitl.kernels.numba.arrays import Array, Job, Sums, as_array, as_widths, of_sets
from torchitl.kernels.numba.direct.log_domain import (
    LEAST_MEAN_TERM,
    add_offset_columns,
    sum_rows_again,
)
from torchitl.kernels.numba.direct.sums import direct_sums
from torchitl.kernels.numba.series.distant import add_distant_columns, sum_distant_rows
from torchitl.kernels.numba.series.series import (
    NANOSECONDS_PER_POINT,
    crowded_points,
    series_pays,
    series_sums,
)
from torchitl.kernels.pairs import Moments, Need, Pairs
from torchitl.kernels.torch import tiled


def moments(pairs: Pairs, need: Need) -> Moments:
    """See `Backend`. Given arrays in place of tensors, it returns arrays."""
    x, y, sigma, weights, offsets, leave_one_out = pairs
    shape = x.shape
    sets = math.prod(shape[:-2])
    if not sets:
        return tiled.moments(pairs, need)
    job = Job(
        as_array(x, (sets, shape[-2], shape[-1]), keep=False),
        None if y is None else as_array(y, (sets, y.shape[-2], shape[-1]), keep=False),
        as_widths(sigma, sets),
        None if weights is None else as_array(weights, (sets, -1), keep=False),
        leave_one_out,
        offsets=None if offsets is None else as_array(offsets, (sets, -1), keep=False),
    )
    sums, shift = array_moments(job, need)
    results: Any = (
        sums.zeroth.reshape(shape[:-1]),
        sums.first.reshape(shape) if need.order > 0 else None,
        sums.second.reshape(*shape[:-1], -1) if need.order > 1 else None,
        None if shift is None else shift.reshape(shape[:-1]),
    )
    if isinstance(x, Tensor):
        results = [None if each is None else torch.from_numpy(each) for each in results]
    return Moments(*results)


def array_moments(job: Job, need: Need) -> tuple[Sums, Array | None]:
    """The sums and their shifts."""
    sums = Sums.zeros(job, need.order)
    if job.offsets is not None:
        plain = job.offsets == 0
        if plain.any():
            _sum_fast(job._replace(weights=job.weights_where(plain), offsets=None), sums, need)
        left = add_distant_columns(job, ~plain, sums, need.order, array_moments)
        if left.any():
            add_offset_columns(job, left, sums, need.order)
        return sums, None
    if not need.logs and job.x.shape[2] > 2:
        direct_sums(job, sums)
        return sums, None
    floor = _sum_fast(job, sums, need)
    if not need.logs:
        return sums, None
    margins = sums.zeroth - floor
    too_small = (margins if need.rows else margins.sum(axis=1, keepdims=True)) < 0
    if not np.count_nonzero(too_small):
        return sums, None
    shifts, chosen = np.zeros(margins.shape), np.broadcast_to(too_small, margins.shape)
    left = sum_distant_rows(job, chosen, sums, shifts, need.order, array_moments)
    if left.any():
        sum_rows_again(job, left, sums, shifts, need.order)
    return sums, shifts


def _sum_fast(job: Job, sums: Sums, need: Need) -> Array | float:
    """Fill the sums. Return the least zeroth moments that are exact enough for a logarithm."""
    sets, count, dimensions = job.x.shape
    fine = need.rows and job.x.itemsize == 4
    if dimensions > 2 or not series_pays(job.extent, float32_rows=fine):
        return _sum_directly(job, sums)
    # Small sets share a grid, which spares calls, as long as it stays in the L2 cache.
    if sets == 1 or job.x.size <= thresholds.COORDINATES_PER_GRID:
        return _sum_by_series(job, sums, need)
    groups = split(sets, min(sets, -(-job.x.size // thresholds.COORDINATES_PER_GRID)))
    threads = thread_count(sets * count * NANOSECONDS_PER_POINT[dimensions])
    return _sum_groups(job, sums, need, groups, threads if len(groups) >= 2 * threads else 1)


def _sum_groups(job: Job, sums: Sums, need: Need, groups: list[slice], threads: int) -> Array:
    """`_sum_by_series` for each group of sets."""
    floors = np.empty(sums.zeroth.shape if need.logs else (len(job.x), 1))

    def sum_chunk(chunk: slice) -> None:
        for some in groups[chunk]:
            floors[some] = _sum_by_series(of_sets(job, some), of_sets(sums, some), need)

    thread_map(sum_chunk, split(len(groups), threads))
    return floors


def _sum_directly(job: Job, sums: Sums) -> float:
    direct_sums(job, sums)
    return LEAST_MEAN_TERM[job.x.itemsize] * job.mass


def _sum_by_series(job: Job, sums: Sums, need: Need) -> Array | float:
    """As `_sum_fast`. If the sets are too scattered for one grid, each is tried alone."""
    floor = series_sums(job, sums, need)
    if floor is not None:
        return floor
    for moment in sums:
        moment.fill(0)
    sets = len(job.x)
    if sets == 1:
        return _sum_scattered(job, sums, need)
    return _sum_groups(job, sums, need, split(sets, sets), threads=1)


def _sum_scattered(job: Job, sums: Sums, need: Need) -> Array | float:
    """Of a set that is too scattered for a grid, only the crowded part takes one."""
    crowded = crowded_points(job)
    if crowded is None:
        return _sum_directly(job, sums)
    rows, columns = crowded
    floors = np.zeros((1, len(rows)))

    def add(part: Job, at: Array, by_series: bool) -> None:
        if part.x.size and part.columns.size:
            found = Sums.zeros(part, need.order)
            floors[:, at] += (
                _sum_by_series(part, found, need) if by_series else _sum_directly(part, found)
            )
            for whole, some in zip(sums, found, strict=True):
                whole[:, at] += some

    for some, others, by_series in (rows, columns, True), (~rows, ~columns, False):
        within = _part(job, some, others)
        add(within._replace(y=None) if job.y is None else within, some, by_series)
        add(_part(job, some, ~others)._replace(leave_one_out=False), some, by_series=False)
    return floors if need.logs else 0.0


def _part(job: Job, rows: Array, columns: Array) -> Job:
    return job._replace(
        x=job.x.compress(rows, 1),
        y=job.columns.compress(columns, 1),
        weights=None if job.weights is None else job.weights.compress(columns, 1),
    )
