"""The fused path: every pair's difference is taken in registers, in any dimension."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from torchitl._threads import split, thread_count, thread_map
from torchitl.kernels import thresholds
from torchitl.kernels.cpu import tiles
from torchitl.kernels.cpu.arrays import Array, Job, Sums
from torchitl.kernels.cpu.sweeps import add_moments, raise_shifts

_NANOSECONDS_PER_CALL = 2e8  # Python sees Ctrl-C only between compiled calls
_LIKE = {4: np.empty(0, np.float32), 8: np.empty(0, np.float64)}

Result = TypeVar("Result")


def fused_sums(job: Job, sums: Sums, shift: Array | None = None) -> None:
    """Add to `sums`, which are 0. Given a `shift` to fill, divide by each row's largest term."""
    sets, count, dimensions = job.x.shape
    columns, size = job.columns.shape[1], _tile_size(dimensions)
    duration = _nanoseconds(count * columns / (2 if job.y is None else 1), dimensions)
    threads = thread_count(sets * duration)
    large = count * columns >= thresholds.SKIP_TILES_MIN_PAIRS
    if large or duration > _NANOSECONDS_PER_CALL or sets < threads:
        for index in range(sets):
            one = slice(index, index + 1)
            own = job.sets(one), sums.sets(one), None if shift is None else shift[one]
            if large and tiles.mostly_out_of_reach(own[0], shift is not None):
                _sum_in_spatial_order(*own, threads)
            else:
                _sum_large_set(*own, threads, ordered=False)
    else:
        listed = tiles.all_tiles(0, -(-count // size), -(-columns // size), job.y is None)
        if threads == 1 and sets * duration < _NANOSECONDS_PER_CALL:
            _sum_small_sets(job, sums, shift, listed)
        else:

            def sum_some(some: slice) -> None:
                _sum_small_sets(
                    job.sets(some), sums.sets(some), None if shift is None else shift[some], listed
                )

            rounds = 1 + int(sets * duration / (threads * _NANOSECONDS_PER_CALL))
            shares = split(sets, rounds * threads)
            for start in range(0, len(shares), threads):
                thread_map(sum_some, shares[start : start + threads])
    if job.y is None and not job.leave_one_out:  # exactly, and after the much smaller terms
        np.add(sums.zeroth, 1.0 if job.weights is None else job.weights, sums.zeroth)


def _nanoseconds(pairs: float, dimensions: int) -> float:
    return pairs * (0.15 + 0.035 * dimensions)


def _tile_size(dimensions: int) -> int:
    """Points per tile, such that a tile's coordinates and column sums stay in the second cache."""
    return 256 if dimensions <= 256 else 128 if dimensions <= 768 else 64


def _add_moments(job: Job, shift: Array | None, listed: Array, sums: Sums) -> None:
    x, y, sigma, weights, _, offsets, skip = job
    # A float32 exponent of 100 is uncertain by 1e-5, so the log domain needs float64. So do
    # the indices to skip, which are packed like coordinates.
    like = _LIKE[x.itemsize if shift is None and offsets is None and skip is None else 8]
    # The compiler knows an argument that is None, but not one that is False.
    symmetric, stretched = y is None or None, sigma.shape[1] > 1 or None
    radial, squared = sums.second.shape[2] == 1 or None, sums.second.shape[2] > 1 or None
    add_moments(
        x, y, sigma, weights, shift, offsets, skip, symmetric, stretched, radial, squared,
        like, _tile_size(x.shape[2]), listed, sums.zeroth[:, :, None], sums.first, sums.second,
    )  # fmt: skip


def _raise_shifts(job: Job, listed: Array, shift: Array) -> None:
    stretched, size = job.sigma.shape[1] > 1 or None, _tile_size(job.x.shape[2])
    barrier = np.where(job.present, 0, np.inf)
    raise_shifts(job.x, job.y, job.sigma, barrier, job.skip, stretched, size, listed, shift)


def _sum_small_sets(job: Job, sums: Sums, shift: Array | None, listed: Array) -> None:
    if shift is not None:
        shift.fill(-np.inf)
        _raise_shifts(job, listed, shift)
        shift[np.isinf(shift)] = 0
    _add_moments(job, shift, listed, sums)


def _sum_large_set(job: Job, sums: Sums, shift: Array | None, threads: int, ordered: bool) -> None:
    """Each thread takes a share of the tiles, and has its own results."""
    size, upper = _tile_size(job.x.shape[2]), job.y is None
    if shift is not None:
        found = [np.full_like(shift, -np.inf) for _ in range(threads)]
        lists = tiles.tiles_with_nearest(job, size) if ordered else tiles.every_tile(job, size)
        _visit(job, lists, functools.partial(_raise_shifts, job), found)
        shift[:] = np.nan_to_num(np.max(found, axis=0), neginf=0)
    others = [Sums(*map(np.zeros_like, sums)) for _ in range(threads - 1)]
    lists = (
        tiles.tiles_in_reach(job, size, shift, upper) if ordered else tiles.every_tile(job, size)
    )
    _visit(job, lists, functools.partial(_add_moments, job, shift), [sums, *others])
    for other in others:
        for total, part in zip(sums, other, strict=True):
            total += part


def _visit(
    job: Job,
    lists: Iterable[Array],
    visit: Callable[[Array, Result], None],
    results: Sequence[Result],
) -> None:
    _, count, dimensions = job.x.shape
    size = _tile_size(dimensions)
    # Each call packs all points, which must stay a small part of it.
    packing = (count + job.columns.shape[1]) // size
    per_thread = int(_NANOSECONDS_PER_CALL / _nanoseconds(size * size, dimensions)) + 4 * packing
    for listed in tiles.regrouped(lists, len(results) * per_thread):
        shares = [listed[share] for share in split(len(listed), len(results))]
        thread_map(lambda work: visit(*work), zip(shares, results, strict=True))


def _sum_in_spatial_order(job: Job, sums: Sums, shift: Array | None, threads: int) -> None:
    size = _tile_size(job.x.shape[2])
    rows = tiles.spatial_order(job.x[0], job.sigma[0], size)
    columns = rows if job.y is None else tiles.spatial_order(job.y[0], job.sigma[0], size)
    ordered = job._replace(
        x=job.x.take(rows, axis=1),
        y=None if job.y is None else job.y.take(columns, axis=1),
        weights=None if job.weights is None else job.weights[:, columns],
        offsets=None if job.offsets is None else job.offsets[:, columns],
        skip=None if job.skip is None else np.append(np.argsort(columns), -1)[job.skip[:, rows]],
    )
    _sum_large_set(ordered, sums, shift, threads, ordered=True)
    for result in sums if shift is None else (*sums, shift):
        result[:, rows] = result.copy()
