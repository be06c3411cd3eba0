"""A pass over tiles of pairs, shared among threads and cut into short calls for Ctrl-C."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from torchitl._core import thresholds
from torchitl._core.threads import split, thread_count, thread_map
from torchitl.kernels.numba import tiles
from torchitl.kernels.numba.arrays import Array, Extent, of_sets
from torchitl.kernels.numba.simd.lanes import ROW_BYTES

_NANOSECONDS_PER_CALL = 2e8  # Python sees Ctrl-C only between compiled calls
_NANOSECONDS_PER_PAIR, _NANOSECONDS_PER_COORDINATE = 0.15, 0.035
_BLOCK = ROW_BYTES // 4  # a tile is made of whole blocks, in either precision
_ONE_TILE = np.zeros((1, 2), np.int32)

# It adds some tiles to the results. Its arguments: (job, points per tile, list of tiles, *results).
Visit = Callable[..., None]


def sweep(
    visit: Visit,
    extent: Extent,
    job: Any,
    results: tuple[Array, ...],
    *,
    merge: np.ufunc = np.add,
    lists: Iterable[Array] | None = None,
) -> None:
    """Visit every tile of every set, or the listed tiles of a single set.

    The arrays of the job and the results have the sets as their first axis. Threads that share a
    set fill copies of its results, which `merge` brings together.
    """
    sets, rows, columns, dimensions, symmetric = extent
    size = tiles.tile_size(dimensions)
    per_pair = _NANOSECONDS_PER_PAIR + _NANOSECONDS_PER_COORDINATE * dimensions
    duration = per_pair * rows * columns / (1 + symmetric)
    longest = rows if rows > columns else columns
    if (
        longest <= size
        and sets * duration < thresholds.MIN_NANOSECONDS_PER_THREAD
        and lists is None
    ):
        visit(job, longest + -longest % _BLOCK, _ONE_TILE, *results)  # with smaller buffers
        return
    threads = thread_count(sets * duration)
    if lists is not None or duration > _NANOSECONDS_PER_CALL or sets < threads:
        # Each call packs all points, which must stay a small part of it.
        per_call = int(_NANOSECONDS_PER_CALL / (per_pair * size * size)) + 4 * (
            (rows + columns) // size
        )
        for one in split(sets, sets):
            own = tiles.every_tile(extent) if lists is None else lists
            own = tiles.regrouped(own, threads * per_call)
            own_results = [result[one] for result in results]
            _split_tiles(visit, extent, of_sets(job, one), own_results, merge, own, threads)
        return
    listed = tiles.all_tiles(0, -(-rows // size), -(-columns // size), symmetric)
    if threads == 1 and sets * duration < _NANOSECONDS_PER_CALL:
        visit(job, size, listed, *results)
        return

    def visit_sets(some: slice) -> None:
        visit(of_sets(job, some), size, listed, *(result[some] for result in results))

    chunks = split(sets, threads * (1 + int(sets * duration / (threads * _NANOSECONDS_PER_CALL))))
    for start in range(0, len(chunks), threads):
        thread_map(visit_sets, chunks[start : start + threads])


def _split_tiles(
    visit: Visit,
    extent: Extent,
    job: Any,
    results: list[Array],
    merge: np.ufunc,
    lists: Iterable[Array],
    threads: int,
) -> None:
    """Give each thread a chunk of each list of a single set's tiles."""
    size = tiles.tile_size(extent.dimensions)
    copies = [[result.copy() for result in results] for _ in range(threads - 1)]
    for listed in lists:
        chunks = tiles.equal_chunks(listed, threads, extent)
        work = zip(chunks, [results, *copies], strict=True)
        thread_map(lambda each: visit(job, size, each[0], *each[1]), work)
    for copy in copies:
        for result, part in zip(results, copy, strict=True):
            merge(result, part, out=result)
