"""Make real data fit for estimators that assume a density, under which no two values are equal.

Equal values have two causes. Rounding merges values that differed, so they are spread over the
data's resolution again. Resampling repeats whole rows, so the copies are dropped.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from torchitl.estimators._arguments import generator, whole
from torchitl.estimators._symbols import encode, join

_NEARBY_GAPS = 8  # on each side of a value, to judge the resolution there
_ROUNDOFF_JUMP = 500  # gaps this much smaller than all others are errors of arithmetic
_FEWEST_ORIGINALS = 32  # with fewer distinct rows, copies cannot be told from categories
_MOST_COPIES = 10  # on average; more suggests categories


def count_ties(ordered: np.ndarray) -> int:
    """How many values of a sorted array equal the one before."""
    return int(np.count_nonzero(ordered[1:] == ordered[:-1]))


def levels_of(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of a sorted array, and how often each occurs."""
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
    return ordered[starts[:-1]], np.diff(starts)


def exact_offset(ordered: np.ndarray) -> float:
    """A shift that frees digits where values are far from 0, and never rounds any away."""
    lowest, highest = float(ordered[0]), float(ordered[-1])
    return lowest if highest - lowest <= min(abs(lowest), abs(highest)) else 0.0


def sorted_without_ties(column: np.ndarray, seed: int) -> np.ndarray:
    """The order statistics of a column, which may come back shifted. A constant stays as it is."""
    whole(seed, "seed", least=0)
    ordered = np.sort(column)
    if not count_ties(ordered) or ordered[0] == ordered[-1]:
        return ordered
    levels, counts = levels_of(ordered)
    if _are_copied_values(levels, counts):
        return levels
    spread = _spread(levels, counts, generator(seed))
    spread.sort()
    return spread


def spread_ties(column: np.ndarray, seed: int, stream: int) -> np.ndarray:
    """Move tied values at random within their resolution. The column may come back shifted."""
    order = np.argsort(column)
    spread = np.empty_like(column)
    spread[order] = _spread(*levels_of(column[order]), generator(seed, stream))
    return spread


def drop_copies(sample: np.ndarray) -> np.ndarray:
    """Keep one of each row that was repeated as a whole, as by a bootstrap or a table join."""
    if not all(count_ties(np.sort(column)) for column in sample):
        return sample
    rows = join(*(encode(column, "x") for column in sample))
    repeats = rows.counts()
    repeats = repeats[repeats > 0]
    if len(repeats) == len(rows.codes) or not _are_few_repeats(repeats):
        return sample
    values = [levels_of(np.sort(column)) for column in sample]
    finest = max(range(len(sample)), key=lambda axis: len(values[axis][0]))
    levels, counts = values[finest]
    if len(repeats) < 1.02 * len(levels):  # one coordinate all but tells the rows apart
        copied = _are_copied_values(levels, counts) and (counts - 1).sum() < 2 * (repeats - 1).sum()
    else:  # rounding puts as many pairs in one cell of the grid as in two adjacent cells
        copied = repeats @ (repeats - 1) > 4 * _adjacent_pairs(sample, finest, levels)
    if not copied:
        return sample
    return sample.take(np.sort(np.unique(rows.codes, return_index=True)[1]), axis=1)


def _adjacent_pairs(sample: np.ndarray, axis: int, levels: np.ndarray) -> int:
    """How many pairs of rows are one level apart on this axis, and otherwise equal."""
    others = join(*(encode(column, "x") for column in np.delete(sample, axis, axis=0)))
    keys = others.codes * (len(levels) + 1) + np.searchsorted(levels, sample[axis])
    cells, counts = levels_of(np.sort(keys))
    return int((counts[1:] * counts[:-1])[np.diff(cells) == 1].sum())


def _are_few_repeats(counts: np.ndarray) -> bool:
    """Whether there are many originals, each repeated a few times and none far more often."""
    typical = counts.mean()
    few = typical <= _MOST_COPIES and counts.max() <= _MOST_COPIES * typical
    return len(counts) >= _FEWEST_ORIGINALS and bool(few)


def _are_copied_values(levels: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the levels are too irregular to be a grid that rounding could have tied them on."""
    if not _are_few_repeats(counts):
        return False
    ties = min(1.0, counts.sum() / len(levels) - 1)
    return _regularity(np.diff(_merge_roundoff(levels, counts)[0])) < 0.01 + 0.15 * ties


def _regularity(gaps: np.ndarray) -> float:
    """The share of gaps that equal the next: 0.005 for continuous data, and 1 for a full grid."""
    return np.count_nonzero(np.abs(np.diff(gaps)) < 0.01 * gaps[1:]) / len(gaps)


def _merge_roundoff(levels: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join levels like 0.1 + 0.2 and 0.3, which arithmetic on rounded data leaves behind."""
    gaps = np.diff(levels)
    # A jump with only a few gaps above it sets off clusters or outliers, not the levels of a grid.
    sizes = np.sort(gaps)[: -max(3, len(gaps) // 16)]
    jumps = np.flatnonzero(sizes[1:] / _ROUNDOFF_JUMP > sizes[:-1])
    if not jumps.size:
        return levels, counts
    starts = np.flatnonzero(np.concatenate([[True], gaps > sizes[jumps[-1]]]))
    return levels[starts], np.add.reduceat(counts, starts)


def _spread(levels: np.ndarray, counts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Draw `counts` values around each level, uniformly over the resolution there."""
    levels, counts = _merge_roundoff(levels - exact_offset(levels), counts)
    gaps, tied = np.diff(levels), np.flatnonzero(counts > 1)
    moved = np.arange(len(levels)) if _regularity(gaps) > 0.15 else tied
    # A local median follows a resolution that varies, as that of bfloat16 does.
    nearby = sliding_window_view(np.pad(gaps, _NEARBY_GAPS, "symmetric"), 2 * _NEARBY_GAPS)
    widths = np.zeros(len(levels))
    widths[moved] = np.sort(nearby[moved])[:, _NEARBY_GAPS - 1]
    # Tied levels must not run into each other, or information would be lost.
    room = np.diff(levels[tied], prepend=-np.inf, append=np.inf)
    widths[tied] = np.minimum(widths[tied], np.minimum(room[:-1], room[1:]))
    values = random.random(counts.sum())
    values *= np.repeat(widths, counts)
    values += np.repeat(levels - widths / 2, counts)
    return values
