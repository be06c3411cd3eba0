"""The torch back end: a few rows at a time, on any device.

`differentiable_moments` is also the statement that `torch.func` and second derivatives go through.
"""

import math
from typing import Protocol

import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl._core.devices import device_kind, is_worth_waiting, widest_float
from torchitl.kernels.pairs import MAX_EXPONENT, Moments, Need, Pairs
from torchitl.kernels.torch import series
from torchitl.kernels.torch.products import MatrixProduct

_LOG2_E = math.log2(math.e)  # exp is many times slower than exp2 where it underflows


class Geometry(Protocol):
    """A way to get distances and moments, one tile of rows after the other."""

    elements_per_row: int

    def squared_distances(self, rows: slice) -> Tensor:
        """|t|², (..., rows, M)."""

    def moments(self, terms: Tensor, order: int) -> list[Tensor]:
        """The moments from the first up to `order`, of the rows last asked for."""


class Differences:
    """The geometry of explicit differences, which is exact wherever the points lie."""

    def __init__(self, pairs: Pairs, need: Need) -> None:
        # A float32 exponent of 100 is uncertain by 1e-5, so the log domain is worked in float64.
        self.in_logs = need.logs or pairs.offsets is not None
        dtype = widest_float(pairs.x.device) if self.in_logs else pairs.x.dtype
        # Coordinates come first, so that the long axis is the contiguous one.
        self.x = pairs.x.to(dtype).movedim(-1, 0).contiguous()
        self.y = self.x if pairs.y is None else pairs.y.to(dtype).movedim(-1, 0).contiguous()
        sigma = pairs.sigma
        self.scale = 0.5 / (
            sigma.to(dtype).movedim(-1, 0)[..., None] if isinstance(sigma, Tensor) else sigma
        )
        self.elements_per_row = self.y.numel()

    def squared_distances(self, rows: slice) -> Tensor:
        self.t = (self.x[..., rows, None] - self.y[..., None, :]) * self.scale
        squares = self.t * self.t
        return _fold(squares) if self.in_logs and not squares.requires_grad else squares.sum(0)

    def moments(self, terms: Tensor, order: int) -> list[Tensor]:
        found = []
        for _ in range(order):
            terms = terms * self.t
            found.append(terms.sum(-1).movedim(0, -1))
        return found


def _fold(values: Tensor) -> Tensor:
    """The sum over axis 0, in an order that the other axes' sizes cannot change. A shift may be as
    large as 1e24, and must cancel in the transposed pairs to the last bit."""
    while len(values) > 1:
        half = len(values) // 2
        folded = values[:half] + values[half : 2 * half]
        if len(values) % 2:
            folded[0] += values[-1]
        values = folded
    return values[0]


def moments(pairs: Pairs, need: Need) -> Moments:
    """See `Backend`."""
    x, y = pairs.x, pairs.x if pairs.y is None else pairs.y
    if x.numel() and series.series_fits(pairs) and is_worth_waiting(x, y.shape[-2]):
        sums = series.series_sums(pairs, need)
        if sums is not None:
            return _as_moments(pairs, need._replace(logs=False), sums)
    return _sum_tiles(pairs, need, MatrixProduct.if_it_pays(pairs) or Differences(pairs, need))


def differentiable_moments(pairs: Pairs, need: Need, rows: slice | None = None) -> Moments:
    """The moments of all rows or one run, in operations that every autograd mode can follow."""
    geometry = Differences(pairs, need)
    if rows is None:
        return _sum_tiles(pairs, need, geometry)
    return _as_moments(pairs, need, _sum_tile(pairs, need, geometry, rows))


def row_tiles(x: Tensor, elements_per_row: int) -> list[slice]:
    """Runs of rows whose temporaries have a bounded size. A compiler gets one run, to fuse."""
    count = x.shape[-2]
    if torch.compiler.is_compiling():
        return [slice(0, count)]
    step = max(1, thresholds.TILE_ELEMENTS[device_kind(x)] // max(1, elements_per_row))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _sum_tiles(pairs: Pairs, need: Need, geometry: Geometry) -> Moments:
    x, axis = pairs.x, pairs.x.ndim - 2
    tiles = row_tiles(x, geometry.elements_per_row)
    if len(tiles) == 1:
        return _as_moments(pairs, need, _sum_tile(pairs, need, geometry, tiles[0]))
    results: list[Tensor] = []
    for rows in tiles:
        parts = _sum_tile(pairs, need, geometry, rows)
        # Kept for a final `cat`, these small tensors would pin the large freed ones in the heap.
        results = results or [
            part.new_empty(x.shape[:-1] + part.shape[axis + 1 :]) for part in parts
        ]
        for result, part in zip(results, parts, strict=True):
            result.narrow(axis, rows.start, rows.stop - rows.start).copy_(part)
    return _as_moments(pairs, need, results)


def poison(x: Tensor, y: Tensor | None) -> Tensor:
    """NaN for each set that is not finite, and 0 for the others, (...). An infinite point is
    merely far from the rest, which would pass unnoticed."""
    found = (x.detach() * 0).sum((-2, -1))
    return found if y is None else found + poison(y, None)


def _as_moments(pairs: Pairs, need: Need, results: list[Tensor]) -> Moments:
    dtype, spoilt = pairs.x.dtype, poison(pairs.x, pairs.y)[..., None]
    return Moments(
        results[0].to(dtype) + spoilt,
        results[1].to(dtype) + spoilt[..., None] if need.order > 0 else None,
        results[2].to(dtype) + spoilt[..., None] if need.order > 1 else None,
        results[-1] if need.logs else None,
    )


def _sum_tile(pairs: Pairs, need: Need, geometry: Geometry, rows: slice) -> list[Tensor]:
    """The tile's moments, followed by its shifts if there are any."""
    exponents = -geometry.squared_distances(rows)
    weights = None if pairs.weights is None else pairs.weights[..., None, :]
    if pairs.leave_one_out:
        exponents.diagonal(rows.start, -2, -1).fill_(-math.inf)
    shifts = []
    if need.logs:
        present = exponents if weights is None else exponents.where(weights != 0, -math.inf)
        shifts = [present.detach().amax(-1).nan_to_num(0, 0, 0)]
        exponents = (exponents - shifts[0][..., None]).clamp(max=MAX_EXPONENT)
    elif pairs.offsets is not None:
        exponents = (exponents + pairs.offsets[..., None, :]).clamp(max=MAX_EXPONENT)
    terms = (exponents * _LOG2_E).exp2()
    if weights is not None:
        terms = terms * weights
    return [terms.sum(-1), *geometry.moments(terms, need.order), *shifts]
