"""A KD-tree for the neighbour estimators.

SciPy's tree takes twice as long for their queries, and cannot search for a spanning tree. Node 1
holds all points, and the nodes 2n and 2n + 1 hold the halves of node n. All leaves are full but
the last ones, which are padded with points at infinity. Euclidean distances stay squared here.

Compiled functions fill arrays that they are given. Returning a new one runs Python code, in which
numba turns a pending Ctrl-C into a `SystemError`.
"""

from typing import Any, NamedTuple

import numpy as np

from torchitl._core.jit import jit, jit_helper
from torchitl._core.private import trailing_zeros

_LEAF = 32  # points, measured together in vector registers
_STACK = 64  # the greatest depth
_SHORT_LIST = 56  # neighbours; a heap keeps more of them faster
_PROBES = 32  # points that a node looks at to find its widest axis
_ONE = np.uint64(1)  # unsigned indices spare numba the check for negative ones


class Tree(NamedTuple):
    """Points in tree order, and the nodes over them."""

    leaves: np.ndarray  # (leaves, d, _LEAF)
    order: np.ndarray  # where each point stood in the sample
    spans: np.ndarray  # (nodes, 2): the first point, and one past the last
    boxes: np.ndarray  # (nodes, d, 2): the lowest and the highest coordinate
    axes: np.ndarray  # the coordinate that sets a node's children apart


class Groups(NamedTuple):
    """Restricts a search to the nearest point of another group than the query's."""

    of_queries: np.ndarray
    of_points: np.ndarray
    of_nodes: np.ndarray  # -1 where a node holds several groups
    records: np.ndarray  # each group's shortest distance yet; a query gives up there
    neighbors: np.ndarray  # filled in: each query's nearest point, unless it gave up


def build_tree(sample: np.ndarray) -> Tree:
    """The tree of a `(d, N)` sample."""
    (dimensions, size), leaves = sample.shape, -(-sample.shape[1] // _LEAF)
    nodes = 2 << (leaves - 1).bit_length()
    tree = Tree(
        leaves=np.full((leaves, dimensions, _LEAF), np.inf),
        order=np.arange(size),
        spans=np.zeros((nodes, 2), np.int64),
        boxes=np.empty((nodes, dimensions, 2)),
        axes=np.zeros(nodes // 2, np.int64),
    )
    _split_nodes(sample, tree)
    _bound_nodes(sample, tree)
    return tree


@jit
def _split_nodes(sample: np.ndarray, tree: Tree) -> None:
    _, order, spans, _, axes = tree
    keys, spans[1, 1] = np.empty(len(order)), len(order)
    for node in range(1, len(axes)):
        start, stop = spans[node, 0], spans[node, 1]
        middle = min(stop, start + (stop - start + 2 * _LEAF - 1) // (2 * _LEAF) * _LEAF)
        spans[2 * node, 0], spans[2 * node, 1] = start, middle
        spans[2 * node + 1, 0], spans[2 * node + 1, 1] = middle, stop
        widest = 0.0
        for axis in range(len(sample)):
            low, high = np.inf, -np.inf
            for j in range(start, stop, 1 + (stop - start) // _PROBES):
                low, high = min(low, sample[axis, order[j]]), max(high, sample[axis, order[j]])
            if high - low > widest:
                widest, axes[node] = high - low, axis
        for j in range(start, stop):
            keys[np.uint64(j)] = sample[axes[node], np.uint64(order[np.uint64(j)])]
        _select(keys, order, start, middle, stop)


@jit_helper
def _select(keys: np.ndarray, order: np.ndarray, start: int, middle: int, stop: int) -> None:
    """Quickselect: move the lowest keys of the range, and their `order`, to before `middle`."""
    dice = start
    while start < middle < stop:
        dice = (dice * 48271 + 11) & 0x7FFFFFFF  # sorted data must not make it quadratic
        a, b, c = keys[start + dice % (stop - start)], keys[middle], keys[middle - 1]
        pivot = max(min(a, b), min(max(a, b), c))
        cut = _partition(keys, order, start, stop, pivot)
        if cut == start:  # the pivot is the lowest key: set all its equals aside
            start = _partition(keys, order, start, stop, np.nextafter(pivot, np.inf))
        elif cut <= middle:
            start = cut
        else:
            stop = cut


@jit_helper
def _partition(keys: np.ndarray, order: np.ndarray, start: int, stop: int, pivot: float) -> Any:
    cut = np.uint64(start)
    for j in range(np.uint64(start), np.uint64(stop)):  # without a branch to mispredict
        key, index = keys[j], order[j]
        keys[j], order[j] = keys[cut], order[cut]
        keys[cut], order[cut] = key, index
        cut += np.uint64(key < pivot)
    return np.int64(cut)


@jit
def _bound_nodes(sample: np.ndarray, tree: Tree) -> None:
    leaves, order, spans, boxes, _ = tree
    for node in range(len(spans) - 1, 0, -1):
        for axis in range(len(sample)):
            low, high = np.inf, -np.inf
            if 2 * node < len(spans):
                low = min(boxes[2 * node, axis, 0], boxes[2 * node + 1, axis, 0])
                high = max(boxes[2 * node, axis, 1], boxes[2 * node + 1, axis, 1])
            else:
                for j in range(spans[node, 0], spans[node, 1]):
                    value = leaves[j // _LEAF, axis, j % _LEAF] = sample[axis, order[j]]
                    low, high = min(low, value), max(high, value)
            boxes[node, axis, 0], boxes[node, axis, 1] = low, high


@jit_helper
def _greater(a: float, b: float) -> float:
    """One instruction, where `max` takes several to look out for NaN."""
    return a if a > b else b


@jit_helper
def _lesser(a: float, b: float) -> float:
    return a if a < b else b


@jit_helper
def _extend(distance: float, step: float, chebyshev: bool) -> float:
    """The distance with one more coordinate taken in."""
    return _greater(distance, abs(step)) if chebyshev else distance + step * step


@jit_helper
def _distance_to_box(
    boxes: np.ndarray, node: np.uint64, queries: np.ndarray, i: int, chebyshev: bool
) -> float:
    distance = 0.0
    for axis in range(len(queries)):
        below = boxes[node, axis, 0] - queries[axis, i]
        above = queries[axis, i] - boxes[node, axis, 1]
        distance = _extend(distance, _greater(_greater(below, above), 0.0), chebyshev)
    return distance


@jit_helper
def _nearer_child(
    boxes: np.ndarray, axes: np.ndarray, node: np.uint64, queries: np.ndarray, i: int
) -> np.uint64:
    axis, left = np.uint64(axes[node]), node + node
    value = queries[axis, i]
    return left + np.uint64(value - boxes[left, axis, 1] > boxes[left + _ONE, axis, 0] - value)


@jit_helper
def _measure_leaf(
    leaves: np.ndarray, leaf: int, queries: np.ndarray, i: int, chebyshev: bool, out: np.ndarray
) -> None:
    """The distances from query i to the points of a leaf."""
    value = queries[0, i]
    for j in range(leaves.shape[2]):
        out[j] = _extend(0.0, leaves[leaf, 0, j] - value, chebyshev)
    for axis in range(1, len(queries)):
        value = queries[axis, i]
        for j in range(leaves.shape[2]):
            out[j] = _extend(out[j], leaves[leaf, axis, j] - value, chebyshev)


@jit_helper
def _admit(best: np.ndarray, distance: float) -> None:
    """Keep the least of these distances in `best`, with the greatest that is kept at its end."""
    size = len(best)
    if size <= _SHORT_LIST:  # an insertion sort without branches
        for i in range(size):
            best[i], distance = _lesser(best[i], distance), _greater(best[i], distance)
    elif distance < best[size - 1]:  # a heap, whose node n is n places from the end
        node = 1
        while 2 * node <= size:
            child = 2 * node
            child += best[size - min(child + 1, size)] > best[size - child]
            if best[size - child] <= distance:
                break
            best[size - node], node = best[size - child], child
        best[size - node] = distance


@jit
def nearest(
    tree: Tree,
    queries: np.ndarray,
    k: int,
    chebyshev: bool,
    groups: Groups | None,
    distances: np.ndarray,
) -> None:
    """Fill in the distance from each of the `(d, M)` queries to its k-th nearest point."""
    leaves, _, spans, boxes, axes = tree
    best, measured = np.empty(k), np.empty(_LEAF)
    stack, home = np.empty(_STACK, np.uint64), _ONE
    for i in range(len(distances)):
        # Queries come in tree order, so most lie in the leaf of the one before.
        if _distance_to_box(boxes, home, queries, i, chebyshev) > 0:
            home = _ONE
        while home < np.uint64(len(axes)):
            home = _nearer_child(boxes, axes, home, queries, i)
        bound = np.inf if groups is None else groups.records[groups.of_queries[i]]
        best[:] = bound
        stack[0], depth, searched = home, 1, home
        while depth or searched > _ONE:
            if depth:
                depth -= 1
                node = stack[depth]
            else:  # widen the search to the parent, by way of its other child
                node, searched = searched ^ _ONE, searched >> _ONE
            if _distance_to_box(boxes, node, queries, i, chebyshev) >= bound:
                continue
            if groups is not None and groups.of_nodes[node] == groups.of_queries[i]:
                continue
            while node < np.uint64(len(axes)):
                node = _nearer_child(boxes, axes, node, queries, i)
                stack[depth] = node ^ _ONE
                depth += 1
            start = spans[node, 0]
            _measure_leaf(leaves, np.uint64(start // _LEAF), queries, i, chebyshev, measured)
            closer = np.uint64(0)  # one bit for each point within the bound
            for j in range(leaves.shape[2]):
                closer |= np.uint64(measured[j] < bound) << np.uint64(j)
            while closer:
                j = trailing_zeros(closer)
                closer &= closer - _ONE
                distance = measured[j]
                if groups is not None:
                    point, group = start + np.int64(j), groups.of_queries[i]
                    if distance >= best[0] or groups.of_points[point] == group:
                        continue
                    groups.neighbors[i], groups.records[group] = point, distance
                _admit(best, distance)
            bound = best[k - 1]
        distances[i] = bound


@jit
def count_in_cubes(tree: Tree, centers: np.ndarray, radii: np.ndarray, counts: np.ndarray) -> None:
    """Fill in how many points are nearer than its radius to each centre, in every coordinate."""
    leaves, _, spans, boxes, _ = tree
    measured, stack = np.empty(_LEAF), np.empty(_STACK, np.uint64)
    for i in range(len(radii)):
        stack[0], depth, count, radius = 1, 1, 0, radii[i]
        while depth:
            depth -= 1
            node = stack[depth]
            near = far = 0.0
            for axis in range(len(centers)):
                below = boxes[node, axis, 0] - centers[axis, i]
                above = centers[axis, i] - boxes[node, axis, 1]
                near, far = max(near, below, above), max(far, -below, -above)
            start, size = spans[node, 0], spans[node, 1] - spans[node, 0]
            if near >= radius:
                continue
            if far < radius:
                count += size
            elif size > _LEAF:
                stack[depth], stack[depth + 1] = node + node, node + node + _ONE
                depth += 2
            else:
                _measure_leaf(leaves, np.uint64(start // _LEAF), centers, i, True, measured)
                for j in range(leaves.shape[2]):
                    count += measured[j] < radius
        counts[i] = count
