"""Distances and counts among neighbours: by a sort in one dimension, and by a tree in more."""

from collections.abc import Callable

import numpy as np

from torchitl._core.jit import jit
from torchitl._core.threads import split, thread_count, thread_map
from torchitl.estimators._neighbors.tree import Tree, build_tree, count_in_cubes, nearest

_NANOSECONDS_PER_QUERY = 200
_BATCH = 64  # binary searches in step with each other, so that their loads overlap


def neighbor_distances(sample: np.ndarray, k: int, *, chebyshev: bool = False) -> np.ndarray:
    """The distance from each point of a `(d, N)` sample to the k-th nearest of the others."""
    distances = np.empty(sample.shape[1])
    if len(sample) == 1:
        order = np.argsort(sample[0])
        distances[order] = sorted_neighbor_distances(sample[0, order], k)
    else:
        tree = build_tree(sample)
        distances[tree.order] = _query(tree, sample, tree.order, k + 1, chebyshev)
    return distances


def distances_to(sample: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """The Euclidean distance from each of the `(d, M)` queries to its k-th nearest sample."""
    return _query(build_tree(sample), queries, np.arange(queries.shape[1]), k, chebyshev=False)


def count_within(sample: np.ndarray, radii: np.ndarray, at: np.ndarray | None = None) -> np.ndarray:
    """How many samples are nearer than its radius to each point, in every coordinate.

    The points are `at`, or else the samples themselves.
    """
    centers = sample if at is None else at
    if len(sample) == 1:
        ordered = np.sort(sample[0])
        return _in_threads(
            lambda part: _count_in_intervals(ordered, centers[0, part], radii[part]), len(radii)
        )
    tree = build_tree(sample)
    # Queries that are near each other find the same nodes in the cache.
    order = tree.order if at is None else np.argsort(at[0])
    counts = np.empty(len(radii), np.int64)
    counts[order] = _in_threads(
        lambda part: count_in_cubes(tree, centers.take(order[part], axis=1), radii[order[part]]),
        len(radii),
    )
    return counts


def _query(
    tree: Tree, queries: np.ndarray, order: np.ndarray, k: int, chebyshev: bool
) -> np.ndarray:
    """The distances to the k-th nearest point, for the queries taken in this order."""
    found = _in_threads(
        lambda part: nearest(tree, queries.take(order[part], axis=1), k, chebyshev, None)[0],
        len(order),
    )
    return found if chebyshev else np.sqrt(found)


def _in_threads(answer: Callable[[slice], np.ndarray], queries: int) -> np.ndarray:
    threads = thread_count(queries * _NANOSECONDS_PER_QUERY)
    return np.concatenate(thread_map(answer, split(queries, threads)))


@jit
def sorted_neighbor_distances(ordered: np.ndarray, k: int) -> np.ndarray:
    """`neighbor_distances` of a sorted array: the least reach over the runs of k + 1 values."""
    distances = np.full(len(ordered), np.inf)
    runs = len(ordered) - k
    for block in range(0, runs, 2048):  # stays in the cache for all k + 1 passes
        firsts, lasts = ordered[block : min(runs, block + 2048)], ordered[block + k :]
        for place in range(k + 1):
            values, least = ordered[block + place :], distances[block + place :]
            for i in range(len(firsts)):
                least[i] = min(least[i], max(values[i] - firsts[i], lasts[i] - values[i]))
    return distances


@jit
def _count_in_intervals(ordered: np.ndarray, centers: np.ndarray, radii: np.ndarray) -> np.ndarray:
    counts = np.empty(len(centers), np.int64)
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
    return counts
