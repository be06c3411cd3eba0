"""The series in one dimension, in plain torch, for any device with float64.

`kernels.quadrature` has the idea. The points are sorted, and every gap wider than a window is
shortened to one, so an error 1e12 widths from the rest adds only one window to the grid.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl._core.devices import device_kind, widest_float
from torchitl.kernels.pairs import Need, Pairs, Width
from torchitl.kernels.quadrature import COARSE, FINE, TOLERANCE


def series_fits(pairs: Pairs) -> bool:
    """Whether the points lie on a line, and the sets are large enough."""
    x, y = pairs.x, pairs.x if pairs.y is None else pairs.y
    count, partners = x.shape[-2], y.shape[-2]
    return (
        x.shape[-1] == 1
        and count * partners >= thresholds.LINE_MIN_PARTNERS[device_kind(x)] * (count + partners)
        and widest_float(x.device) == torch.float64
    )


def block_capacity(points: int) -> int:
    """The most windows that a grid may be long. More would mean points too scattered for one."""
    per_block = thresholds.SERIES_MIN_POINTS_PER_CELL[1] * FINE.window / COARSE.window
    return 16 + int(points / per_block)


def floor_share(dtype: torch.dtype) -> float:
    """The share of the largest node value near it from which a sum is right in its logarithm."""
    return FINE.error / TOLERANCE[dtype.itemsize]


def faint_rows(zeroth: Tensor, floors: Tensor | float, need: Need) -> Tensor:
    """The rows whose sums, or whose set's total, fall below the floors. NaN is not faint."""
    if need.rows:
        return zeroth < floors
    return ((zeroth - floors).sum(-1, keepdim=True) < 0).expand(zeroth.shape)


class Line(NamedTuple):
    """The rows and the columns together, in ascending order. All are (..., points)."""

    order: Tensor  # each point's index among the rows followed by the columns
    nodes: Tensor  # the first node of its window
    places: Tensor  # how many spacings it lies after that node
    weights: Tensor | None  # 0 for a point that is only a row

    @classmethod
    def of(cls, x: Tensor, y: Tensor | None, sigma: Width, weights: Tensor | None) -> Self:
        if y is not None:
            weights = torch.ones_like(y[..., 0]) if weights is None else weights
            x, weights = torch.cat([x, y], -2), torch.nn.functional.pad(weights, (x.shape[-2], 0))
        values, order = x[..., 0].contiguous().sort(stable=True)
        values = values.double()
        spacing = (
            2 * FINE.spacing * (sigma[..., 0].double() if isinstance(sigma, Tensor) else sigma)
        )
        # A remainder is exact, so points far from the origin lose nothing.
        rests = values.remainder(spacing)
        strides = (
            values.diff(prepend=values[..., :1]) - rests.diff(prepend=rests[..., :1])
        ) / spacing
        nodes = strides.round_().nan_to_num_(0).clamp_(0, FINE.window).long().cumsum(-1)
        places = rests / spacing + (FINE.window // 2 - 1)
        return cls(order, nodes, places, None if weights is None else weights.gather(-1, order))

    def windows(self, run: slice) -> tuple[Tensor, Tensor, Tensor]:
        """For a run of points: their nodes, flattened; the distances u to those; and exp(-2u²)."""
        steps = torch.arange(FINE.window, device=self.nodes.device)
        distances = (self.places[..., run, None] - steps).mul_(FINE.spacing)
        nodes = (self.nodes[..., run, None] + steps).flatten(-2)
        return nodes, distances, distances.square().mul_(-2).exp_()


def series_sums(pairs: Pairs, need: Need) -> list[Tensor] | None:
    """The moments, or None if the points are too scattered or a sum is too faint for a grid.

    This waits for the device, to learn the grid's length and whether a sum is faint.
    """
    x, y, sigma, weights, offsets, leave_one_out = pairs
    if offsets is not None and offsets.any():
        return None
    line = Line.of(x, y, sigma, weights)
    batch, points = x.shape[:-2], line.nodes.shape[-1]
    length = int(line.nodes.max()) + FINE.window
    if length > block_capacity(points) * FINE.window:
        return None
    step = max(1, thresholds.TILE_ELEMENTS[device_kind(x)] // (4 * FINE.window * batch.numel()))
    runs = [slice(start, start + step) for start in range(0, points, step)]

    field = line.places.new_zeros((*batch, length))
    for run in runs:
        nodes, _, terms = line.windows(run)
        terms = terms if line.weights is None else terms.mul_(line.weights[..., run, None])
        field.scatter_add_(-1, nodes, terms.flatten(-2))

    # Σ c uᵏ for k up to the order, and the largest node value in each window.
    found = field.new_empty((need.order + 2, *batch, points))
    for run in runs:
        nodes, distances, terms = line.windows(run)
        values = field.gather(-1, nodes).view_as(terms)
        for power in range(need.order + 1):
            found[power, ..., run] = terms.mul_(distances if power else values).sum(-1)
        found[-1, ..., run] = values.amax(-1) if need.logs else 0
    found = found.scatter(-1, line.order.expand_as(found), found)[..., : x.shape[-2]]

    zeroth, *powers = found[:-1] * FINE.normaliser
    moments = [2 * powers[0]] if need.order else []
    moments += [4 * powers[1] - zeroth / 2] if need.order > 1 else []
    if leave_one_out:
        zeroth = zeroth - (1 if weights is None else weights)
    if need.logs:
        # Columns whose window misses a row's leave no trace in it. They add at most error².
        mass = (x if y is None else y).shape[-2] if weights is None else 1
        floors = (found[-1] + FINE.error * mass) * floor_share(x.dtype)
        if faint_rows(zeroth, floors, need).any():
            return None
    return [zeroth, *(moment[..., None] for moment in moments)]
