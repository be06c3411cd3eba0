"""The distinct values of a coordinate, and the grid that they lie on."""

import numpy as np
from scipy.ndimage import rank_filter

FEWEST_HEAPS = 6
_ROUNDOFF_JUMP = 500  # gaps this much smaller than all others are errors of arithmetic


def count_ties(ordered: np.ndarray) -> int:
    """How many values of a sorted array equal the one before."""
    return int(np.count_nonzero(ordered[1:] == ordered[:-1]))


def levels_of(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of a sorted array, and how often each occurs."""
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
    return ordered[starts[:-1]], np.diff(starts)


def merge_roundoff(levels: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join levels like 0.1 + 0.2 and 0.3, which arithmetic on rounded data leaves behind."""
    gaps = np.diff(levels)
    # A jump with only a few gaps above it sets off clusters or outliers, not the levels of a grid.
    sizes = np.sort(gaps)[: -max(3, len(gaps) // 16)]
    jumps = np.flatnonzero(sizes[1:] / _ROUNDOFF_JUMP > sizes[:-1])
    if not jumps.size:
        return levels, counts
    starts = np.flatnonzero(np.concatenate([[True], gaps > sizes[jumps[-1]]]))
    return levels[starts], np.add.reduceat(counts, starts)


def regularity(gaps: np.ndarray, tolerance: float = 0.01) -> float:
    """The share of gaps that equal the next: 1 on a full grid, `tolerance / 2` off any grid."""
    return np.count_nonzero(np.abs(np.diff(gaps)) < tolerance * gaps[1:]) / len(gaps)


def find_heaps(levels: np.ndarray, counts: np.ndarray, background: np.ndarray) -> np.ndarray | None:
    """The levels of a wider grid that some of the values were rounded to, if there is one."""
    for factor in (3, 8):  # among many levels, chance alone makes low heaps
        heaps = counts > factor * background + 1
        if heaps.sum() >= FEWEST_HEAPS and regularity(np.diff(levels[heaps])) > 0.5:
            return heaps
    return None


def usual_counts(counts: np.ndarray) -> np.ndarray:
    """The usual count near each level, which heaps on up to half the levels do not raise."""
    return rank_filter(counts, 3, size=9, mode="mirror")
