"""A pass over tiles of pairs, shared among threads and cut into calls that Ctrl-C can part."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from torchitl._core.threads import split, thread_count, thread_map
from torchitl.kernels.numba import tiles
from torchitl.kernels.numba.arrays import Array, Extent, of_sets

_NANOSECONDS_PER_CALL = 2e8  # Python sees Ctrl-C only between compiled calls

# (job, points per tile, list of tiles, *results)
Visit = Callable[..., None]


def _nanoseconds(pairs: float, dimensions: int) -> float:
    return pairs * (0.15 + 0.035 * dimensions)


def sweep(
    visit: Visit,
    extent: Extent,
    job: Any,
    results: tuple[Array, ...],
    merge: np.ufunc = np.add,
    lists: Iterable[Array] | None = None,
) -> None:
    """Visit every tile of every set, or the listed tiles of a single set.

    The arrays of the job and the results have the sets as their first axis. Threads that share a
    set fill copies of its results, which `merge` brings together.
    """
    sets, rows, columns, dimensions, symmetric = extent
    size = tiles.tile_size(dimensions)
    duration = _nanoseconds(rows * columns / (1 + symmetric), dimensions)
    threads = thread_count(sets * duration)
    if lists is not None or duration > _NANOSECONDS_PER_CALL or sets < threads:
        for one in split(sets, sets):
            own = tiles.every_tile(extent) if lists is None else lists
            own_results = [result[one] for result in results]
            _share_tiles(visit, extent, of_sets(job, one), own_results, merge, own, threads)
        return
    listed = tiles.all_tiles(0, -(-rows // size), -(-columns // size), symmetric)
    if threads == 1 and sets * duration < _NANOSECONDS_PER_CALL:
        visit(job, size, listed, *results)
        return

    def visit_sets(some: slice) -> None:
        visit(of_sets(job, some), size, listed, *(result[some] for result in results))

    shares = split(sets, threads * (1 + int(sets * duration / (threads * _NANOSECONDS_PER_CALL))))
    for start in range(0, len(shares), threads):
        thread_map(visit_sets, shares[start : start + threads])


def _share_tiles(
    visit: Visit,
    extent: Extent,
    job: Any,
    results: list[Array],
    merge: np.ufunc,
    lists: Iterable[Array],
    threads: int,
) -> None:
    size = tiles.tile_size(extent.dimensions)
    copies = [[result.copy() for result in results] for _ in range(threads - 1)]
    # Each call packs all points, which must stay a small part of it.
    packing = (extent.rows + extent.columns) // size
    length = int(_NANOSECONDS_PER_CALL / _nanoseconds(size * size, extent.dimensions)) + 4 * packing
    for listed in tiles.regrouped(lists, threads * length):
        shares = tiles.equal_shares(listed, threads, extent)
        work = zip(shares, [results, *copies], strict=True)
        thread_map(lambda each: visit(job, size, each[0], *each[1]), work)
    for copy in copies:
        for result, part in zip(results, copy, strict=True):
            merge(result, part, out=result)
