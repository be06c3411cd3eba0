"""The series in one dimension, in plain torch, for any device.

`kernels.quadrature` has the idea. The points are sorted, and every gap wider than a window is
shortened to one, so an error 1e12 widths from the rest adds only one window to the grid.
"""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl._core.devices import device_kind, widest_float
from torchitl.kernels.pairs import Need, Pairs, Width
from torchitl.kernels.quadrature import COARSE, FINE, TOLERANCE

_EXPONENT_BITS = 0xFF << 23  # of a float32
_POINTS_PER_COPY = 256


def series_fits(pairs: Any) -> bool:
    """Whether the points `x` and `y` lie on a line, and the sets are large enough."""
    x, y = pairs.x, pairs.x if pairs.y is None else pairs.y
    count, partners = x.shape[-2], y.shape[-2]
    least = thresholds.LINE_MIN_PARTNERS[device_kind(x)]
    return x.shape[-1] == 1 and count * partners >= least * (count + partners)


def block_capacity(points: int) -> int:
    """The most windows that a grid may be long. More would mean points too scattered for one."""
    per_block = thresholds.SERIES_MIN_POINTS_PER_CELL[1] * FINE.window / COARSE.window
    return 16 + int(points / per_block)


def floor_share(dtype: torch.dtype) -> float:
    """The share of the largest node value near it from which a sum is right in its logarithm."""
    return FINE.error / TOLERANCE[dtype.itemsize]


def underflowing_rows(zeroth: Tensor, floors: Tensor | float, need: Need) -> Tensor:
    """The rows whose sums, or whose set's total, fall below the floors. NaN does not."""
    if need.rows:
        return zeroth < floors
    return ((zeroth - floors).sum(-1, keepdim=True) < 0).expand(zeroth.shape)


class Line(NamedTuple):
    """The rows and the columns together, in ascending order. All are (..., points)."""

    order: Tensor  # each point's index among the rows followed by the columns
    nodes: Tensor  # the first node of its window
    places: Tensor  # how many spacings it lies after that node
    weights: Tensor | None  # 0 for a point that is only a row
    step: Tensor | float  # the spacing over 2σ

    @classmethod
    def of(cls, x: Tensor, y: Tensor | None, sigma: Width, weights: Tensor | None) -> Self:
        if y is not None:
            weights = torch.ones_like(y[..., 0]) if weights is None else weights
            x, weights = torch.cat([x, y], -2), torch.nn.functional.pad(weights, (x.shape[-2], 0))
        values, order = x[..., 0].contiguous().sort(stable=True)
        values = values.to(widest_float(x.device))
        width = 2 * (sigma[..., 0].to(values.dtype) if isinstance(sigma, Tensor) else sigma)
        spacing = FINE.spacing * width
        step: float | Tensor = FINE.spacing
        if values.dtype == torch.float32:
            # Such devices take remainders by a division, which only a power of two keeps exact.
            # Down to half the coarse rule's spacing, the fine rule's window is as accurate as it.
            coarse = torch.ones_like(values[..., :1]) * (COARSE.spacing * width)
            spacing = (coarse.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
            step = (spacing / width)[..., None]
        # A remainder is exact, so points far from the origin lose nothing.
        rests = values.remainder(spacing)
        strides = (
            values.diff(prepend=values[..., :1]) - rests.diff(prepend=rests[..., :1])
        ) / spacing
        nodes = strides.round_().nan_to_num_(0).clamp_(0, FINE.window).long().cumsum(-1)
        places = rests / spacing + (FINE.window // 2 - 1)
        weights = None if weights is None else weights.gather(-1, order)
        return cls(order, nodes, places, weights, step)

    def windows(self, run: slice) -> tuple[Tensor, Tensor]:
        """For a run of points: the distances u to the nodes of their windows, and exp(-2u²)."""
        steps = torch.arange(FINE.window, device=self.nodes.device)
        distances = (self.places[..., run, None] - steps).mul_(self.step)
        return distances, distances.square().mul_(-2).exp_()

    def spread(self, runs: list[slice], length: int) -> Tensor:
        """The weight that each node of the grid receives.

        Most points crowd around a few nodes. Added one by one they would lose digits and wait for
        each other, so every few points first fill a copy of the nodes that they reach.
        """
        points, device = self.nodes.shape[-1], self.nodes.device
        slots = self.nodes + torch.arange(points, device=device) // _POINTS_PER_COPY * FINE.window
        starts = slots[..., ::_POINTS_PER_COPY].contiguous()
        copies = self.places.new_zeros((*slots.shape[:-1], length + starts.shape[-1] * FINE.window))
        for run in runs:
            terms = self.windows(run)[1]
            terms = terms if self.weights is None else terms.mul_(self.weights[..., run, None])
            copies.scatter_add_(-1, _window_indices(slots[..., run]), terms.flatten(-2))
        every = torch.arange(copies.shape[-1], device=device).expand_as(copies).contiguous()
        nodes = every - (torch.searchsorted(starts, every, right=True) - 1) * FINE.window
        return torch.zeros_like(copies).scatter_add_(-1, nodes, copies)


def _window_indices(firsts: Tensor) -> Tensor:
    return (firsts[..., None] + torch.arange(FINE.window, device=firsts.device)).flatten(-2)


def series_sums(pairs: Pairs, need: Need) -> list[Tensor] | None:
    """The moments, or None if the points are too scattered or a sum is too small for a grid.

    This waits for the device, to learn the grid's length and whether a sum is too small.
    """
    x, y, sigma, weights, offsets, leave_one_out = pairs
    if offsets is not None and offsets.any():
        return None
    if need.logs and widest_float(x.device) != torch.float64:
        return None
    line = Line.of(x, y, sigma, weights)
    batch, points = x.shape[:-2], line.nodes.shape[-1]
    length = int(line.nodes.max()) + FINE.window
    if length > block_capacity(points) * FINE.window:
        return None
    size = max(1, thresholds.TILE_ELEMENTS[device_kind(x)] // (2 * FINE.window * batch.numel()))
    runs = [slice(start, start + size) for start in range(0, points, size)]

    field = line.spread(runs, length)

    # Σ c uᵏ for k up to the order, and the largest node value in each window.
    found = field.new_empty((need.order + 2, *batch, points))
    for run in runs:
        distances, terms = line.windows(run)
        values = field.gather(-1, _window_indices(line.nodes[..., run])).view_as(terms)
        for power in range(need.order + 1):
            found[power, ..., run] = terms.mul_(distances if power else values).sum(-1)
        found[-1, ..., run] = values.amax(-1) if need.logs else 0
    found = found.scatter(-1, line.order.expand_as(found), found)[..., : x.shape[-2]]

    step = line.step[..., 0] if isinstance(line.step, Tensor) else line.step
    zeroth, *powers = found[:-1] * (step * (FINE.normaliser / FINE.spacing))
    moments = [2 * powers[0]] if need.order else []
    moments += [4 * powers[1] - zeroth / 2] if need.order > 1 else []
    if leave_one_out:
        zeroth = zeroth - (1 if weights is None else weights)
    if need.logs:
        # Columns whose window misses a row's leave no trace in it. They add at most error².
        mass = (x if y is None else y).shape[-2] if weights is None else 1
        floors = (found[-1] + FINE.error * mass) * floor_share(x.dtype)
        if underflowing_rows(zeroth, floors, need).any():
            return None
    return [zeroth, *(moment[..., None] for moment in moments)]
