"""From (B, field, channel, N) fields to the measures, which `functional` defines.

Each function fills the values, (B,), and turns the fields into the gradients by them. The weights
are (B, 1, N or more). False means that a field is below `least`, and too small to be exact.
"""

import math

import numpy as np

from torchitl._core.jit import jit_reordered, not_unrolled
from torchitl.kernels.numba.arrays import Array


@jit_reordered
@not_unrolled
def totals(
    fields: Array, weights: Array, factors: Array, logarithm: bool, least: float, values: Array
) -> bool:
    """`Σ factors_ab V_ab` over one or two channels, or that of the logarithms."""
    sets, _, channels, count = fields.shape
    for s in range(sets):
        values[s] = 0
        for b in range(channels):
            by_first = by_last = 0.0
            for a in range(channels):
                if factors[a, b]:
                    total = 0.0
                    for i in range(count):
                        total += weights[s, a, i] * fields[s, 0, b, i]
                    if total < least:
                        return False
                    values[s] += factors[a, b] * (math.log(total) if logarithm else total)
                    by_total = factors[a, b] / total if logarithm else factors[a, b]
                    by_first, by_last = (by_first, by_total) if a else (by_total, by_last)
            for i in range(count):
                last = weights[s, channels - 1, i]
                fields[s, 0, b, i] = by_first * weights[s, 0, i] + by_last * last
    return True


@jit_reordered
def logarithms(fields: Array, least: float, values: Array) -> bool:
    """Of one field, as (B, N). It stays as it is."""
    for s in range(len(fields)):
        for i in range(fields.shape[3]):
            if fields[s, 0, 0, i] < least:
                return False
            values[s, i] = math.log(fields[s, 0, 0, i])
    return True


@jit_reordered
@not_unrolled
def dependence(
    fields: Array, weights: Array, hsic: bool, a: float, b: float, c: float, values: Array
) -> None:
    """The HSIC, with its `coefficients` a, b and c, or else the Cauchy-Schwarz information."""
    count = fields.shape[3]
    for s in range(len(fields)):
        w, f, g, h = weights[s, 0], fields[s, 0, 0], fields[s, 1, 0], fields[s, 2, 0]
        mass = of_f = of_g = of_h = cross = 0.0
        for i in range(count):
            mass, cross = mass + w[i], cross + w[i] * f[i] * g[i]
            of_f, of_g, of_h = of_f + w[i] * f[i], of_g + w[i] * g[i], of_h + w[i] * h[i]
        if hsic:
            # The rounded weights need not add up to 1, and the terms nearly cancel.
            scale = count / (mass * mass)
            by_f, by_g = b * scale * scale * of_g, b * scale * scale * of_f
            by_h, by_cross = a * scale, -2 * c * scale / mass
            values[s] = by_h * of_h + by_f * of_f + by_cross * cross
        else:
            by_f, by_g, by_h, by_cross = 1 / of_f, 1 / of_g, 1 / of_h, -2 / cross
            values[s] = math.log(of_f * of_g * of_h / (cross * cross))
        for i in range(count):
            f[i], g[i] = w[i] * (by_f + by_cross * g[i]), w[i] * (by_g + by_cross * f[i])
            h[i] = w[i] * by_h


@jit_reordered
def log_ratios(fields: Array, weights: Array, least: float, logs: Array) -> bool:
    """Of the joint field to its margins, (B, N). Each field turns into its own row's gradient."""
    for s in range(len(fields)):
        f, g, h = fields[s, 0, 0], fields[s, 1, 0], fields[s, 2, 0]
        for i in range(len(f)):
            if not weights[s, 0, i]:
                f[i] = g[i] = h[i] = 1 + 0 * h[i]  # it may be 0, and must still pass NaN on
            if h[i] < least:
                return False
            logs[s, i] = math.log(h[i] / (f[i] * g[i]))
            f[i], g[i], h[i] = -1 / f[i], -1 / g[i], 1 / h[i]
    return True


@jit_reordered
@not_unrolled
def log_power_mean(logs: Array, weights: Array, power: float, sign: float, values: Array) -> None:
    """As in `kernels.means`, and times the sign. It takes (B, N) logarithms in place of fields."""
    sets, count = logs.shape
    for s in range(sets):
        own, w, peak, mass = logs[s], weights[s, 0], -math.inf, 0.0
        for i in range(count):
            mass += w[i]
            peak = power * own[i] if w[i] and power * own[i] > peak else peak
        mean = excess = 0.0
        for i in range(count):
            share, term = w[i] / mass, 1.0
            if not power:
                excess += share * own[i]
            elif share:
                # A small power magnifies any rounding, so the mean less 1 is summed too.
                exponent = power * own[i] - peak
                less_one = math.expm1(exponent)
                term = less_one + 1 if exponent > -1 else math.exp(exponent)
                excess += share * less_one
            own[i], mean = share * term, mean + share * term
        for i in range(count):
            own[i] *= sign / mean
        if power:
            excess = ((math.log1p(excess) if mean > 0.5 else math.log(mean)) + peak) / power
        values[s] = sign * excess


@jit_reordered
def conditional(fields: Array, count: int, least: float, values: Array) -> bool:
    """The first `count` samples are the first channel, and the others the second."""
    for s in range(len(fields)):
        alone, unused, both, values[s] = fields[s, 0], fields[s, 1], fields[s, 2], 0.0
        for side in range(2):
            start, end = (count, fields.shape[3]) if side else (0, count)
            own = cross = 0.0
            for i in range(start, end):
                if both[1 - side, i] < least:
                    return False
                own += both[side, i] / alone[side, i] / alone[side, i]
                cross += both[1 - side, i] / alone[1 - side, i] / alone[side, i]
            values[s] += math.log(own / cross)
            for i in range(start, end):
                near, far = alone[side, i], alone[1 - side, i]
                by_own, by_cross = 1 / (own * near * near), -1 / (cross * near) / far
                crossing = by_cross * both[1 - side, i]
                alone[side, i] = -(2 * by_own * both[side, i] + crossing) / near
                alone[1 - side, i] = -crossing / far
                both[side, i], both[1 - side, i] = by_own, by_cross
                unused[0, i] = unused[1, i] = 0
    return True


@jit_reordered
def groups(overlaps: Array, least: float, values: Array) -> bool:
    """In place of fields, it takes the (B, K, K) potentials V_ab."""
    count = overlaps.shape[1]
    for s in range(len(overlaps)):
        v, total = overlaps[s], 0.0
        scales, cosines = np.empty(count), np.zeros(count)
        for a in range(count):
            scales[a] = 1 / math.sqrt(v[a, a])
        for a in range(count):
            for b in range(count):
                cosines[a] += v[a, b] * scales[a] * scales[b] if a != b else 0.0
            total += cosines[a]
        if total < least:
            return False
        values[s] = -2 * math.log(total / (count * (count - 1)))
        for a in range(count):
            for b in range(count):
                v[a, b] = (2 * cosines[a] if a == b else -2) * scales[a] * scales[b] / total
    return True
