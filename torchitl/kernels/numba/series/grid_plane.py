"""Spreading and gathering in a plane. See `grid`."""

from torchitl._core.jit import jit_helper, jit_reordered
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.series.grid import factors_at, window
from torchitl.kernels.numba.simd.lane_math import fma, full_row, row_sum
from torchitl.kernels.numba.simd.lane_memory import aligned_zeros, load_row, store
from torchitl.kernels.numba.simd.lanes import FLOAT64_LANES


@jit_helper
def _fill_factors(place: float, profile: Array, terms: Array, axis: int, factors: Array) -> int:
    """Write a point's factors for each moment along one axis, and return its first node."""
    _, moments, size = factors.shape
    first, fraction = window(place, size)
    for moment in range(moments):
        for node in range(0, size, FLOAT64_LANES):
            store(factors, (axis, moment, node), factors_at(profile, terms, moment, node, fraction))
    return first


@jit_reordered
def spread(
    cells: Array, places: Array, weights: Array | None, profile: Array, terms: Array, grid: Array
) -> None:
    """Add each point's weight to its window."""
    size = profile.shape[2]
    factors = aligned_zeros((2, 1, size), grid)
    for i in range(len(cells)):
        top = _fill_factors(places[i, 0], profile, terms, 0, factors)
        first = _fill_factors(places[i, 1], profile, terms, 1, factors)
        for node in range(0, size, FLOAT64_LANES):
            along = load_row(factors, (1, 0, node))
            along = along if weights is None else along * weights[i]
            for row in range(size):
                at = (cells[i], top + row, first + node)
                store(grid, at, fma(along, factors[0, 0, row], load_row(grid, at)))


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
    size, order = profile.shape[2], (first.shape[1] > 0) + (second.shape[1] > 0)
    factors = aligned_zeros((2, order + 1, size), field)
    for i in range(len(cells)):
        top = _fill_factors(places[i, 0], profile, terms, 0, factors)
        start = _fill_factors(places[i, 1], profile, terms, 1, factors)
        plain = along1 = along2 = across1 = across2 = full_row(field, 0)
        for node in range(0, size, FLOAT64_LANES):
            values = values1 = values2 = full_row(field, 0)
            for row in range(size):
                nodes = load_row(field, (cells[i], top + row, start + node))
                values = fma(nodes, factors[0, 0, row], values)
                if order > 0:
                    values1 = fma(nodes, factors[0, 1, row], values1)
                if order > 1:
                    values2 = fma(nodes, factors[0, 2, row], values2)
            along = load_row(factors, (1, 0, node))
            plain = fma(values, along, plain)
            if order > 0:
                across1 = fma(values1, along, across1)
                along1 = fma(values, load_row(factors, (1, 1, node)), along1)
            if order > 1:
                across2 = fma(values2, along, across2)
                along2 = fma(values, load_row(factors, (1, 2, node)), along2)
        value = row_sum(plain) * scale
        zeroth[i] = value if own is None else value - own[i]
        if order > 0:
            first[i, 0], first[i, 1] = row_sum(across1) * scale, row_sum(along1) * scale
        if order > 1:
            second[i, 0] = 0
            second[i, -1] = row_sum(along2) * scale
            second[i, 0] += row_sum(across2) * scale
