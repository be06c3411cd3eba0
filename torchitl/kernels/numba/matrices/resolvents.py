"""The entropy of a tridiagonal matrix and its gradient without eigenvalues, from order 1 to 2.

With q = α - 1, both follow from `L(T) = (T^q - 1) / q`, which is log T at order 1:

    L(T) = sinc q ∫ s^q (T (T + s)⁻¹ - 1 / (1 + s)) ds / s

The trapezoidal rule in log s is exact to e^(-2π² / step), and each node is a tridiagonal system.
Its inverse follows from one factorisation `L D Lᵀ` by products and sums of positive terms alone. So
it is the exact inverse of a nearby matrix, which keeps the errors of a null space within it.
"""

import math

from torchitl._core.jit import jit_helper, jit_reordered
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.matrices.padded import LANES, NOT_SUBNORMAL
from torchitl.kernels.numba.simd.lane_math import fma, full_block, full_row, row_sum, sum_of_rows
from torchitl.kernels.numba.simd.lane_memory import (
    add_row,
    aligned_zeros,
    load_column,
    load_row,
    store,
)
from torchitl.kernels.numba.simd.lanes import ROWS

_NODES = 96  # a step below 0.6, from the rounding of float64 to the highest node
_HIGHEST_NODE = 1e7


@jit_reordered
def fill_entropies(
    bands: Array, norms: Array, rounding: float, power: float,
    factors: Array, entropies: Array, upper: Array,
) -> bool:  # fmt: skip
    """Fill the entropies and, unless `upper` is empty, their gradients times the factors.

    Each is an upper triangle with half of the diagonal. False if an eigenvalue is further below 0
    than `rounding`, a share of the norm, explains.
    """
    count = bands.shape[2]
    nodes, weights = aligned_zeros((_NODES,), bands), aligned_zeros((_NODES,), bands)
    ratios, own = aligned_zeros((count + 1, _NODES), bands), aligned_zeros((count, _NODES), bands)
    rest, diagonal = aligned_zeros((count, _NODES), bands), aligned_zeros((count,), bands)
    unit = aligned_zeros((2 * LANES,), bands)
    unit[LANES] = 1
    for s in range(len(bands)):
        lowest = rounding * norms[s] / 4
        while not _is_definite(bands, s, lowest / 4):
            lowest *= 2
            if lowest > max(16 * rounding, 1e-12) * norms[s]:
                return False
        at_one = _fill_rule(lowest, power, nodes, weights)
        before = 0.0
        for i in range(count):  # row i + 1 of `ratios` is -L[i + 1, i]
            entry, after = bands[s, 0, i], bands[s, 1, i]
            for k in range(_NODES):
                excess = entry + before * ratios[i, k]
                inverse = 1 / (excess + nodes[k])
                ratios[i + 1, k] = -after * inverse
                own[i, k], rest[i, k] = nodes[k] * inverse, excess * inverse
            before = after
        mean = 0.0
        for i in range(count - 1, -1, -1):  # `own` becomes the diagonal of s (T + s)⁻¹
            on = off = full_row(bands, 0)
            for k in range(0, _NODES, LANES):
                ratio, weight = load_row(ratios, (i + 1, k)), load_row(weights, (k,))
                beside = ratio * load_row(own, (min(i + 1, count - 1), k))
                store(own, (i, k), fma(ratio, beside, load_row(own, (i, k))))
                on = fma(load_row(rest, (i, k)) - ratio * beside, weight, on)
                off = fma(beside, weight, off)
            diagonal[i] = row_sum(on) - at_one
            mean += bands[s, 0, i] * diagonal[i] - 2 * bands[s, 1, i] * row_sum(off)
        entropies[s] = max(0.0, -math.log1p(power * mean) / power if power else -mean)
        if not upper.size:
            continue
        factor = -factors[s] * (1 + power) / (1 + power * mean)
        for i in range(count):
            for k in range(0, _NODES, LANES):
                store(own, (i, k), load_row(own, (i, k)) * load_row(weights, (k,)) * -factor)
        for left in range(0, count, LANES):
            top = left
            while top and bands[s, 1, top - 1]:
                top -= 1
            for k in range(0, _NODES, ROWS):  # going up a column multiplies by a ratio at each row
                entries = full_block(bands, 0)
                for i in range(min(left + LANES, count) - 1, top - 1, -1):
                    entries = fma(entries, load_column(ratios, (i + 1, k)), NOT_SUBNORMAL)
                    if i >= left:
                        column = load_row(unit, (LANES - i + left,))
                        entries = fma(load_column(own, (i, k)), column, entries)
                    add_row(upper, (s, i, left), sum_of_rows(entries))
        for i in range(count):
            upper[s, i, i] = (diagonal[i] - mean) * factor / 2
    return True


@jit_helper
def _is_definite(bands: Array, s: int, shift: float) -> bool:
    pivot, before = 1.0, 0.0
    for i in range(bands.shape[2]):
        pivot, before = bands[s, 0, i] + shift - before * before / pivot, bands[s, 1, i]
        if not pivot > 0:
            return False
    return True


@jit_helper
def _fill_rule(lowest: float, power: float, nodes: Array, weights: Array) -> float:
    """Return `Σ weight / (1 + node)`. Each end node stands for all beyond it, to second order."""
    step = math.log(_HIGHEST_NODE / lowest) / (_NODES - 1)
    sinc = math.sin(math.pi * min(power, 1 - power)) / (math.pi * power) if power else 1.0
    nodes[0], weights[0] = lowest, sinc * step * lowest**power
    growth, gain = math.exp(step), math.exp(step * power)
    for k in range(1, _NODES):
        nodes[k], weights[k] = nodes[k - 1] * growth, weights[k - 1] * gain
    for end, outward in ((0, -1), (_NODES - 1, 1)):
        first, second = (
            -math.expm1(step * (outward * power - 1)),
            -math.expm1(step * (outward * power - 2)),
        )
        nodes[end] *= second / first if end else first / second
        weights[end] *= second / first**2
    total = 0.0
    for k in range(_NODES):
        total += weights[k] / (1 + nodes[k])
    return total
