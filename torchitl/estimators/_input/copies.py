"""Find rows that were repeated as a whole, as by a bootstrap or a table join.

A copy is its original's nearest neighbour, which reads as a sharp peak or as strong dependence.
Rounding, categories and a mass at one value also repeat rows, and those repeats are data.

Off a grid every repeat is a copy. On one, it is unknown which rows are, so the sample is thinned
evenly, which keeps its distribution. A stride says how far: 1 keeps every row.
"""

import math

import numpy as np

from torchitl.estimators._input.excess import ALL_COPIES, stride_on_lattice, stride_on_line
from torchitl.estimators._input.levels import count_ties, merge_roundoff, regularity
from torchitl.estimators._input.symbols import encode, join

_FEWEST_ORIGINALS = 8
_FEWEST_ON_A_GRID = 32
_FEW_COPIES = 10  # on average; more may be categories, and need further evidence
_HEAVY = 10  # times the mean count
_MASS = 0.05  # of the sample; a heavy row that is this common is no copy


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
    counts[order] = _thin(counts[order], stride)
    extremes = [cells.argmin(axis=1), cells.argmax(axis=1)]  # no coordinate may become constant
    counts[extremes] = np.maximum(counts[extremes], 1)
    return sample.take(np.sort(np.repeat(firsts, counts)), axis=1)


def drop_copied_values(levels: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`drop_copies` for the distinct values of a scalar, and how often each occurs."""
    light = ~_is_heavy(counts)
    if (stride := _stride_of_values(levels[light], counts[light])) == 1:
        return levels, counts
    counts = _thin(counts, stride)
    return levels[counts > 0], counts[counts > 0]


def _thin(counts: np.ndarray, stride: float) -> np.ndarray:
    """The counts that are left when one in `stride` of the sorted rows is kept."""
    if stride != ALL_COPIES:
        return np.diff((counts.cumsum() / stride).astype(np.int64), prepend=0)
    heavy = _is_heavy(counts)
    rare = np.mean(counts[~heavy] > 1) < _MASS  # then copying cannot account for a heavy row
    masses = heavy & (rare | (counts > _MASS * counts.sum()))
    return np.where(masses, np.rint(counts / counts[~masses].mean()).astype(np.int64), 1)


def _is_heavy(counts: np.ndarray) -> np.ndarray:
    """Which counts are far above the mean of the others."""
    return counts > _HEAVY * (counts.sum() - counts) / max(1, len(counts) - 1)


def _is_sparse(counts: np.ndarray) -> bool:
    """Whether a grid's cells are many and hold few rows. In fuller ones, copies do little harm."""
    return len(counts) >= _FEWEST_ON_A_GRID and counts.sum() <= _FEW_COPIES * len(counts)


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
    if not _is_sparse(counts) or _is_heavy(counts).any():
        return 1
    lattice = np.stack([_merged_places(levels)[places[inside]] for levels, places in grids])
    return stride_on_lattice(lattice, counts)


def _merged_places(levels: np.ndarray) -> np.ndarray:
    """Each level's place, where those that differ only by rounding error have the same."""
    _, sizes = merge_roundoff(levels, np.ones(len(levels), np.int64))
    return np.repeat(np.arange(len(sizes)), sizes)


def _stride_of_values(levels: np.ndarray, counts: np.ndarray) -> float:
    if len(levels) < _FEWEST_ORIGINALS or (typical := counts.mean()) > len(levels) / 4:
        return 1  # these may be categories
    if typical > _FEW_COPIES and _has_trend(counts):
        return 1
    levels, counts = merge_roundoff(levels, counts)
    repeated = levels[counts > 1]  # may be a grid of their own, among values with more digits
    if not (_is_grid(levels, typical - 1) or _is_grid(repeated, 1)):
        return ALL_COPIES
    return stride_on_line(levels, counts) if _is_sparse(counts) else 1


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
