"""Sums so small that they are taken again, relative to their largest term.

In the backward pass those rows come back as columns, each with the offset that undoes its shift.
"""

import math

import numpy as np

from torchitl.kernels.numba.arrays import Array, Job, Sums, of_sets
from torchitl.kernels.numba.direct.sums import direct_sums

# A mean term below this is summed again in the log domain, by bytes per number. Above it,
# neither the rounding of a float32 exponent nor a skipped tile shows.
LEAST_MEAN_TERM = {4: math.exp(-20), 8: math.exp(-36)}


def sum_rows_again(job: Job, chosen: Array, sums: Sums, shifts: Array, order: int) -> None:
    """Replace the chosen rows' sums by ones relative to their largest term, and their shifts."""
    sets, rows = _indices(chosen)
    some = of_sets(job, sets[:, 0])
    some = some._replace(
        x=job.x[sets, rows],
        y=some.columns,
        shifts=np.empty(rows.shape),
        skip=rows if job.leave_one_out else None,
    )
    again = Sums.zeros(some, order)
    direct_sums(some, again)
    for whole, part in zip((*sums, shifts), (*again, some.shifts), strict=True):
        whole[sets, rows] = part


def add_offset_columns(job: Job, chosen: Array, sums: Sums, order: int) -> None:
    """Add the terms of the chosen columns, which are those with an offset."""
    assert job.offsets is not None
    sets, columns = _indices(chosen)
    skip = None
    if job.leave_one_out:
        skip = np.full((len(sets), job.x.shape[1]), -1)
        np.put_along_axis(skip, columns, np.arange(columns.shape[1]), axis=1)
    some = of_sets(job, sets[:, 0])._replace(
        y=job.columns[sets, columns],
        weights=job.weights_where(chosen)[sets, columns],
        offsets=job.offsets[sets, columns],
        skip=skip,
    )
    rest = Sums.zeros(some, order)
    direct_sums(some, rest)
    for whole, part in zip(sums, rest, strict=True):
        whole[sets[:, 0]] += part


def _indices(marks: Array) -> tuple[Array, Array]:
    """Of the sets that have a mark, (S, 1), and of their marks, (S, K). A set with fewer than K
    marks is filled up with unmarked indices, so that all go through one call."""
    counts = marks.sum(axis=1)
    sets = np.flatnonzero(counts)
    return sets[:, None], np.argsort(~marks[sets], axis=1, kind="stable")[:, : counts.max()]
