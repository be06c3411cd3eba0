"""Spreading and gathering on a line. See `grid`.

All points in the gap between two nodes have the same window, and their factors are polynomials in
their place. So in a crowded cell they spread as one, by the sums of its powers, and gather from
one polynomial.
"""

import numpy as np

from torchitl._core.jit import jit_helper, jit_reordered
from torchitl._core.thresholds import CROWDED_POINTS_PER_GAP
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.series.grid import factors_at, window
from torchitl.kernels.numba.simd.lane_math import fma, full_row, row_sum
from torchitl.kernels.numba.simd.lane_memory import add_row, aligned_zeros, load_row
from torchitl.kernels.numba.simd.lanes import FLOAT64_LANES


@jit_reordered
def spread(
    cells: Array, places: Array, weights: Array | None, profile: Array, terms: Array, grid: Array
) -> None:
    """Add each point's weight to its window."""
    size = profile.shape[2]
    ranks, crowded = _rank_crowded(cells, len(grid), size)
    powers = aligned_zeros((crowded + 1, size, terms.ndim), grid)
    for i in range(len(cells)):
        first, fraction = window(places[i, 0], size)
        rank, weight = ranks[cells[i]], 1.0 if weights is None else np.float64(weights[i])
        if rank:
            for term in range(terms.ndim):
                powers[rank, np.uint64(first), term] += weight
                weight *= fraction
        else:
            for node in range(0, size, FLOAT64_LANES):
                factors = factors_at(profile, terms, 0, node, fraction)
                add_row(grid, (cells[i], 0, first + node), factors * weight)
    for cell in range(len(grid)):
        for first in range(size if ranks[cell] else 0):
            for node in range(0, size, FLOAT64_LANES):
                total = full_row(grid, 0)
                for term in range(terms.ndim):
                    factors = load_row(profile, (0, term, node))
                    total = fma(factors, powers[ranks[cell], first, term], total)
                add_row(grid, (cell, 0, first + node), total)


@jit_reordered
def gather(
    cells: Array,
    places: Array,
    own: Array | None,
    profile: Array,
    terms: Array,
    field: Array,
    scale: float,
    zeroth: Array,
    first: Array,
    second: Array,
) -> None:
    """Write the points' moments, less their `own` weights."""
    size, moments = profile.shape[2], 1 + first.shape[1] + second.shape[1]
    ranks, crowded = _rank_crowded(cells, len(field), size)
    polynomials = aligned_zeros((crowded + 1, size, moments, terms.ndim), field)
    for cell in range(len(field)):
        for start in range(size if ranks[cell] else 0):
            for moment in range(moments):
                for term in range(terms.ndim):
                    total = full_row(field, 0)
                    for node in range(0, size, FLOAT64_LANES):
                        values = load_row(field, (cell, 0, start + node))
                        total = fma(values, load_row(profile, (moment, term, node)), total)
                    polynomials[ranks[cell], start, moment, term] = row_sum(total)
    for i in range(len(cells)):
        start, fraction = window(places[i, 0], size)
        rank = ranks[cells[i]]
        for moment in range(3):
            if moment == moments:
                break
            if rank:
                value = 0.0
                for term in range(terms.ndim - 1, -1, -1):
                    value = value * fraction + polynomials[rank, np.uint64(start), moment, term]
            else:
                total = full_row(field, 0)
                for node in range(0, size, FLOAT64_LANES):
                    factors = factors_at(profile, terms, moment, node, fraction)
                    total = fma(load_row(field, (cells[i], 0, start + node)), factors, total)
                value = row_sum(total)
            if moment == 0:
                zeroth[i] = value * scale if own is None else value * scale - own[i]
            elif moment == 1:
                first[i, 0] = value * scale
            else:
                second[i, 0] = value * scale


@jit_helper
def _rank_crowded(cells: Array, count: int, gaps: int) -> tuple[Array, int]:
    """Number the crowded cells from 1, and give the others 0. A sample of the points tells."""
    ranks, crowded = aligned_zeros((count,), cells), 0
    for i in range(0, len(cells), CROWDED_POINTS_PER_GAP):
        ranks[cells[i]] += 1
    for cell in range(count):
        crowded += ranks[cell] >= gaps
        ranks[cell] = crowded if ranks[cell] >= gaps else 0
    return ranks, crowded
