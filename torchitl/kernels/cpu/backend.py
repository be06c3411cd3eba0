"""The numba back end: a fast path for the bulk of the terms, and the log domain for the rest."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl.kernels import tiled
from torchitl.kernels.cpu.arrays import Array, Job, Sums
from torchitl.kernels.cpu.fused import fused_sums
from torchitl.kernels.cpu.series import crowded_points, series_pays, series_sums
from torchitl.kernels.pairs import Moments, Need, Pairs

# A mean term below this is summed again in the log domain, by the size of its number. Above it,
# neither the rounding of a float32 exponent nor a skipped tile shows.
_FAINT = {4: math.exp(-20), 8: math.exp(-36)}


def moments(pairs: Pairs, need: Need) -> Moments:
    """See `Backend`. Given arrays in place of tensors, it returns arrays."""
    x, y, sigma, weights, offsets, leave_one_out = pairs
    shape = x.shape
    sets = math.prod(shape[:-2])
    if not sets:
        return tiled.moments(pairs, need)
    sigmas = np.empty((sets, 1 if isinstance(sigma, float) else sigma.shape[-1]))
    sigmas[:] = sigma if isinstance(sigma, float) else as_array(sigma, (sets, -1))
    job = Job(
        as_array(x, (sets, shape[-2], shape[-1])),
        None if y is None else as_array(y, (sets, y.shape[-2], shape[-1])),
        sigmas,
        None if weights is None else as_array(weights, (sets, -1)),
        leave_one_out,
        None if offsets is None else as_array(offsets, (sets, -1)),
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


def as_array(values: Tensor | Array, shape: tuple[int, ...]) -> Array:
    """A contiguous, writable array; without a copy where possible. Each other kind would need its
    own compiled code."""
    array = values.numpy(force=True) if isinstance(values, Tensor) else values
    return (array if array.flags.carray else array.copy()).reshape(shape)


def array_moments(job: Job, need: Need) -> tuple[Sums, Array | None]:
    """The sums and their shifts."""
    sums = Sums.zeros(job, need.order)
    if job.offsets is not None:
        _sum_with_offsets(job, job.offsets, sums, need)
        return sums, None
    floor = _sum_fast(job, sums, need)
    if not need.logs:
        return sums, None
    margins = sums.zeroth - floor
    faint = (margins if need.rows else margins.sum(axis=1, keepdims=True)) < 0
    if not np.count_nonzero(faint):
        return sums, None
    return sums, _sum_rows_again(job, np.broadcast_to(faint, margins.shape), sums, need.order)


def _sum_fast(job: Job, sums: Sums, need: Need) -> Array | float:
    """Fill the sums, and return the least zeroth moment that is right in its logarithm."""
    floor = _FAINT[job.x.itemsize] * job.mass
    if not series_pays(job, need):
        fused_sums(job, sums)
        return floor
    if len(job.x) == 1:
        return _sum_by_series(job, sums, need, floor)
    floors = np.empty(sums.zeroth.shape if need.logs else (len(job.x), 1))
    for index in range(len(job.x)):
        one = slice(index, index + 1)
        floors[index] = _sum_by_series(job.sets(one), sums.sets(one), need, floor)
    return floors


def _sum_by_series(job: Job, sums: Sums, need: Need, floor: float) -> Array | float:
    """As `_sum_fast`, for one set. If it is too scattered, only its crowded part takes the grid."""
    own_floor = series_sums(job, sums, need)
    if own_floor is not None:
        return own_floor
    for moment in sums:
        moment.fill(0)
    crowded = crowded_points(job)
    if crowded is None:
        fused_sums(job, sums)
        return floor
    rows, columns = crowded
    floors = np.full(len(rows), floor)
    everything = np.ones_like(columns)
    for part_rows, part_columns in [(rows, columns), (rows, ~columns), (~rows, everything)]:
        if not (part_rows.any() and part_columns.any()):
            continue
        part = job._replace(
            x=job.x.compress(part_rows, 1),
            y=None
            if job.y is None and part_columns is columns
            else job.columns.compress(part_columns, 1),
            weights=None if job.weights is None else job.weights.compress(part_columns, 1),
            skip=np.flatnonzero(part_rows)[None]
            if job.leave_one_out and part_columns is everything
            else None,
        )
        found = Sums.zeros(part, need.order)
        if part_columns is columns:
            floors[rows] += _sum_by_series(part, found, need, floor)
        else:
            fused_sums(part, found)
        for whole, share in zip(sums, found, strict=True):
            whole[0, part_rows] += share[0]
    return floors if need.logs else floor


def _marked(marks: Array) -> tuple[Array, Array]:
    """The sets with a mark, as a column, and equally many indices each that cover their marks."""
    counts = marks.sum(axis=1)
    sets = np.flatnonzero(counts)
    return sets[:, None], np.argsort(~marks[sets], axis=1, kind="stable")[:, : counts.max()]


def _sum_rows_again(job: Job, faint: Array, sums: Sums, order: int) -> Array:
    sets, rows = _marked(faint)
    some = job.sets(sets[:, 0])
    some = some._replace(
        x=job.x[sets, rows], y=some.columns, skip=rows if job.leave_one_out else None
    )
    again, own_shift = Sums.zeros(some, order), np.empty(rows.shape)
    fused_sums(some, again, own_shift)
    shift = np.zeros(faint.shape)
    for whole, part in zip((*sums, shift), (*again, own_shift), strict=True):
        whole[sets, rows] = part
    return shift


def _sum_with_offsets(job: Job, offsets: Array, sums: Sums, need: Need) -> None:
    weights = np.ones(offsets.shape, job.x.dtype) if job.weights is None else job.weights
    lifted = offsets != 0
    if not lifted.all():
        _sum_fast(job._replace(weights=weights * ~lifted, offsets=None), sums, need)
    if not lifted.any():
        return
    sets, columns = _marked(lifted)
    skip = None
    if job.leave_one_out:
        skip = np.full((len(sets), job.x.shape[1]), -1)
        np.put_along_axis(skip, columns, np.arange(columns.shape[1]), axis=1)
    some = job.sets(sets[:, 0])._replace(
        y=job.columns[sets, columns],
        weights=(weights * lifted)[sets, columns],
        offsets=offsets[sets, columns],
        skip=skip,
    )
    rest = Sums.zeros(some, need.order)
    fused_sums(some, rest)
    for whole, part in zip(sums, rest, strict=True):
        whole[sets[:, 0]] += part
