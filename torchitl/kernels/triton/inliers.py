"""The first step of the default width, which drops far outliers. A small set takes one launch."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels.operations import rms_width as rule
from torchitl.kernels.triton.launch import launch, power_of_two_from

_TILE = 4096  # elements
_MAX_ROWS, _MAX_ELEMENTS = 4096, 2**18  # one program takes a whole set

_MOSTLY_TIED, _FAR_SQUARED = tl.constexpr(rule.MOSTLY_TIED), tl.constexpr(rule.FAR**2)
_MEDIAN = tl.constexpr(0.5 - rule.LEVEL_MARGIN)
_BULK = tl.constexpr(rule.BULK - rule.LEVEL_MARGIN)
_LARGEST_KEY = tl.constexpr(2**63 - 1)


class Inliers(NamedTuple):
    weights: Tensor  # (B, N), in any unit
    origins: Tensor  # (B,): the index of one that has weight
    tied: Tensor  # (B,): not 0 where most samples are equal


def fits_one_program(points: Tensor) -> bool:
    count, dimensions = points.shape[-2:]
    return count <= _MAX_ROWS and count * dimensions <= _MAX_ELEMENTS


def by_sorting(points: Tensor, weights: Tensor | None) -> Inliers:
    kept, tied = rule.inliers(rule.RmsWidth(points, weights))
    return Inliers(kept.contiguous(), kept.argmax(1), tied[:, 0].long())


def by_bisection(points: Tensor, weights: Tensor | None) -> Inliers:
    sets, count, dimensions = points.shape
    kept = points.new_empty((sets, count), dtype=torch.float64)
    found = Inliers(kept, *(points.new_empty(sets, dtype=torch.int64) for _ in range(2)))
    chunk = min(128, power_of_two_from(dimensions))
    launch(
        _find_inliers, (sets,), points, weights, kept.new_empty((sets, dimensions)), *found,
        count, dimensions, BLOCK=512 if count <= 512 else _MAX_ROWS, ROWS=_TILE // chunk,
        CHUNK=chunk, num_warps=8,
    )  # fmt: skip
    return found


@triton.jit
def _own_weights(weights: tl.tensor, rows: tl.tensor, count: tl.tensor) -> tl.tensor:
    if weights is None:
        own = tl.where(rows < count, 1 / count.to(tl.float64), 0.0)
    else:
        own = tl.load(weights + tl.program_id(0).to(tl.int64) * count + rows, rows < count, 0.0)
    return own.to(tl.float64)


@triton.jit
def _tile_of(
    points: tl.tensor, rows: tl.tensor, k: tl.tensor, count: tl.tensor, dimensions: tl.tensor
) -> tl.tensor:
    valid = (rows < count) & (k < dimensions)
    return tl.load(points + rows * dimensions + k, valid, 0.0).to(tl.float64)


@triton.jit
def _squared_distances(
    points: tl.tensor,
    centre: tl.tensor,
    scratch: tl.tensor,
    count: tl.tensor,
    dimensions: tl.tensor,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    for top in range(0, count, ROWS):
        rows, squares = top + tl.arange(0, ROWS)[:, None], tl.full((ROWS, CHUNK), 0, tl.float64)
        for base in range(0, dimensions, CHUNK):
            k = base + tl.arange(0, CHUNK)[None, :]
            gaps = _tile_of(points, rows, k, count, dimensions)
            gaps -= tl.load(centre + k, k < dimensions, 0.0)
            squares += gaps * gaps
        tl.store(scratch + rows, tl.sum(squares, 1, keep_dims=True), rows < count)
    tl.debug_barrier()
    every = tl.arange(0, BLOCK)
    return tl.load(scratch + every, every < count, 0.0)


@triton.jit
def _quantile(values: tl.tensor, weights: tl.tensor, level: tl.constexpr) -> tl.tensor:
    """Of values that are not negative, and so have the order of their bits."""
    keys = values.to(tl.int64, bitcast=True) & _LARGEST_KEY
    low, high = tl.min(keys), tl.max(keys)
    while low < high:
        below = keys <= low + ((high - low) >> 1)
        if tl.sum(tl.where(below, weights, 0.0)) >= level:
            high = tl.max(tl.where(below, keys, 0))
        else:
            low = tl.min(tl.where(below, _LARGEST_KEY, keys))
    return low.to(tl.float64, bitcast=True)


@triton.jit(do_not_specialize=["count", "dimensions"])
def _find_inliers(
    points: tl.tensor,
    weights: tl.tensor,
    mean: tl.tensor,
    kept: tl.tensor,
    origins: tl.tensor,
    tied: tl.tensor,
    count: tl.tensor,
    dimensions: tl.tensor,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    which = tl.program_id(0).to(tl.int64)
    points += which * count * dimensions
    mean += which * dimensions
    kept += which * count
    for base in range(0, dimensions, CHUNK):
        k, sums = base + tl.arange(0, CHUNK)[None, :], tl.full((ROWS, CHUNK), 0, tl.float64)
        for top in range(0, count, ROWS):
            rows = top + tl.arange(0, ROWS)[:, None]
            sums += _own_weights(weights, rows, count) * _tile_of(
                points, rows, k, count, dimensions
            )
        tl.store(mean + k, tl.sum(sums, 0, keep_dims=True), k < dimensions)
    tl.debug_barrier()

    every = tl.arange(0, BLOCK)
    own = _own_weights(weights, every, count)
    squares = _squared_distances(points, mean, kept, count, dimensions, BLOCK, ROWS, CHUNK)
    median = _quantile(squares, own, _MEDIAN)
    # Beside a huge outlier all distances round to one, a smaller outlier's too. So count ties.
    ties = tl.where(squares == median, own, 0.0)
    through = tl.sum(tl.where(squares < median, own, 0.0)) + tl.cumsum(ties)
    typical = tl.min(tl.where((ties > 0) & (through >= _MEDIAN), every, count - 1))
    tl.debug_barrier()

    centre = points + typical * dimensions
    squares = _squared_distances(points, centre, kept, count, dimensions, BLOCK, ROWS, CHUNK)
    mostly_tied = tl.sum(tl.where(squares == 0, own, 0.0)) > _MOSTLY_TIED
    limit = tl.where(mostly_tied, math.inf, _quantile(squares, own, _BULK) * _FAR_SQUARED)
    tl.debug_barrier()
    tl.store(kept + every, tl.where(squares <= limit, own, 0.0), every < count)
    tl.store(origins + which, typical)
    tl.store(tied + which, tl.where(mostly_tied, 1, 0))
