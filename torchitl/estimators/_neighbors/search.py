"""Distances and counts among neighbours: by a sort in one dimension, and by a tree in more."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from torchitl._core.jit import jit
from torchitl._core.threads import split, thread_count, thread_map
from torchitl.estimators._neighbors.tree import Tree, build_tree, count_in_cubes, nearest

_NANOSECONDS_PER_QUERY = 200
_SLAB_SECONDS = 0.05
_SLAB_COORDINATES = 2**27  # that brute force compares in about that time
_BATCH = 64  # binary searches in step with each other, so that their loads overlap


def neighbor_distances(sample: np.ndarray, k: int, *, chebyshev: bool = False) -> np.ndarray:
    """The distance from each point of a `(d, N)` sample to the k-th nearest of the others."""
    distances = np.empty(sample.shape[1])
    if len(sample) == 1:
        order = np.argsort(sample[0])
        distances[order] = sorted_neighbor_distances(sample[0, order], k)
    else:
        tree = build_tree(sample)
        distances[tree.order] = _query(tree, sample, tree.order, k + 1, chebyshev=chebyshev)
    return distances


def sorted_neighbor_distances(ordered: np.ndarray, k: int) -> np.ndarray:
    """`neighbor_distances` of a sorted array."""
    distances = np.full(len(ordered), np.inf)
    _reach_over_runs(ordered, k, distances)
    return distances


def distances_to(sample: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """The Euclidean distance from each of the `(d, M)` queries to its k-th nearest sample."""
    return _query(build_tree(sample), queries, np.arange(queries.shape[1]), k, chebyshev=False)


def count_within(sample: np.ndarray, radii: np.ndarray, at: np.ndarray | None = None) -> np.ndarray:
    """How many samples are nearer than its radius to each point, in every coordinate.

    The points are `at`, or else the samples themselves.
    """
    centers, counts = sample if at is None else at, np.empty(len(radii), np.int64)
    if len(sample) == 1:
        ordered = np.sort(sample[0])
        _in_threads(
            lambda part: _count_in_intervals(ordered, centers[0, part], radii[part], counts[part]),
            slice(0, len(radii)),
        )
        return counts
    tree = build_tree(sample)
    # Queries that are near each other find the same nodes in the cache.
    order = tree.order if at is None else np.argsort(at[0])

    def count(part: slice) -> None:
        count_in_cubes(tree, centers.take(order[part], axis=1), radii[order[part]], counts[part])

    for slab in slabs(len(order), tree):
        _in_threads(count, slab)
    counts[order] = counts.copy()
    return counts


def slabs(queries: int, tree: Tree) -> Iterator[slice]:
    """Runs of queries that each take a moment. Python sees Ctrl-C only between compiled calls."""
    start, length = 0, max(1, _SLAB_COORDINATES // tree.leaves.size)
    while start < queries:
        began = time.perf_counter()
        yield slice(start, start := min(queries, start + length))
        quick = time.perf_counter() - began < _SLAB_SECONDS
        length = 2 * length if quick else max(1, length // 2)


def _query(
    tree: Tree, queries: np.ndarray, order: np.ndarray, k: int, *, chebyshev: bool
) -> np.ndarray:
    """The distances to the k-th nearest point, for the queries taken in this order."""
    found = np.empty(len(order))

    def search(part: slice) -> None:
        nearest(tree, queries.take(order[part], axis=1), k, chebyshev, None, found[part])

    for slab in slabs(len(order), tree):
        _in_threads(search, slab, _NANOSECONDS_PER_QUERY * len(queries) ** 2 / 4)
    return found if chebyshev else np.sqrt(found)


def _in_threads(
    work: Callable[[slice], None], slab: slice, nanoseconds: float = _NANOSECONDS_PER_QUERY
) -> None:
    start, length = slab.start, slab.stop - slab.start
    parts = split(length, thread_count(length * nanoseconds))
    thread_map(work, [slice(start + part.start, start + part.stop) for part in parts])


@jit
def _reach_over_runs(ordered: np.ndarray, k: int, distances: np.ndarray) -> None:
    """Lower each distance to the least that covers a run of k + 1 values around its own."""
    runs = len(ordered) - k
    for block in range(0, runs, 2048):  # stays in the cache for all k + 1 passes
        firsts, lasts = ordered[block : min(runs, block + 2048)], ordered[block + k :]
        for place in range(k + 1):
            values, least = ordered[block + place :], distances[block + place :]
            for i in range(len(firsts)):
                least[i] = min(least[i], max(values[i] - firsts[i], lasts[i] - values[i]))


@jit
def _count_in_intervals(
    ordered: np.ndarray, centers: np.ndarray, radii: np.ndarray, counts: np.ndarray
) -> None:
    lows, highs = np.empty(_BATCH, np.uint64), np.empty(_BATCH, np.uint64)
    for start in range(0, len(centers), _BATCH):
        middles, reaches = centers[start : start + _BATCH], radii[start : start + _BATCH]
        lows[:] = highs[:] = 0
        left = len(ordered)
        while left:  # `lows` counts the values below the interval, `highs` also those in it
            stride = np.uint64(max(1, left // 2))
            left -= max(1, left // 2)
            probes = ordered[stride - np.uint64(1) :]
            for i in range(len(middles)):
                lows[i] += stride * np.uint64(middles[i] - probes[lows[i]] >= reaches[i])
                highs[i] += stride * np.uint64(probes[highs[i]] - middles[i] < reaches[i])
        for i in range(len(middles)):
            counts[start + i] = max(highs[i], lows[i]) - lows[i]
