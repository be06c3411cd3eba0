"""Find rows that were repeated as a whole, as by a bootstrap or a table join.

A copy is its original's nearest neighbour, which reads as a sharp peak or as strong dependence.
Rounding, categories and a mass at one value also repeat rows, and those repeats are data.

Off a grid every repeat is a copy. On a grid, rounding alone puts as many pairs of rows in one cell
as in two adjacent cells, and copies are the pairs beyond that. Which rows those are is unknown, so
the sample is thinned evenly, which keeps its distribution. A stride says how far: 1 keeps all rows.
"""

import math

import numpy as np
from scipy.ndimage import grey_opening

from torchitl.estimators._levels import (
    count_ties,
    find_heaps,
    levels_of,
    merge_roundoff,
    regularity,
    usual_counts,
)
from torchitl.estimators._symbols import encode, join

_FEWEST_ORIGINALS = 8
_FEWEST_ON_A_GRID = 32
_FEW_COPIES = 10  # on average; more may be categories, and need further evidence
_HEAVY = 10  # times the mean count
_MASS = 0.05  # of the sample; a heavy row that is this common is no copy
_NEARBY_GAPS = 33
_LEAST_EXCESS = 0.5  # equal rows a row, beyond those that rounding explains; a bootstrap adds 1
_ALL = math.inf  # as a stride: keep one of each row


def drop_copies(sample: np.ndarray) -> np.ndarray:
    """A `(d, N)` sample without its copied rows. A mass at one row keeps its share."""
    if not all(count_ties(np.sort(column)) for column in sample):
        return sample
    rows = join(*(encode("x", column) for column in sample))
    counts = rows.counts()
    if counts.max() == 1:
        return sample
    firsts = np.empty(rows.size, np.int64)
    firsts[rows.codes[::-1]] = np.arange(len(rows.codes))[::-1]
    firsts, counts = firsts[counts > 0], counts[counts > 0]
    cells = sample.take(firsts, axis=1)
    if (stride := _stride_of_rows(cells, counts)) == 1:
        return sample
    order = np.lexsort(cells)
    return sample.take(np.sort(np.repeat(firsts[order], _thin(counts[order], stride))), axis=1)


def drop_copied_values(levels: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`drop_copies` for the distinct values of a scalar, and how often each occurs."""
    light = ~_is_heavy(counts)
    if (stride := _stride_of_values(levels[light], counts[light])) == 1:
        return levels, counts
    counts = _thin(counts, stride)
    return levels[counts > 0], counts[counts > 0]


def _thin(counts: np.ndarray, stride: float) -> np.ndarray:
    """The counts that are left when one in `stride` of the sorted rows is kept."""
    if stride != _ALL:
        return np.diff((counts.cumsum() / stride).astype(np.int64), prepend=0)
    heavy = _is_heavy(counts)
    rare = np.mean(counts[~heavy] > 1) < _MASS  # then copying cannot account for a heavy row
    masses = heavy & (rare | (counts > _MASS * counts.sum()))
    return np.where(masses, np.rint(counts / counts[~masses].mean()).astype(np.int64), 1)


def _is_heavy(counts: np.ndarray) -> np.ndarray:
    """Which counts are far above the mean of the others."""
    return counts > _HEAVY * (counts.sum() - counts) / max(1, len(counts) - 1)


def _stride_of_rows(cells: np.ndarray, counts: np.ndarray) -> float:
    """Judged by the coordinate with the most values, away from any masses in it."""
    grids = [np.unique(column, return_inverse=True) for column in cells]
    grids.sort(key=lambda grid: -len(grid[0]))
    levels, places = grids[0]
    totals = np.bincount(places, counts).astype(np.int64)
    light = ~_is_heavy(totals)
    inside = light[places]
    levels, totals, counts = levels[light], totals[light], counts[inside]
    if len(counts) < 1.02 * len(levels):  # that coordinate all but tells the rows apart
        whole_rows = (totals - 1).sum() < 2 * (counts - 1).sum()
        return _stride_of_values(levels, totals) if whole_rows else 1
    if len(counts) < _FEWEST_ON_A_GRID or counts.mean() > _FEW_COPIES or _is_heavy(counts).any():
        return 1
    lattice = np.stack([_merged_places(levels)[places[inside]] for levels, places in grids])
    return _stride_on_lattice(lattice, counts)


def _merged_places(levels: np.ndarray) -> np.ndarray:
    """Each level's place, where those that differ only by rounding error have the same."""
    _, sizes = merge_roundoff(levels, np.ones(len(levels), np.int64))
    return np.repeat(np.arange(len(sizes)), sizes)


def _stride_on_lattice(places: np.ndarray, counts: np.ndarray) -> float:
    # One integer a cell. It may wrap around, which an odd base survives.
    axes = (int(places.max()) + 3 | 1) ** np.arange(len(places))
    keys, counts = levels_of(np.sort(np.repeat(axes @ places, counts)))
    # Dependent data lies along a diagonal, and its counts are smooth only that way.
    steps = [*axes, *(axes[0] + axes[1:]), *(axes[0] - axes[1:])]
    equal, near, far = _count_pairs(keys, counts, steps)
    return _ALL if equal > 8 * near else _stride_for_pairs(equal, near, far, counts.sum())


def _stride_of_values(levels: np.ndarray, counts: np.ndarray) -> float:
    if len(levels) < _FEWEST_ORIGINALS or (typical := counts.mean()) > len(levels) / 4:
        return 1  # these may be categories
    if typical > _FEW_COPIES and _has_trend(counts):
        return 1
    levels, counts = merge_roundoff(levels, counts)
    repeated = levels[counts > 1]  # may be a grid of their own, among values with more digits
    if not (_is_grid(levels, typical - 1) or _is_grid(repeated, 1)):
        return _ALL
    return _stride_on_line(levels, counts)


def _stride_on_line(levels: np.ndarray, counts: np.ndarray) -> float:
    if len(levels) < _FEWEST_ON_A_GRID or counts.mean() > _FEW_COPIES:
        return 1
    gaps = np.diff(levels)
    # The narrowest gap nearby is one cell. An opening follows a cell that doubles, as bfloat16's.
    cells = np.rint(np.minimum(gaps / grey_opening(gaps, _NEARBY_GAPS), 3)).astype(np.int64)
    pairs = _count_pairs(np.append(0, cells.cumsum()), counts, [1])
    stride = _stride_for_pairs(*pairs, counts.sum())
    # Heaps on a coarser grid are rounding too.
    return stride if stride > 1 and find_heaps(levels, counts, usual_counts(counts)) is None else 1


def _count_pairs(keys: np.ndarray, counts: np.ndarray, steps: list[int]) -> tuple[int, int, int]:
    """Ordered pairs of rows 0, 1 and 2 steps apart, by the step with most. The keys are sorted."""

    def apart(step: int) -> int:
        found = np.minimum(np.searchsorted(keys, keys + step), len(keys) - 1)
        return int(counts @ (counts[found] * (keys[found] == keys + step)))

    near, step = max((apart(step), step) for step in steps)
    return int(counts @ (counts - 1)), near, apart(2 * step)


def _stride_for_pairs(equal: int, near: int, far: int, size: int) -> float:
    """1 unless the equal pairs exceed what rounding, chance and the density's shape explain."""
    excess = equal - near
    # A narrow density or an edge also falls off from one step to two. Copies do not.
    if excess < max(_LEAST_EXCESS * size, 5 * math.sqrt(3 * near), 2 * (near - far)):
        return 1
    # Counts vary 1 + excess / size times as much as chance. A stride that long would leave some
    # copies where cells are nearly empty.
    return 1.25 * (1 + excess / size)


def _is_grid(levels: np.ndarray, ties: float) -> bool:
    """A grid with more ties a level is fuller, and so must be more regular."""
    if len(gaps := np.diff(levels)) < 4:
        return False
    luck = 0.01 + 1 / len(gaps)
    warped = regularity(gaps, tolerance=0.2) > 0.5  # as logarithms of rounded values are
    return warped or regularity(gaps) > luck + 0.15 * min(1.0, ties)


def _has_trend(counts: np.ndarray) -> bool:
    """Whether the counts depend on the value, so that dropping them would change its density."""
    excess = counts - counts.mean()
    return bool(np.abs(excess.cumsum()).max() > 2 * math.sqrt(excess @ excess))
