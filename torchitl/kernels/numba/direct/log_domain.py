"""Rows whose sums are too faint for the fast paths, and the same rows as columns of a gradient."""

import math

import numpy as np

from torchitl.kernels.numba.arrays import Array, Job, Sums, of_sets
from torchitl.kernels.numba.direct.fused import fused_sums

# A mean term below this is summed again in the log domain, by the size of its number. Above it,
# neither the rounding of a float32 exponent nor a skipped tile shows.
FAINT = {4: math.exp(-20), 8: math.exp(-36)}


def sum_rows_again(job: Job, faint: Array, sums: Sums, order: int) -> Array:
    """Replace the faint rows' sums by ones relative to their largest term. Return the shifts."""
    sets, rows = _indices(faint)
    some = of_sets(job, sets[:, 0])
    some = some._replace(
        x=job.x[sets, rows],
        y=some.columns,
        shifts=np.empty(rows.shape),
        skip=rows if job.leave_one_out else None,
    )
    again, shifts = Sums.zeros(some, order), np.zeros(faint.shape)
    fused_sums(some, again)
    for whole, part in zip((*sums, shifts), (*again, some.shifts), strict=True):
        whole[sets, rows] = part
    return shifts


def add_lifted_columns(job: Job, lifted: Array, sums: Sums, order: int) -> None:
    """Add the terms of the columns that have an offset."""
    assert job.offsets is not None
    sets, columns = _indices(lifted)
    skip = None
    if job.leave_one_out:
        skip = np.full((len(sets), job.x.shape[1]), -1)
        np.put_along_axis(skip, columns, np.arange(columns.shape[1]), axis=1)
    some = of_sets(job, sets[:, 0])._replace(
        y=job.columns[sets, columns],
        weights=job.weights_where(lifted)[sets, columns],
        offsets=job.offsets[sets, columns],
        skip=skip,
    )
    rest = Sums.zeros(some, order)
    fused_sums(some, rest)
    for whole, part in zip(sums, rest, strict=True):
        whole[sets[:, 0]] += part


def _indices(marks: Array) -> tuple[Array, Array]:
    """Of the sets that have a mark, (S, 1), and of their marks, (S, K). A set with fewer than K
    marks is filled up with unmarked indices, so that all go through one call."""
    counts = marks.sum(axis=1)
    sets = np.flatnonzero(counts)
    return sets[:, None], np.argsort(~marks[sets], axis=1, kind="stable")[:, : counts.max()]
