"""The coarse series for float32 scalars that a caller has sorted anyway.

Order replaces `grid`'s hash table. The points in the gap between two nodes are one run, which
spreads by the sums of its powers, and gathers from one polynomial. An empty stretch of the line is
cut to one window, so outliers cost no more than other points.

Under a wide kernel the total is near its maximum, and what it lacks is all that counts. A second
grid, midway between the nodes of the first, then cancels the rule's aliasing. The second moment
always needs it.
"""

import math

import numpy as np
import torch

from torchitl._core.jit import jit_helper, jit_reordered
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.series.series import window_profile
from torchitl.kernels.numba.simd.lane_math import fma, full_row
from torchitl.kernels.numba.simd.lane_memory import (
    SQUARE,
    add_row,
    aligned_zeros,
    evaluate_polynomials,
    load_half_row,
    load_row,
)
from torchitl.kernels.numba.simd.lanes import FLOAT64_LANES
from torchitl.kernels.operations.sums import NEAR_ONE
from torchitl.kernels.quadrature import COARSE

_WINDOW, _SPACING, _NORMALISER = COARSE.window, COARSE.spacing, COARSE.normaliser
_PROFILES = np.array([window_profile(COARSE, shift)[0] for shift in (0.0, 0.5)])
_TERMS = _PROFILES.shape[2]  # 8, which the inner loops write out
# (grid, moment, power, node) and (grid, node, power). torch's memory starts on a cache line.
_SPREADING, _GATHERING = (
    torch.tensor(each.copy(), device="cpu").numpy()
    for each in (_PROFILES[:, ::2], _NORMALISER * _PROFILES[:, 1].mT)
)

_ONE_GRID_UP_TO = math.exp(NEAR_ONE)  # of the mean kernel
LEAST_DEFICIT = 1e-3  # of the mean kernel from 1, of which two grids still give six digits

_REACH = 1024  # gaps this near the median's are found in a table, and others by bisection
_STRIDE = 16  # points that are passed over at once, if no run starts among them
_BLOCK = 512  # points that gather together


def sorted_line_sums(
    points: Array, ordered: Array, weights: Array | None, sigmas: Array, first: Array, second: Array
) -> Array:
    """Return each set's `Σ_ij w_i w_j K_ij`. Write that sum times t_ij², and the first moments.

    Arrays are (sets, N), but `sigmas` is (sets, 1), and `second` (sets,). Either moment may have no
    entries. `ordered` holds the sorted points, and the weights are in that order, with a sum of 1.
    A set that is not finite gets NaN.
    """
    totals, runs = np.empty(len(points)), np.empty(points.shape[1] + 1, np.uint32)
    _sum_sets(points, ordered, weights, sigmas, _SPREADING, _GATHERING, runs, totals, first, second)
    return totals


@jit_reordered
def _sum_sets(
    points: Array,
    ordered: Array,
    weights: Array | None,
    sigmas: Array,
    spreading: Array,
    gathering: Array,
    runs: Array,
    totals: Array,
    first: Array,
    second: Array,
) -> None:
    index = aligned_zeros((2 * _REACH,), runs)
    slots, places = aligned_zeros((_BLOCK,), runs), aligned_zeros((_BLOCK,), points)
    mass = np.float64(points.shape[1]) if weights is None else 1.0
    most_for_one_grid = 0.0 if len(second) else _ONE_GRID_UP_TO * mass * mass
    for s in range(len(points)):
        row, rate = ordered[s], _gaps_per_unit(sigmas[s, 0])
        if not abs(row[0] * rate) + abs(row[-1] * rate) < np.inf:
            totals[s] = np.nan
            continue
        count = _find_runs(row, rate, runs)
        gaps, nodes = aligned_zeros((count,), totals), aligned_zeros((count,), runs)
        last = np.int64(0)
        for run in range(count):
            gaps[run] = np.floor(row[runs[run]] * rate)
            step = gaps[run] - gaps[run - (run > 0)]
            nodes[run] = last = last + np.int64(step if step < _WINDOW else _WINDOW)

        polynomials = aligned_zeros((count * (first.shape[1] > 0), _TERMS), points)
        squares, products, grids = 0.0, 0.0, 0
        while grids == 0 or (grids == 1 and _NORMALISER * squares > most_for_one_grid):
            # The second row, if any, is spread with the second moment's factor.
            grid = aligned_zeros((1 + (len(second) > 0), last + _WINDOW), totals)
            for run in range(count):
                powers = _power_sums(row, weights, s, runs[run], runs[run + 1], rate, gaps[run])
                for k in range(len(grid)):
                    for node in range(0, _WINDOW, FLOAT64_LANES):
                        total = full_row(grid, 0)
                        for term in range(_TERMS):
                            profile = load_row(spreading, (grids, k, term, node))
                            total = fma(profile, powers[term], total)
                        add_row(grid, (k, nodes[run] + node), total)
            for node in range(grid.shape[1]):
                squares += grid[0, node] * grid[0, node]
                products += grid[0, node] * grid[len(grid) - 1, node]
            _add_polynomials(grid[0], nodes, gathering[grids], polynomials)
            grids += 1
        totals[s] = _NORMALISER * squares / grids
        if len(second):
            second[s] = _NORMALISER * products / grids

        if first.shape[1]:
            middle = np.floor(row[len(row) // 2] * rate)
            _gather(
                points[s], rate, gaps, middle, index, slots, places, polynomials, grids, first[s]
            )


@jit_helper
def _gaps_per_unit(sigma: float) -> float:
    """Cut to 29 bits, so that its product with a float32 is exact however far out that lies."""
    bits = np.float64(0.5 / (_SPACING * sigma)).view(np.int64)
    return np.int64(bits >> 24 << 24).view(np.float64)


@jit_helper
def _find_runs(ordered: Array, rate: float, runs: Array) -> int:
    """Write where each run starts and the last one ends, and return their number."""
    count, previous = 0, np.nan
    for start in range(0, len(ordered), _STRIDE):
        end = start + _STRIDE if start + _STRIDE < len(ordered) else len(ordered)
        if np.floor(ordered[np.uint64(end - 1)] * rate) != previous:
            for i in range(np.uint64(start), np.uint64(end)):  # no branch, as none can be foreseen
                gap = np.floor(ordered[i] * rate)
                runs[np.uint64(count)] = i
                count, previous = count + (gap != previous), gap
    runs[count] = len(ordered)
    return count


@jit_helper
def _power_sums(
    ordered: Array, weights: Array | None, s: int, start: int, end: int, rate: float, gap: float
) -> tuple[float, ...]:
    """Of the places of a run's points within their gap, from -1/2 to 1/2."""
    p0 = p1 = p2 = p3 = p4 = p5 = p6 = p7 = 0.0
    for i in range(np.uint64(start), np.uint64(end)):
        x = _place(ordered[i] * rate, gap)
        even = 1.0 if weights is None else np.float64(weights[s, i])
        odd, x2 = even * x, x * x
        x4 = x2 * x2
        x6 = x4 * x2
        p0, p2, p4, p6 = p0 + even, p2 + even * x2, p4 + even * x4, p6 + even * x6
        p1, p3, p5, p7 = p1 + odd, p3 + odd * x2, p5 + odd * x4, p7 + odd * x6
    return p0, p1, p2, p3, p4, p5, p6, p7


@jit_helper
def _place(position: float, gap: float) -> float:
    """The `abs` keeps the compiler from adding the 1/2 to a gap that is too large to hold it."""
    return abs(position - gap) - 0.5


@jit_helper
def _add_polynomials(grid: Array, nodes: Array, gathering: Array, polynomials: Array) -> None:
    """Of the first moment in each run's gap, (run, power)."""
    for run in range(len(polynomials)):
        for term in range(0, _TERMS, FLOAT64_LANES // 2):
            total = load_half_row(gathering, (0, term)) * grid[nodes[run]]
            for node in range(1, _WINDOW):
                value = grid[np.uint64(nodes[run] + node)]
                total = fma(load_half_row(gathering, (node, term)), value, total)
            add_row(polynomials, (run, term), total)


@jit_helper
def _gather(
    points: Array,
    rate: float,
    gaps: Array,
    middle: float,
    index: Array,
    slots: Array,
    places: Array,
    polynomials: Array,
    grids: int,
    first: Array,
) -> None:
    """Write the points' first moments. `index`, `slots` and `places` are space to work in."""
    for run in range(len(gaps)):
        index[_slot(gaps[run], middle)] = run
    for start in range(0, len(points), _BLOCK):
        block, results = points[start : start + _BLOCK], first[start : start + _BLOCK]
        for i in range(len(block)):  # a loop of its own, as the next cannot be vectorised
            position = block[i] * rate
            gap = np.floor(position)
            slots[i], places[i] = _slot(gap, middle), _place(position, gap)
        for i in range(len(block)):
            slots[i] = index[slots[i]] if slots[i] else _bisect(gaps, np.floor(block[i] * rate))
        for i in range(len(block), len(block) + -len(block) % SQUARE):
            slots[i], places[i] = 0, 0
        for i in range(0, len(block), SQUARE):
            evaluate_polynomials(polynomials, slots, places, (i,))
        for i in range(len(block)):
            results[i] = places[i] * np.float32(1 / grids)


@jit_helper
def _slot(gap: float, middle: float) -> np.int32:
    """The gap's place in the table, or 0 if it has none."""
    return np.int32(gap - middle if abs(gap - middle) < _REACH else -_REACH) + _REACH


@jit_helper
def _bisect(gaps: Array, gap: float) -> np.uint32:
    low, length = 0, len(gaps)
    while length > 1:
        half = length >> 1
        low = low + half if gaps[np.uint64(low + half)] <= gap else low
        length -= half
    return np.uint32(low)
