"""Measure how often the rows of rounded data were copied.

Rounding alone puts as many pairs of rows in one cell of the grid as in two adjacent cells. Copies
are the pairs beyond that.
"""

import math

import numpy as np
from scipy.ndimage import maximum_filter1d, minimum_filter1d

from torchitl.estimators._input.levels import find_heaps, levels_of, usual_counts

ALL_COPIES = math.inf  # as a stride: keep one of each row

_LEAST_EXCESS = 0.5  # pairs a row, beyond those that rounding explains; a bootstrap adds 1
_NEARBY_GAPS = 33
_FEWEST_KEPT = 16


def stride_on_lattice(places: np.ndarray, counts: np.ndarray) -> float:
    """The stride that undoes copying, for cells at `(d, M)` integer places."""
    # One integer a cell. It may wrap around, which an odd base survives.
    axes = (2 * int(places.max()) + 3) ** np.arange(len(places))
    keys, counts = levels_of(np.sort(np.repeat(axes @ places, counts)))
    # Dependent data lies along a diagonal, and its counts are smooth only that way.
    steps = [*axes, *(axes[0] + axes[1:]), *(axes[0] - axes[1:])]
    equal, near, far = _count_pairs(keys, counts, steps)
    return ALL_COPIES if equal > 8 * near else _stride_for_pairs(equal, near, far, counts.sum())


def stride_on_line(levels: np.ndarray, counts: np.ndarray) -> float:
    """The stride that undoes copying, for the levels of a grid that has empty cells."""
    size = int(counts.sum())
    if counts @ counts - size < _LEAST_EXCESS * size:  # spares finely rounded data the search
        return 1
    gaps = np.diff(levels)
    # The narrowest gap nearby is one cell. The maximum keeps the edge where bfloat16's doubles.
    widths = maximum_filter1d(minimum_filter1d(gaps, _NEARBY_GAPS), _NEARBY_GAPS)
    cells = np.rint(np.minimum(gaps / widths, 3)).astype(np.int64)
    pairs = _count_pairs(np.append(0, cells.cumsum()), counts, [1])
    stride = _stride_for_pairs(*pairs, size)
    # Heaps on a coarser grid are rounding too.
    return stride if stride > 1 and find_heaps(levels, counts, usual_counts(counts)) is None else 1


def _count_pairs(keys: np.ndarray, counts: np.ndarray, steps: list[int]) -> tuple[int, int, int]:
    """Ordered pairs of rows 0, 1 and 2 steps apart, by the step with most. The keys are sorted."""

    def pairs_with(moved: np.ndarray) -> int:
        found = np.minimum(np.searchsorted(keys, moved), len(keys) - 1)
        return int(counts @ (counts[found] * (keys[found] == moved)))

    near, step = max((pairs_with(keys + step), step) for step in steps)
    return int(counts @ (counts - 1)), near, pairs_with(keys + step + step)


def _stride_for_pairs(equal: int, near: int, far: int, size: int) -> float:
    """1 unless the equal pairs exceed what rounding, chance and the density's shape explain."""
    excess = equal - near
    # A narrow density or an edge also falls off from one step to two. Copies do not.
    if excess < max(_LEAST_EXCESS * size, 5 * math.sqrt(3 * near), 2 * (near - far)):
        return 1
    # Counts vary 1 + excess / size times as much as chance. A stride that long would leave some
    # copies where cells are nearly empty.
    return min(1.25 * (1 + excess / size), size / _FEWEST_KEPT)
