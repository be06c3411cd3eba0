"""The kernel sum in Triton: a fast path for the bulk of the terms, and float64 for the rest."""

import math

import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl.kernels.pairs import Moments, Need, Pairs
from torchitl.kernels.torch import tiled
from torchitl.kernels.torch.series import faint_rows, series_fits
from torchitl.kernels.triton import exact, fused, products, series, standardised
from torchitl.kernels.triton.job import Job, Sums

# A mean term below this is summed again in the log domain: in float32 because the rounding of
# its exponent would show, in float64 to stay far from underflow.
_FAINT = {torch.float32: math.exp(-20), torch.float64: math.exp(-200)}


def moments(pairs: Pairs, need: Need) -> Moments:
    """See `Backend`."""
    if not pairs.x.numel():
        return tiled.moments(pairs, need)
    job = Job.of(pairs)
    sets, count, dimensions = job.x.shape
    pair_count = sets * count * job.y.shape[1]
    by_series = pair_count >= thresholds.TRITON_SERIES_MIN_PAIRS and series_fits(pairs)
    # In a plain total, a point that is not finite shows through its difference from itself.
    if by_series or need.rows or need.logs or not job.symmetric:
        poison = tiled.poison(job.x, None if job.symmetric else job.y)
        job = job._replace(sigma=job.sigma + poison[:, None, None])

    shift = job.x.new_zeros((sets, count), dtype=torch.float64) if need.logs else None
    if dimensions <= fused.MAX_DIMENSIONS:
        sums = _in_few_dimensions(job, need, shift, by_series)
    elif pair_count * dimensions >= thresholds.TRITON_PRODUCTS_MIN_ELEMENTS:
        sums = _in_many_dimensions(job, need, shift)
    else:
        sums = Sums.empty(job.x, need.order, torch.float64)
        exact.redo_rows(job, sums, shift, None)
    return sums.as_moments(pairs.x, shift)


def _in_few_dimensions(job: Job, need: Need, shift: Tensor | None, by_series: bool) -> Sums:
    """The series or the fused path. Columns with an offset, and faint rows, go to float64."""
    has_offset = None if job.offsets is None else job.offsets != 0
    bulk = job
    if has_offset is not None:
        plain = ~has_offset
        weights = plain.to(job.x.dtype) if job.weights is None else job.weights * plain
        bulk = job._replace(weights=weights)
    floors: Tensor | float = _floor(job)
    if by_series:
        row_floors = None if shift is None else torch.full_like(shift, _floor(job))
        sums = series.series_sums(bulk, need.order, row_floors)
        floors = floors if row_floors is None else row_floors
    else:
        final = shift is None and has_offset is None
        sums = fused.fused_sums(bulk, need.order, job.x.dtype if final else torch.float64)
    if has_offset is not None:
        exact.add_columns(job, sums, has_offset)
    if shift is not None:
        exact.redo_rows(job, sums, shift, faint_rows(sums.zeroth, floors, need).contiguous())
    return sums


def _in_many_dimensions(job: Job, need: Need, shift: Tensor | None) -> Sums:
    """TF32 products, then float64 products, then differences: each takes what the last left."""
    split = job.x.dtype == torch.float32 and need.order < 2
    points = standardised.standardise(job, split)
    if split:
        sums, doubtful = products.product_sums(job, *points, need.order)
        if need.logs:
            doubtful |= faint_rows(sums.zeroth, _floor(job), need)
        if job.offsets is not None:
            doubtful |= job.offsets.any(-1, keepdim=True)
    else:
        sums = Sums.empty(job.x, need.order, torch.float64)
        doubtful = torch.ones_like(sums.zeroth, dtype=torch.int64)
    exact.redo_rows(job, sums, shift, doubtful, points)
    exact.redo_rows(job, sums, shift, doubtful)
    return sums


def _floor(job: Job) -> float:
    return _FAINT[job.x.dtype] * job.total_weight
