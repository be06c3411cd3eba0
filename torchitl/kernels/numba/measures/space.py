"""The sets that share a kernel, from tensors to arrays, and their gradients on the way back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl._core.jit import jit_reordered
from torchitl._core.weights import LEAST_WEIGHT
from torchitl.kernels.interface import Wanted
from torchitl.kernels.numba.arrays import (
    HIGH_WIDTH,
    LOW_WIDTH,
    Array,
    Declined,
    as_array,
    as_widths,
)
from torchitl.kernels.numba.measures.widths import rule_width
from torchitl.kernels.operations.measures import LOG_2_ROOT_PI

# The gradient by a width per coordinate comes from that by the points, which costs digits in
# proportion to how many widths they lie apart.
_MAX_WIDTHS_APART = 32.0


class Space:
    """A measure reads the first group of attributes, and adds its gradients to the second.

    Args:
        arguments: The measure's. The other parameters name its fields.
        names: Of the sets.
        weight_names: Of their weights.
        sigma_name: Of the width.
        wanted: The names that take a gradient.
        dtype: To work in.
        narrowing: The kernel's σ over that width.
        seen: How many of the sets a rule sees.
    """

    points: list[Array]  # (B, N, d) for each set
    weights: list[Array | None]  # (B, N), summing to 1
    sigma: Array  # (B, 1) or (B, d), float64
    moves: list[bool]  # whether `by_points` is needed, for each set
    wants_sigma: bool  # whether `by_sigma` is, which is then (B, 1)
    sigma_from_points: bool  # a width per coordinate takes a gradient, from those by all points
    varies: bool  # either of these

    by_points: list[Any]  # each is None until something is added
    by_sigma: Array

    def __init__(
        self,
        arguments: Any,
        names: Sequence[str],
        weight_names: Sequence[str],
        sigma_name: str,
        wanted: Wanted,
        dtype: torch.dtype,
        narrowing: float = 1.0,
        seen: int = 2,
    ) -> None:
        self.points = points = [as_points(getattr(arguments, name), dtype) for name in names]
        self.weights, self.by_points = [None] * len(names), [None] * len(names)
        for index, name in enumerate(weight_names):
            given = getattr(arguments, name)
            if given is not None:
                self.weights[index] = _as_shares(given, points[index], LEAST_WEIGHT[dtype])
        self.moves = self._wanted = [name in wanted for name in names]
        self._names, self._narrowing, self._seen = names, narrowing, seen
        self.rule_gradient, self._learned = None, sigma_name if sigma_name in wanted else None

        sigma, sets = getattr(arguments, sigma_name), len(points[0])
        if type(sigma) is str:
            widths, self.rule_gradient = rule_width(
                sigma, points[:seen], self.weights[:seen], self.moves[:seen]
            )
        else:
            widths = _as_given_widths(sigma, sets)
        self.sigma = widths if narrowing == 1 else widths * narrowing
        self.varies = self._learned is not None or self.rule_gradient is not None
        self.wants_sigma = self.varies and widths.shape[1] == 1
        self.by_sigma = np.zeros(widths.shape)
        self.sigma_from_points = self.varies and not self.wants_sigma
        if self.sigma_from_points:
            self.moves = [True] * len(names)

    def add(self, index: int, by_points: Array) -> None:
        """The array is taken over."""
        if self.by_points[index] is not None:
            self.by_points[index] += by_points
        elif by_points.itemsize == self.points[0].itemsize:
            self.by_points[index] = by_points
        else:
            self.by_points[index] = by_points.astype(self.points[0].dtype)

    def log_normaliser(self) -> Array:
        """`log G(0; 2σ²)`, (B,)."""
        logs = np.empty(len(self.sigma))
        _fill_log_normaliser(self.sigma, self.points[0].shape[2], logs)
        return logs

    def add_gradients(self, by_log_normaliser: Array | None, gradients: dict[str, Array]) -> None:
        """Complete the gradients by the wanted arguments, each with the sets as its first axis."""
        points, by_points, by_sigma = self.points, self.by_points, self.by_sigma
        if self.varies:
            if self.sigma_from_points and not _fill_by_stretch(
                np.concatenate(points, 1), np.concatenate(by_points, 1), self.sigma, by_sigma
            ):
                raise Declined
            if by_log_normaliser is not None:
                _add_through_normaliser(by_log_normaliser, self.sigma, points[0].shape[2], by_sigma)
            if self._narrowing != 1:
                by_sigma *= self._narrowing
        if self._learned:
            other = gradients.get(self._learned)  # two variables may share it
            gradients[self._learned] = by_sigma if other is None else by_sigma + other
        for index, name in enumerate(self._names):
            if self._wanted[index]:
                gradients[name] = own = by_points[index]
                if self.rule_gradient is not None and index < self._seen:
                    self.rule_gradient.add_to(own, by_sigma, index * points[0].shape[1])


def as_points(samples: Any, dtype: torch.dtype) -> Array:
    """(B, N, d), for use at once."""
    if type(samples) is np.ndarray:
        return samples
    shape = samples.shape
    own = samples.float() if dtype is torch.float32 else samples.double()
    return as_array(own, (-1, shape[-2], shape[-1]) if len(shape) > 1 else (1, -1, 1), keep=False)


def _as_given_widths(sigma: Tensor | float, sets: int) -> Array:
    if not isinstance(sigma, Tensor):
        return as_widths(float(sigma), sets)
    if sigma.numel() == 1:
        number = float(sigma.item())
        if not LOW_WIDTH < number < HIGH_WIDTH:
            raise Declined
        return as_widths(number, sets)
    widths = as_array(sigma.double(), (-1, sigma.shape[-1]))
    if np.count_nonzero((widths > LOW_WIDTH) & (widths < HIGH_WIDTH)) < widths.size:
        raise Declined
    return widths.repeat(sets // len(widths), 0)


def _as_shares(weights: Tensor, points: Array, least: float) -> Array:
    """It declines weights that are bad or extreme."""
    shares = np.empty(points.shape[:2], points.dtype)
    own = weights if weights.dtype is torch.float32 else weights.double()
    if not _fill_shares(as_array(own, shares.shape, keep=False), least, shares):
        raise Declined
    return shares


@jit_reordered
def _fill_shares(weights: Array, least: float, shares: Array) -> bool:
    for s in range(len(weights)):
        total, bad = 0.0, 0
        for i in range(weights.shape[1]):
            total += weights[s, i]
        for i in range(weights.shape[1]):
            shares[s, i] = share = weights[s, i] / total
            bad += (share < least) & (weights[s, i] != 0)
        if bad or not least < total < 1 / least:
            return False
    return True


@jit_reordered
def _fill_log_normaliser(sigma: Array, dimensions: int, logs: Array) -> None:
    for s in range(len(sigma)):
        total = 0.0
        for k in range(sigma.shape[1]):
            total += math.log(sigma[s, k]) + LOG_2_ROOT_PI
        logs[s] = total * -(dimensions / sigma.shape[1])


@jit_reordered
def _add_through_normaliser(by_log: Array, sigma: Array, dimensions: int, by_sigma: Array) -> None:
    for s in range(len(sigma)):
        for k in range(sigma.shape[1]):
            by_sigma[s, k] -= by_log[s] * (dimensions / sigma.shape[1]) / sigma[s, k]


@jit_reordered
def _fill_by_stretch(points: Array, by_points: Array, sigma: Array, by_sigma: Array) -> bool:
    """To widen σ along a coordinate is to draw all points together along it.

    Return False if the sum that this gives has cancelled too far.
    """
    sets, count, dimensions = points.shape
    for s in range(sets):
        sums = np.zeros((4, dimensions))
        pull, centre, stretch, terms = sums[0], sums[1], sums[2], sums[3]
        for i in range(count):
            for k in range(dimensions):
                size = np.float64(abs(by_points[s, i, k]))
                pull[k], centre[k] = pull[k] + size, centre[k] + size * points[s, i, k]
        for k in range(dimensions):
            centre[k] = centre[k] / pull[k] if pull[k] else 0.0
        for i in range(count):
            for k in range(dimensions):
                term = by_points[s, i, k] * (points[s, i, k] - centre[k])
                stretch[k], terms[k] = stretch[k] + term, terms[k] + abs(term)
        for k in range(dimensions):
            if terms[k] > _MAX_WIDTHS_APART * (pull[k] * sigma[s, k] + abs(stretch[k])):
                return False
            by_sigma[s, k] = -stretch[k] / sigma[s, k]
    return True
