"""The rules `robust_rms`, `median` and `silverman`, with the gradient that each passes on."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from torchitl._core.jit import jit_helper, jit_reordered, not_unrolled
from torchitl.kernels.numba.arrays import HIGH_WIDTH, LOW_WIDTH, Array, Declined
from torchitl.kernels.numba.fast_forms.pair_median import median_distances
from torchitl.kernels.numba.fast_forms.rms_width import widths_and_gradients
from torchitl.kernels.operations.pair_median import chosen_pairs
from torchitl.kernels.operations.rms_width import LEAST_WIDTH
from torchitl.kernels.operations.rule_width import NORMAL_IQR, QUICK_RULES, silverman_factor
from torchitl.kernels.operations.shared_width import MAX_WIDENING

_LEAST_WIDTH = {dtype.itemsize: width for dtype, width in LEAST_WIDTH.items()}
_NO_TARGET = np.empty(0)


class RuleGradient(NamedTuple):
    """A width follows the samples as the `rms_width` does: of the set, or of each coordinate."""

    ratios: Array  # (B, 1) or (B, d): the width over that smooth one
    slopes: Array  # (B, N + M, d): the gradient of the smooth one

    def add_to(self, by_points: Array, by_sigma: Array, start: int) -> None:
        """Add what reaches the points from `start` on through the width."""
        _add_through_width(by_points, by_sigma, self.ratios, self.slopes, start)


def rule_width(
    rule: str, sets: Sequence[Array], weights: Sequence[Array | None], moving: Sequence[bool]
) -> tuple[Array, RuleGradient | None]:
    """The float64 width, (B, 1) or (B, d), of one or two sets. `moving` ones take a gradient."""
    points = sets[0] if len(sets) == 1 else np.concatenate(sets, 1)
    gradient, weighted = True in moving, weights[0] is not None or weights[-1] is not None
    if rule == "robust_rms":
        uneven = weighted or sets[0].shape != sets[-1].shape
        smooth, slopes = _smooth(points, _mixture(sets, weights) if uneven else None, gradient)
        widths = smooth
    elif weighted:
        raise Declined
    else:
        widths = _median(points) if rule == "median" else _silverman(points)
        if gradient:
            by_coordinate = widths.shape[1] > 1
            smooth, slopes = _of_columns(points) if by_coordinate else _smooth(points, None, True)
    if not gradient:
        return widths, None
    reach = _NO_TARGET
    if moving[0] != moving[-1]:
        target = moving.index(False)
        reach = _smooth(sets[target], weights[target], False)[0].ravel()
    ratios = np.empty(widths.shape)
    _fill_ratios(widths, smooth, reach, ratios)
    return widths, RuleGradient(ratios, slopes)


def held_width(rule: str, points: Array) -> Array | None:
    """Of unweighted sets and without a gradient, or None if it is for the rule itself to find."""
    try:
        return rule_width(rule, [points], [None], [False])[0] if rule in QUICK_RULES else None
    except Declined:
        return None


def _mixture(sets: Sequence[Array], weights: Sequence[Array | None]) -> Array:
    """The weights under which each set counts the same."""
    shares = [
        np.full(points.shape[:2], 1 / points.shape[1]) if own is None else own
        for points, own in zip(sets, weights, strict=True)
    ]
    return shares[0] if len(sets) == 1 else np.concatenate(shares, 1) / 2


def _smooth(points: Array, weights: Array | None, gradient: bool) -> tuple[Array, Array]:
    own = None if weights is None else weights.astype(np.float64)
    widths, slopes = widths_and_gradients(points, own, _LEAST_WIDTH[points.itemsize], gradient)
    return widths.astype(np.float64)[:, None], slopes


def _of_columns(points: Array) -> tuple[Array, Array]:
    sets, count, dimensions = points.shape
    widths, slopes = _smooth(points.swapaxes(1, 2).copy().reshape(-1, count, 1), None, True)
    return widths.reshape(sets, -1), slopes.reshape(sets, dimensions, count).swapaxes(1, 2).copy()


def _median(points: Array) -> Array:
    first, second = _pairs(*points.shape[1:])
    distances = median_distances(points, first, second, LOW_WIDTH, HIGH_WIDTH)
    if distances is None:
        raise Declined
    return distances / 2


@functools.lru_cache(maxsize=16)
def _pairs(count: int, dimensions: int) -> list[Array]:
    ends = chosen_pairs(count, dimensions, torch.device("cpu"), None)
    return [each.numpy().astype(np.uint64)[None] for each in ends]


def _silverman(points: Array) -> Array:
    sets, count, dimensions = points.shape
    ordered, widths = points.swapaxes(1, 2).copy(), np.empty((sets, dimensions))
    ordered.sort()
    if not _fill_silverman(ordered, silverman_factor(count, dimensions), widths):
        raise Declined
    return widths


@jit_reordered
def _fill_silverman(ordered: Array, factor: float, widths: Array) -> bool:
    """From sorted (B, d, N) columns. Return whether all widths are ordinary."""
    sets, dimensions, count = ordered.shape
    for s in range(sets):
        widest = 0.0
        for k in range(dimensions):
            lower, total, squares = _quartile(ordered, s, k, 1), 0.0, 0.0
            for i in range(count):
                offset = ordered[s, k, i] - lower
                total, squares = total + offset, squares + offset * offset
            std = math.sqrt((squares - total * total / count) / (count - 1 + (count == 1)))
            robust = (_quartile(ordered, s, k, 3) - lower) / NORMAL_IQR
            widths[s, k] = width = factor * (robust if 0 < robust < std else std)
            is_constant = ordered[s, k, 0] == ordered[s, k, count - 1]
            if not (std < math.inf and (is_constant or LOW_WIDTH < width < HIGH_WIDTH)):
                return False
            widest = width if width > widest else widest
        if not widest:
            return False
        for k in range(dimensions):  # a constant column has no scale of its own
            widths[s, k] = widths[s, k] or widest
    return True


@jit_helper
def _quartile(ordered: Array, s: int, k: int, quarters: int) -> float:
    place = quarters * (ordered.shape[2] - 1)
    low = np.float64(ordered[s, k, place >> 2])
    return low + (ordered[s, k, (place + 3) >> 2] - low) * ((place & 3) / 4)


@jit_reordered
def _fill_ratios(widths: Array, smooth: Array, of_target: Array, ratios: Array) -> None:
    """They are 0 where a set is far from its target. See `operations.shared_width`."""
    for s in range(len(widths)):
        pooled = 0.0
        for k in range(widths.shape[1]):
            pooled += smooth[s, k] * smooth[s, k]
        near = not len(of_target) or math.sqrt(pooled) <= MAX_WIDENING * of_target[s]
        for k in range(widths.shape[1]):
            ratios[s, k] = widths[s, k] / smooth[s, k] if near else 0.0


@jit_reordered
@not_unrolled
def _add_through_width(
    by_points: Array, by_sigma: Array, ratios: Array, slopes: Array, start: int
) -> None:
    sets, count, dimensions = by_points.shape
    for s in range(sets):
        own, part = by_points[s].reshape(-1), slopes[s, start:].reshape(-1)
        if ratios.shape[1] == 1:
            factor = by_sigma[s, 0] * ratios[s, 0]
            for place in range(len(own)):
                own[place] += factor * part[place]
        else:
            for i in range(count):
                for k in range(dimensions):
                    slope = slopes[s, np.uint64(start + i), k]
                    by_points[s, i, k] += by_sigma[s, k] * ratios[s, k] * slope
