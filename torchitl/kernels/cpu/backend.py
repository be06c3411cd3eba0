"""The numba back end: a fast path for the bulk of the terms, and the log domain for the rest."""

import math

import numpy as np
import torch
from torch import Tensor

from torchitl._jit import jit_reordered
from torchitl.kernels import tiled
from torchitl.kernels.cpu.arrays import Array, Job, Sums
from torchitl.kernels.cpu.fused import fused_sums
from torchitl.kernels.cpu.series import series_pays, series_sums
from torchitl.kernels.pairs import Moments, Need, Pairs

# A mean term below this is summed again in the log domain, by the size of its number. Above it,
# neither the rounding of a float32 exponent nor a skipped tile shows.
_FAINT = {4: math.exp(-20), 8: math.exp(-36)}
# By whether a gradient is wanted.
TOTAL_NEED = {gradient: Need(int(gradient), rows=False, logs=False) for gradient in (False, True)}


def moments(pairs: Pairs, need: Need) -> Moments:
    """See `Backend`."""
    x, y, sigma, weights, offsets, leave_one_out = pairs
    shape = x.shape
    sets = math.prod(shape[:-2])
    if not sets:
        return tiled.moments(pairs, need)
    job = Job(
        as_array(x, (sets, shape[-2], shape[-1])),
        None if y is None else as_array(y, (sets, y.shape[-2], shape[-1])),
        np.full((sets, 1), sigma)
        if isinstance(sigma, float)
        else as_array(sigma, (sets, -1)).astype(np.float64),
        None if weights is None else as_array(weights, (sets, -1)),
        leave_one_out,
        None if offsets is None else as_array(offsets.double(), (sets, -1)),
    )
    sums, shift = array_moments(job, need)
    return Moments(
        torch.from_numpy(sums.zeroth.reshape(shape[:-1])),
        torch.from_numpy(sums.first.reshape(shape)) if need.order > 0 else None,
        torch.from_numpy(sums.second.reshape(shape)) if need.order > 1 else None,
        None if shift is None else torch.from_numpy(shift.reshape(shape[:-1])),
    )


def plain_log_sum(x: Tensor, sigma: float, gradient: bool) -> tuple[Tensor, Tensor | None]:
    """`log_mean_kernel` of x with itself, and its gradient."""
    shape = x.shape
    points = as_array(x, (-1, shape[-2], shape[-1]))
    sigmas, values = np.empty((len(points), 1)), np.empty(len(points), points.dtype)
    sigmas.fill(sigma)
    sums, _ = array_moments(Job(points, None, sigmas), TOTAL_NEED[gradient])
    _finish_plain(sums.zeroth, sums.first.reshape(len(points), -1), sigma, values)
    slopes = torch.from_numpy(sums.first.reshape(shape)) if gradient else None
    return torch.from_numpy(values.reshape(shape[:-2])), slopes


@jit_reordered
def _finish_plain(zeroth: Array, first: Array, sigma: float, values: Array) -> None:
    for s in range(len(values)):
        total = 0.0
        for i in range(zeroth.shape[1]):
            total += zeroth[s, i]
        values[s] = math.log(total / zeroth.shape[1] / zeroth.shape[1])
        for i in range(first.shape[1]):
            first[s, i] *= -2 / (sigma * total)


def as_array(tensor: Tensor, shape: tuple[int, ...]) -> Array:
    """A contiguous array, without a copy where the tensor is contiguous."""
    return np.ascontiguousarray(tensor.numpy(force=True)).reshape(shape)


def array_moments(job: Job, need: Need) -> tuple[Sums, Array | None]:
    """The sums and their shifts."""
    sums = Sums.zeros(job.x, need.order)
    if job.offsets is not None:
        _sum_with_offsets(job, job.offsets, sums, need)
        return sums, None
    floor = _sum_fast(job, sums, need)
    if not need.logs:
        return sums, None
    if need.rows:
        faint = sums.zeroth < floor
    else:
        faint = np.broadcast_to(
            (sums.zeroth - floor).sum(axis=1, keepdims=True) < 0, sums.zeroth.shape
        )
    return sums, _sum_rows_again(job, faint, sums, need.order) if faint.any() else None


def _sum_fast(job: Job, sums: Sums, need: Need) -> Array | float:
    """Fill the sums, and return the least zeroth moment that is right in its logarithm."""
    floor = _FAINT[job.x.itemsize] * job.mass
    if not series_pays(job, need):
        fused_sums(job, sums)
        return floor
    floors = np.empty(sums.zeroth.shape if need.logs else (len(job.x), 1))
    for index in range(len(job.x)):
        one = (
            (job, sums)
            if len(job.x) == 1
            else (job.sets(slice(index, index + 1)), sums.sets(slice(index, index + 1)))
        )
        own_floor = series_sums(*one, need)
        if own_floor is None:
            for moment in one[1]:
                moment.fill(0)
            fused_sums(*one)
        floors[index] = floor if own_floor is None else own_floor
    return floors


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
    again, own_shift = Sums.zeros(some.x, order), np.empty(rows.shape)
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
    rest = Sums.zeros(some.x, need.order)
    fused_sums(some, rest)
    for whole, part in zip(sums, rest, strict=True):
        whole[sets[:, 0]] += part
