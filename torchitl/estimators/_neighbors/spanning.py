"""The Euclidean minimum spanning tree, by Borůvka's method over a KD-tree."""

import numpy as np

from torchitl._core.jit import jit, jit_helper
from torchitl.estimators._neighbors.search import slabs
from torchitl.estimators._neighbors.tree import Groups, build_tree, nearest


def spanning_tree(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `(2, N - 1)` ends of the edges among a `(d, N)` sample, and their lengths."""
    if len(sample) == 1:
        order = np.argsort(sample[0])
        return np.stack([order[:-1], order[1:]]), np.diff(sample[0, order])
    tree = build_tree(sample)
    points, size = sample.take(tree.order, axis=1), len(tree.order)
    parts = np.arange(size)  # each part of the forest is named after one of its points
    # Each point's nearest in another part; where that is unknown, a lower bound on the distance.
    neighbors, distances = np.full(size, -1), np.zeros(size)
    edges, found = np.empty((2, size - 1), np.int64), 0
    while found < size - 1:
        records, owners = np.full(size, np.inf), np.empty(len(tree.spans), np.int64)
        _keep_valid_neighbors(parts, neighbors, distances, records)
        _find_owners(tree.spans, parts, owners)
        unknown = np.flatnonzero((neighbors < 0) & (distances < records[parts]))
        for slab in slabs(len(unknown), tree):
            asked = unknown[slab]
            groups = Groups(parts[asked], parts, owners, records, neighbors[asked])
            bounds = np.empty(len(asked))
            nearest(tree, points.take(asked, axis=1), 1, False, groups, bounds)
            neighbors[asked] = groups.neighbors
            distances[asked] = np.maximum(distances[asked], bounds)
        found = _link_parts(parts, neighbors, distances, records, edges, found)
    lengths = np.linalg.norm(points[:, edges[0]] - points[:, edges[1]], axis=0)
    return tree.order[edges], lengths


@jit
def _keep_valid_neighbors(
    parts: np.ndarray, neighbors: np.ndarray, distances: np.ndarray, records: np.ndarray
) -> None:
    """Forget neighbours that joined their point's part, and record each part's shortest way out."""
    for i in range(len(parts)):
        if neighbors[i] < 0 or parts[neighbors[i]] == parts[i]:
            neighbors[i] = -1
        else:
            records[parts[i]] = min(records[parts[i]], distances[i])


@jit
def _find_owners(spans: np.ndarray, parts: np.ndarray, owners: np.ndarray) -> None:
    """Fill in the part that holds all of a node's points, or -1."""
    for node in range(len(spans) - 1, 0, -1):
        if 2 * node < len(spans):
            owners[node] = owners[2 * node] if owners[2 * node] == owners[2 * node + 1] else -1
            continue
        # An empty leaf takes its sibling's last point, to leave their parent pure.
        owners[node] = parts[spans[node, 1] - 1]
        for j in range(spans[node, 0], spans[node, 1]):
            if parts[j] != owners[node]:
                owners[node] = -1


@jit
def _link_parts(
    parts: np.ndarray,
    neighbors: np.ndarray,
    distances: np.ndarray,
    records: np.ndarray,
    edges: np.ndarray,
    found: int,
) -> int:
    """Add each part's shortest way out to the `found` edges, unless it closes a cycle."""
    parents = parts.copy()
    for i in range(len(parts)):
        if neighbors[i] >= 0 and distances[i] == records[parts[i]]:
            records[parts[i]] = -1.0  # one edge a part, even among equals
            here, there = _root(parents, i), _root(parents, neighbors[i])
            if here != there:
                parents[here] = there
                edges[0, found], edges[1, found] = i, neighbors[i]
                found += 1
    for i in range(len(parts)):
        parts[i] = _root(parents, i)
    return found


@jit_helper
def _root(parents: np.ndarray, point: int) -> int:
    while parents[point] != point:
        parents[point] = parents[parents[point]]
        point = parents[point]
    return point
