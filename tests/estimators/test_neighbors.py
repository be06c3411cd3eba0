"""The searches against brute force, on sizes that no leaf divides and on awkward layouts."""

import signal
import time

import numpy as np
import pytest
import torch
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from torchitl.estimators._neighbors.search import count_within, distances_to, neighbor_distances
from torchitl.estimators._neighbors.spanning import spanning_tree

LAYOUTS = {
    "normal": lambda random, shape: random.normal(size=shape),
    "cauchy": lambda random, shape: random.standard_cauchy(shape),
    "grid": lambda random, shape: random.integers(4, size=shape).astype(float),
    "clusters": lambda random, shape: random.random(shape) + 50 * random.integers(5, size=shape[1]),
    "sorted": lambda random, shape: np.sort(random.random(shape)),
}


@pytest.fixture(params=LAYOUTS)
def samples(request):
    random = np.random.default_rng(0)
    shapes = [(d, n) for d in (1, 2, 5) for n in (2, 5, 32, 33, 97, 257)]
    return [LAYOUTS[request.param](random, shape) for shape in shapes]


def test_neighbor_distances(samples):
    for sample in samples:
        for metric in ("euclidean", "chebyshev"):
            table = np.sort(cdist(sample.T, sample.T, metric))
            for k in {1, len(table) // 2, len(table) - 1}:
                found = neighbor_distances(sample, k, chebyshev=metric == "chebyshev")
                np.testing.assert_allclose(found, table[:, k], rtol=1e-12)


def test_distances_to_other_points(samples):
    for sample in samples:
        queries = 2 * sample[:, ::-1] + 0.3
        expected = np.sort(cdist(queries.T, sample.T))[:, 1]
        np.testing.assert_allclose(distances_to(sample, queries, 2), expected, rtol=1e-12)


def test_counts_are_strict(samples):
    for sample in samples:
        table = cdist(sample.T, sample.T, "chebyshev")
        radii = table[:, 1].copy()  # a point lies on every edge
        np.testing.assert_array_equal(count_within(sample, radii), (table < radii[:, None]).sum(1))


def test_spanning_tree(samples):
    for sample in samples:
        ends, lengths = spanning_tree(sample)
        table = cdist(sample.T, sample.T)
        np.testing.assert_allclose(lengths, table[*ends], rtol=1e-12)
        links = np.zeros_like(table)
        links[*ends] = 1
        assert connected_components(links)[0] == 1
        # SciPy takes a length of 0 for no edge; adding 1 to all keeps the tree.
        expected = np.sort(minimum_spanning_tree(table + 1).data) - 1
        np.testing.assert_allclose(np.sort(lengths), expected, atol=1e-9)


@pytest.mark.parametrize("dimensions", [1, 3])
def test_threads_share_a_large_search(monkeypatch, dimensions):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    sample = np.random.default_rng(0).normal(size=(dimensions, 10_001))
    tree = KDTree(sample.T)
    radii = neighbor_distances(sample, 4)
    np.testing.assert_allclose(radii, tree.query(sample.T, 5)[0][:, -1])
    expected = tree.query_ball_point(sample.T, 1.1 * radii, p=np.inf, return_length=True)
    np.testing.assert_array_equal(count_within(sample, 1.1 * radii), expected)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    "search",
    [
        lambda sample: neighbor_distances(sample, 3),
        lambda sample: count_within(sample, np.full(sample.shape[1], 3.0)),
        spanning_tree,
    ],
    ids=["neighbours", "counts", "spanning tree"],
)
def test_ctrl_c_stops_a_long_search(monkeypatch, search, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    sample = np.random.default_rng(0).normal(size=(32, 60_000))  # half a minute's work
    search(sample[:, :100].copy())
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    start = time.process_time()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            search(sample)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert time.process_time() - start < 5
