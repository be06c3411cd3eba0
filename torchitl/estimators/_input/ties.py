"""Make real data fit for estimators that assume a density, under which no two values are equal.

Rounding merges values that differed, so they are spread over the data's resolution again. Rows that
were repeated as a whole are left to `_copies`.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from torchitl.estimators._input.arguments import generator
from torchitl.estimators._input.copies import drop_copied_values
from torchitl.estimators._input.levels import (
    FEWEST_HEAPS,
    count_ties,
    find_heaps,
    levels_of,
    merge_roundoff,
    regularity,
    usual_counts,
)

_NEARBY_GAPS = 8  # on each side of a value, to judge the resolution there
_ON_GRID = 0.15  # the least regularity of rounded data


def exact_offset(values: np.ndarray) -> float:
    """A shift that frees digits where values are far from 0, and never rounds any away."""
    lowest, highest = float(values.min()), float(values.max())
    return lowest if highest - lowest <= min(abs(lowest), abs(highest)) else 0.0


def sorted_without_ties(column: np.ndarray, seed: int) -> np.ndarray:
    """The order statistics of a column, which may come back shifted. A constant stays as it is."""
    ordered = np.sort(column)
    if not count_ties(ordered) or ordered[0] == ordered[-1]:
        return ordered
    levels, counts = drop_copied_values(*levels_of(ordered))
    if counts.max() == 1:
        return levels
    spread = _spread(levels - exact_offset(levels), counts, generator(seed))
    spread.sort()
    return spread


def spread_ties(column: np.ndarray, seed: int, stream: int) -> np.ndarray:
    """Move tied values at random within their resolution. The column may come back shifted."""
    return _spread_unsorted(column - exact_offset(column), generator(seed, stream))


def pool(x: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
    """Two `(d, ·)` samples as one. Where one is rounded more coarsely, that is undone first.

    Otherwise the grid alone would tell the samples apart. The result may be shifted.
    """
    pooled = np.concatenate([x, y], axis=1)
    for axis, column in enumerate(pooled):
        column -= exact_offset(column)
        parts = np.split(column, [x.shape[1]])
        grids = [merge_roundoff(*levels_of(np.sort(part))) for part in parts]
        coarse, fine = sorted(grids, key=lambda grid: len(grid[0]))
        if not _is_coarser(*coarse, fine[0]):
            continue
        # A mass that both have must stay one point.
        masses = fine[0][fine[1] > np.maximum(10 * usual_counts(fine[1]), fine[1].sum() / 50)]
        random = generator(seed, len(pooled) + 1 + axis)
        for part in parts:
            part[:] = np.where(np.isin(part, masses), part, _spread_unsorted(part, random))
    return pooled


def _is_coarser(levels: np.ndarray, counts: np.ndarray, others: np.ndarray) -> bool:
    """Whether the levels are a grid with ties, and there are many other values between them."""
    if len(levels) < FEWEST_HEAPS or counts.max() == 1:
        return False
    between = int(np.count_nonzero((levels[0] <= others) & (others <= levels[-1])))
    return between > 1.5 * len(levels) and regularity(np.diff(levels)) > _ON_GRID


def _spread_unsorted(column: np.ndarray, random: np.random.Generator) -> np.ndarray:
    order = np.argsort(column)
    spread = np.empty_like(column)
    spread[order] = _spread(*levels_of(column[order]), random)
    return spread


def _spread(levels: np.ndarray, counts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Draw `counts` values around each level, uniformly over the resolution there."""
    levels, counts = merge_roundoff(levels, counts)
    widths = np.repeat(_resolution(levels, counts), counts)
    values = random.random(len(widths)) - 0.5
    background = usual_counts(counts)
    if (heaps := find_heaps(levels, counts, background)) is not None:
        heaped = np.repeat(heaps, counts)
        wide = np.repeat(_resolution(levels[heaps], counts[heaps]), counts[heaps])
        usual = np.repeat((background / counts)[heaps], counts[heaps])
        widths[heaped] = np.where(random.random(len(wide)) < usual, widths[heaped], wide)
    values *= widths
    values += np.repeat(levels, counts)
    return values


def _resolution(levels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The width that each level stands for. Off a grid, only tied levels have one."""
    gaps, tied = np.diff(levels), np.flatnonzero(counts > 1)
    moved = np.arange(len(levels)) if regularity(gaps) > _ON_GRID else tied
    # A local median follows a resolution that varies, as that of bfloat16 does.
    nearby = sliding_window_view(np.pad(gaps, _NEARBY_GAPS, "symmetric"), 2 * _NEARBY_GAPS)
    widths = np.zeros(len(levels))
    widths[moved] = np.sort(nearby[moved])[:, _NEARBY_GAPS - 1]
    # Tied levels must not run into each other, or information would be lost.
    room = np.diff(levels[tied], prepend=-np.inf, append=np.inf)
    widths[tied] = np.minimum(widths[tied], np.minimum(room[:-1], room[1:]))
    return widths
