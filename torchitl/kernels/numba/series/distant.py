"""The series for a crowd of points far from another set, whose sums are too small for a grid.

In units of 2σ, let δ lead from the other set's nearest point to the crowd's centre, and let u and
v be positions relative to those two. Then

    exp(-|δ + u - v|²) = exp(-|δ|² - 2δ·u) · exp(2δ·v) · exp(-|u - v|²)

So with one factor taken out and one put into the weights, the two sets touch, and the series
serves. Whatever it cannot sum exactly is left to the direct path.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from torchitl._core import thresholds
from torchitl.kernels.numba.arrays import Array, Job, Sums
from torchitl.kernels.numba.tiles import CUTOFF
from torchitl.kernels.pairs import Need
from torchitl.kernels.quadrature import FINE, TOLERANCE

# `moments.array_moments`
PlainSums = Callable[[Job, Need], tuple[Sums, Array | None]]

# A larger |δ|² would round too much, by the result's bytes per number.
_MAX_SQUARED_DISTANCE = {4: 1e8, 8: 1e4}
# Weights that differ by more would leave a shift too far below its row's largest exponent.
_MAX_WEIGHT_RATIO = 1e6
# No exponent with its offset is much above 0, except at a row that was padding.
_MAX_OFFSET_EXPONENT = 3.0


class _Crowd(NamedTuple):
    members: Array  # indices of its points
    partners: Array  # indices of the other set's points within their reach
    delta: Array  # (d,)
    u: Array  # (members, d)
    v: Array  # (partners, d)

    def log_factors(self) -> tuple[Array, Array]:
        """Of the members, and of the partners."""
        delta = self.delta
        return -(delta * delta).sum() - 2 * _dot(self.u, delta), 2 * _dot(self.v, delta)


@np.errstate(all="ignore")
def sum_distant_rows(
    job: Job, chosen: Array, sums: Sums, shifts: Array, order: int, plain_sums: PlainSums
) -> Array:
    """Replace the sums and shifts of the chosen rows that are crowded. Return which are left."""
    left = chosen.copy()
    for s in _sets_with_crowds(job, chosen):
        weights = np.ones(job.columns.shape[1]) if job.weights is None else job.weights[s]
        for crowd in _crowds(job, s, job.x[s], chosen[s], job.columns[s], weights != 0):
            of_rows, of_columns = crowd.log_factors()
            own = weights[crowd.partners]
            if own.max() > _MAX_WEIGHT_RATIO * own.min():
                continue
            tilted = own * np.exp(of_columns)
            found = _sums(plain_sums, job, crowd.u, crowd.v, tilted, crowd.delta, order)
            exact = found[0] * TOLERANCE[job.x.itemsize] > FINE.error * tilted.sum()
            rows, unit = crowd.members[exact], found[0][exact] / own.max()
            for whole, part in zip(sums, found, strict=True):
                whole[s, rows] = (part[exact].T / unit).T
            shifts[s, rows], left[s, rows] = of_rows[exact] + np.log(unit), False
    return left


@np.errstate(all="ignore")
def add_distant_columns(
    job: Job, chosen: Array, sums: Sums, order: int, plain_sums: PlainSums
) -> Array:
    """Add the terms of the chosen columns, with offsets, that are crowded. Return the rest."""
    assert job.offsets is not None
    left, every = chosen.copy(), np.ones(job.x.shape[1], bool)
    for s in _sets_with_crowds(job, chosen):
        for crowd in _crowds(job, s, job.columns[s], chosen[s], job.x[s], every):
            of_columns, of_rows = crowd.log_factors()
            exponents = job.offsets[s, crowd.members] + of_columns
            at_nearest = exponents - _dot(crowd.u * crowd.u, np.ones_like(crowd.delta))
            own = 1.0 if job.weights is None else job.weights[s, crowd.members]
            tilted, factors = own * np.exp(exponents), np.exp(of_rows)
            error = FINE.error * np.abs(tilted).sum() * factors.max()
            size = (np.abs(own) * np.exp(at_nearest)).sum()
            if (
                at_nearest.max() < _MAX_OFFSET_EXPONENT
                and error <= TOLERANCE[job.x.itemsize] * size
            ):
                found = _sums(plain_sums, job, crowd.v, crowd.u, tilted, -crowd.delta, order)
                for whole, part in zip(sums, found, strict=True):
                    whole[s, crowd.partners] += (part.T * factors).T
                left[s, crowd.members] = False
    return left


def _sets_with_crowds(job: Job, chosen: Array) -> Array | list[int]:
    least, extent = thresholds.DISTANT_MIN_POINTS, job.extent
    if job.leave_one_out or extent.dimensions > 2 or min(extent.rows, extent.columns) < least:
        return []
    return np.flatnonzero(chosen.sum(axis=1) >= least)


def _crowds(
    job: Job, s: int, points: Array, chosen: Array, others: Array, present: Array
) -> Iterator[_Crowd]:
    """The chosen points of set s, in boxes over which the kernel stays well above the error."""
    width, bytes_per_number = 2 * job.sigma[s], job.x.itemsize
    radius = math.sqrt(math.log(TOLERANCE[bytes_per_number] / FINE.error) / 2 / points.shape[1])
    indices, candidates = np.flatnonzero(chosen), np.flatnonzero(present)
    # Coordinates come first, as NumPy is slow along a short last axis.
    own, others = (
        np.ascontiguousarray(each.take(at, 0).T, np.float64)
        for each, at in ((points, indices), (others, candidates))
    )
    cells = np.floor((own - own[:, :1]) / (2 * radius * width[:, None])).clip(-(2**25), 2**25)
    keys = cells[0] * 2.0**27 + cells[-1]
    distinct, counts = np.unique(keys, return_counts=True)
    for key in distinct[counts >= thresholds.DISTANT_MIN_POINTS] if len(candidates) else ():
        inside = np.flatnonzero(keys == key)
        if not len(inside):  # the key is NaN
            continue
        box = own.take(inside, 1)
        centre = box.min(1, keepdims=True) / 2 + box.max(1, keepdims=True) / 2
        apart = (centre - others) / width[:, None]
        squares = (apart * apart).sum(0)
        nearest = squares.argmin()
        if squares[nearest] < _MAX_SQUARED_DISTANCE[bytes_per_number]:
            u, v = (box - centre) / width[:, None], (others - others[:, [nearest]]) / width[:, None]
            gain = 2 * (np.abs(u).max(1, keepdims=True) * np.abs(v)).sum(0)
            near = np.flatnonzero(squares - squares[nearest] - gain < CUTOFF[8])
            yield _Crowd(
                indices[inside], candidates[near], apart[:, nearest], u.T, v.take(near, 1).T
            )


def _dot(points: Array, vector: Array) -> Array:
    return (points.T * vector[:, None]).sum(0)


def _sums(
    plain_sums: PlainSums,
    job: Job,
    rows: Array,
    columns: Array,
    weights: Array,
    delta: Array,
    order: int,
) -> tuple[Array, Array, Array]:
    """One set's moments of `t = δ + row - column`, under the kernel without δ."""
    x, y, weights = (np.ascontiguousarray(each[None]) for each in (rows, columns, weights))
    unit = np.full((1, job.sigma.shape[1]), 0.5)
    sums, _ = plain_sums(Job(x, y, unit, weights), Need(order, rows=True, logs=False))
    zeroth, first, second = (each[0] for each in sums)
    if order > 1:
        extra = delta * (2 * first + delta * zeroth[:, None])
        second += extra if second.shape == extra.shape else extra.sum(1, keepdims=True)
    if order > 0:
        first += delta * zeroth[:, None]
    return zeroth, first, second
