"""The coarse series for float32 scalars that a caller has sorted anyway.

Order replaces `grid`'s hash table. The points in the gap between two nodes are one run, which
spreads by the sums of its powers, and gathers from one polynomial. An empty stretch of the line is
cut to one window, so outliers cost no more than other points.
"""

import numpy as np

from torchitl._core.jit import jit_helper, jit_reordered
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.series.series import window_profile
from torchitl.kernels.numba.simd.lane_math import fma, full_row
from torchitl.kernels.numba.simd.lane_memory import add_row, aligned_zeros, load_row, store
from torchitl.kernels.numba.simd.lanes import FLOAT64_LANES
from torchitl.kernels.quadrature import COARSE

_WINDOW, _SPACING, _NORMALISER = COARSE.window, COARSE.spacing, COARSE.normaliser
_SPREADING, _FIRST_MOMENT = window_profile(COARSE)[0][:2]  # (power, node)
_TERMS = len(_SPREADING)  # 8, which the inner loops write out
_GATHERING = np.zeros((_WINDOW, max(_TERMS, FLOAT64_LANES)))  # (node, power), in whole rows
_GATHERING[:, :_TERMS] = _NORMALISER * _FIRST_MOMENT.T

_REACH = 1024  # gaps this near the median's are found in a table, and others by bisection
_STRIDE = 16  # at which the end of a run is sought first


def sorted_line_sums(
    points: Array, ordered: Array, weights: Array | None, sigmas: Array, first: Array
) -> Array:
    """Return each set's `Σ_ij w_i w_j K_ij`, and write the points' first moments.

    Arrays are (sets, N), but `sigmas` is (sets, 1), and `first` may be (sets, 0). `ordered` holds
    the sorted points, and the weights are in that order. A set that is not finite gets NaN.
    """
    totals, runs = np.empty(len(points)), np.empty(points.shape[1] + 1, np.uint32)
    _sum_sets(points, ordered, weights, sigmas, _SPREADING, _GATHERING, runs, totals, first)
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
) -> None:
    index = aligned_zeros((2 * _REACH,), runs)
    for s in range(len(points)):
        row, rate = ordered[s], _gaps_per_unit(sigmas[s, 0])
        if not abs(row[0] * rate) + abs(row[-1] * rate) < np.inf:
            totals[s] = np.nan
            continue
        count = _find_runs(row, rate, runs)
        gaps, nodes = aligned_zeros((count,), totals), aligned_zeros((count,), totals)
        for run in range(count):
            gaps[run] = np.floor(row[runs[run]] * rate)
            if run:
                step = gaps[run] - gaps[run - 1]
                nodes[run] = nodes[run - 1] + np.int64(step if step < _WINDOW else _WINDOW)

        grid = aligned_zeros((np.int64(nodes[-1]) + _WINDOW,), totals)
        for run in range(count):
            powers = _power_sums(row, weights, s, runs[run], runs[run + 1], rate, gaps[run])
            for node in range(0, _WINDOW, FLOAT64_LANES):
                total = full_row(grid, 0)
                for term in range(_TERMS):
                    total = fma(load_row(spreading, (term, node)), powers[term], total)
                add_row(grid, (np.int64(nodes[run]) + node,), total)
        squares = 0.0
        for node in range(len(grid)):
            squares += grid[node] * grid[node]
        totals[s] = _NORMALISER * squares

        if first.shape[1]:
            polynomials = _polynomials(grid, nodes, gathering)
            middle = np.floor(row[len(row) // 2] * rate)
            _gather(points[s], rate, gaps, middle, index, runs, polynomials, first[s])


@jit_helper
def _gaps_per_unit(sigma: float) -> float:
    """Cut to 29 bits, so that its product with a float32 is exact however far out that lies."""
    bits = np.float64(0.5 / (_SPACING * sigma)).view(np.int64)
    return np.int64(bits >> 24 << 24).view(np.float64)


@jit_helper
def _find_runs(ordered: Array, rate: float, runs: Array) -> int:
    """Write where each run starts and the last one ends, and return their number."""
    count = end = 0
    while end < len(ordered):
        runs[count], gap = end, np.floor(ordered[np.uint64(end)] * rate)
        count += 1
        for step in (_STRIDE, 1):
            while end + step < len(ordered) and ordered[np.uint64(end + step)] * rate - gap < 1:
                end += step
        end += 1
    runs[count] = end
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
def _polynomials(grid: Array, nodes: Array, gathering: Array) -> Array:
    """The first moment in each run's gap, (run, power)."""
    polynomials = aligned_zeros((len(nodes), gathering.shape[1]), grid)
    for run in range(len(nodes)):
        for term in range(0, _TERMS, FLOAT64_LANES):
            total = full_row(grid, 0)
            for node in range(_WINDOW):
                value = grid[np.uint64(np.int64(nodes[run]) + node)]
                total = fma(load_row(gathering, (node, term)), value, total)
            store(polynomials, (run, term), total)
    return polynomials


@jit_helper
def _gather(
    points: Array,
    rate: float,
    gaps: Array,
    middle: float,
    index: Array,
    slots: Array,
    polynomials: Array,
    first: Array,
) -> None:
    """Write the points' first moments. `index` and `slots` are space to work in."""
    for run in range(len(gaps)):
        index[_slot(gaps[run], middle)] = run
    for i in range(len(points)):  # a loop of its own, as only this part can be vectorised
        position = points[i] * rate
        gap = np.floor(position)
        slots[i], first[i] = _slot(gap, middle), _place(position, gap)
    for i in range(len(points)):
        slot = slots[i]
        run = index[slot] if slot else _bisect(gaps, np.floor(points[i] * rate))
        x, terms = np.float64(first[i]), polynomials[run]
        square = x * x  # Estrin's scheme, whose products do not wait for each other
        low = (terms[0] + terms[1] * x) + (terms[2] + terms[3] * x) * square
        high = (terms[4] + terms[5] * x) + (terms[6] + terms[7] * x) * square
        first[i] = low + high * (square * square)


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
