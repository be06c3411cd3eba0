"""Find rows that were repeated as a whole, as by a bootstrap or a table join.

A copy is its original's nearest neighbour, which reads as a sharp peak or as strong dependence.
Rounding, categories and a mass at one value also repeat rows, and those repeats are data.
"""

import math

import numpy as np

from torchitl.estimators._levels import count_ties, levels_of, merge_roundoff, regularity
from torchitl.estimators._symbols import Symbols, encode, join

_FEWEST_ORIGINALS = 8
_FEWEST_ON_A_GRID = 32
_FEW_COPIES = 10  # on average; more may be categories, and need further evidence
_HEAVY = 10  # times the mean count
_MASS = 0.05  # of the sample; a heavy row that is this common is no copy


def drop_copies(sample: np.ndarray) -> np.ndarray:
    """Keep one of each copied row of a `(d, N)` sample. A mass at one row keeps its share."""
    if not all(count_ties(np.sort(column)) for column in sample):
        return sample
    rows = _rows(sample)
    repeats = rows.counts()
    if repeats.max() == 1 or not _has_copies(sample, rows):
        return sample
    firsts = np.unique(rows.codes, return_index=True)[1]
    kept = _without_copies(repeats[repeats > 0])
    return sample.take(np.sort(np.repeat(firsts, kept)), axis=1)


def counts_without_copies(levels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`drop_copies` for the distinct values of a scalar, and how often each occurs."""
    light = ~_is_heavy(counts)
    return _without_copies(counts) if _are_copied_values(levels[light], counts[light]) else counts


def _rows(sample: np.ndarray) -> Symbols:
    return join(*(encode("x", column) for column in sample))


def _is_heavy(counts: np.ndarray) -> np.ndarray:
    """Which counts are far above the mean of the others."""
    return counts > _HEAVY * (counts.sum() - counts) / max(1, len(counts) - 1)


def _without_copies(counts: np.ndarray) -> np.ndarray:
    heavy = _is_heavy(counts)
    rare = np.mean(counts[~heavy] > 1) < _MASS  # then copying cannot account for a heavy row
    masses = heavy & (rare | (counts > _MASS * counts.sum()))
    return np.where(masses, np.rint(counts / counts[~masses].mean()).astype(np.int64), 1)


def _has_copies(sample: np.ndarray, rows: Symbols) -> bool:
    """Judged by the coordinate with the most values, away from any masses in it."""
    values = [levels_of(np.sort(column)) for column in sample]
    finest = max(range(len(sample)), key=lambda axis: len(values[axis][0]))
    levels, counts = values[finest]
    heavy = _is_heavy(counts)
    light = ~np.isin(sample[finest], levels[heavy])
    levels, counts = levels[~heavy], counts[~heavy]
    repeats = np.bincount(rows.codes[light])
    repeats = repeats[repeats > 0]
    if len(repeats) < 1.02 * len(levels):  # that coordinate all but tells the rows apart
        return _are_copied_values(levels, counts) and (counts - 1).sum() < 2 * (repeats - 1).sum()
    if len(repeats) < _FEWEST_ON_A_GRID or repeats.mean() > _FEW_COPIES or _is_heavy(repeats).any():
        return False
    # Rounding puts as many pairs in one cell of the grid as in two adjacent cells.
    return int(repeats @ (repeats - 1)) > 4 * _adjacent_pairs(sample[:, light], finest, levels)


def _adjacent_pairs(sample: np.ndarray, axis: int, levels: np.ndarray) -> int:
    """How many pairs of rows are one level apart on this axis, and otherwise equal."""
    others = _rows(np.delete(sample, axis, axis=0))
    keys = others.codes * (len(levels) + 1) + np.searchsorted(levels, sample[axis])
    cells, counts = levels_of(np.sort(keys))
    return int((counts[1:] * counts[:-1])[np.diff(cells) == 1].sum())


def _are_copied_values(levels: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the levels are too many for categories, and too irregular for a grid."""
    if len(levels) < _FEWEST_ORIGINALS or (typical := counts.mean()) > len(levels) / 4:
        return False
    if typical > _FEW_COPIES and _has_trend(counts):
        return False
    levels, counts = merge_roundoff(levels, counts)
    repeated = levels[counts > 1]  # may be a grid of their own, among values with more digits
    return not (_is_grid(levels, typical - 1) or _is_grid(repeated, 1))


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
