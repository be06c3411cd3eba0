"""Points centred and scaled for the two paths that take matrix products, `products` and `exact`.

Products give Σ c_ij z_j, the pull on a row, from which its moments follow by a subtraction.
"""

import math
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchitl._core.order import robust_centre
from torchitl.kernels.triton.job import Job
from torchitl.kernels.triton.launch import LOG2_E, blocks, launch, own_rows

TILE_ROWS = 128  # of a TF32 product
TILE_DEPTH = 16  # its coordinates; 32 spill on sm_80
_ROWS = 32

_TF32_BITS = tl.constexpr(-1 << 13)  # of a float32
_HALF_STEP = tl.constexpr(1 << 12)


class Standardised(NamedTuple):
    """Points z = (x - centre) / 2σ. The float32 forms are padded to whole tiles and chunks."""

    points: Tensor  # (B, N, d) in float64
    norms: Tensor  # (B, N) in float64: |z|²
    halves: Tensor | None  # (B, 2, N, d): the high and the low TF32 part
    transposed: Tensor | None  # (B, 2, d, N), in the order in which matrix units sum
    levels: Tensor | None  # (B, N): log2 exp(-|z|²), and -inf in the padding

    @classmethod
    def of(cls, x: Tensor, centre: Tensor, sigma: Tensor, split: bool) -> Self:
        sets, count, dimensions = x.shape
        padded = TILE_ROWS * blocks(count, TILE_ROWS)
        depth = TILE_DEPTH * blocks(dimensions, TILE_DEPTH)
        found = cls(
            torch.empty_like(x, dtype=torch.float64),
            x.new_empty((sets, count), dtype=torch.float64),
            x.new_empty((sets, 2, padded, depth)) if split else None,
            x.new_empty((sets, 2, depth, padded)) if split else None,
            x.new_empty((sets, padded)) if split else None,
        )
        launch(
            _standardise, (sets * padded // _ROWS,), x, centre, sigma, *found, count, padded,
            D=dimensions, DEPTH=depth, WIDTHS=sigma.shape[2], ROWS=_ROWS, CHUNK=TILE_DEPTH,
        )  # fmt: skip
        return found


def standardise(job: Job, split: bool) -> tuple[Standardised, Standardised]:
    """The rows and the columns, about one centre."""
    centre = robust_centre(job.y).contiguous()
    x = Standardised.of(job.x, centre, job.sigma, split)
    return x, x if job.symmetric else Standardised.of(job.y, centre, job.sigma, split)


@triton.jit
def split_tf32(values: tl.tensor) -> tl.tuple:
    """The nearest TF32 number, and as much of the remainder as a second one holds."""
    bits = values.to(tl.int32, bitcast=True) + _HALF_STEP
    high = (bits & _TF32_BITS).to(tl.float32, bitcast=True)
    bits = (values - high).to(tl.int32, bitcast=True)
    return high, (bits & _TF32_BITS).to(tl.float32, bitcast=True)


@triton.jit
def evens_first(tile: tl.tensor) -> tl.tensor:
    """Order each eight columns as 0 2 4 6 1 3 5 7. A thread holds columns 2i and 2i + 1 of a
    product, but i and i + 4 of a TF32 factor, so the one becomes the other with no shuffle."""
    pairs = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 8, 4, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2)), tile.shape)


@triton.jit(do_not_specialize=["count"])
def _standardise(
    x: tl.tensor,
    centre: tl.tensor,
    sigma: tl.tensor,
    points: tl.tensor,
    norms: tl.tensor,
    halves: tl.tensor,
    transposed: tl.tensor,
    levels: tl.tensor,
    count: tl.tensor,
    padded: tl.tensor,
    D: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTHS: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    which, rows = own_rows(padded, ROWS)
    inside, plane = rows < count, padded.to(tl.int64) * DEPTH
    squares = tl.full((ROWS, CHUNK), 0, tl.float64)
    for base in range(0, DEPTH, CHUNK):
        k = base + tl.arange(0, CHUNK)[None, :]
        at, valid = (which * count + rows[:, None]) * D + k, inside[:, None] & (k < D)
        z = tl.load(x + at, valid).to(tl.float64) - tl.load(centre + which * D + k, k < D)
        scales = 0.5 / tl.load(sigma + which * WIDTHS + k % WIDTHS).to(tl.float64)
        z = tl.where(valid, z * scales, 0.0)
        tl.store(points + at, z, valid)
        squares += z * z
        if halves is not None:
            parts = split_tf32(z.to(tl.float32))
            for half in tl.static_range(2):
                corner = (2 * which + half) * plane
                tl.store(halves + corner + rows[:, None].to(tl.int64) * DEPTH + k, parts[half])
                across = evens_first(tl.trans(parts[half]))
                at = corner + tl.trans(k).to(tl.int64) * padded + rows[None, :]
                tl.store(transposed + at, across)
    squared = tl.sum(squares, 1)
    tl.store(norms + which * count + rows, squared, inside)
    if levels is not None:
        tl.store(levels + which * padded + rows, tl.where(inside, squared * -LOG2_E, -math.inf))


@triton.jit
def pulls_to_moments(
    points: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    row_at: tl.tensor,
    active: tl.tensor,
    mass: tl.tensor,
    norms: tl.tensor,
    MIN_SHARE: tl.constexpr,
    D: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Turn Σ c_ij z_j and Σ c_ij z_j² into moments, in place, and say which rows keep a share of
    the terms that cancel. Ties and near ties fail here: they add to the terms, and pull nothing."""
    once_squared = tl.full((row_at.shape[0], CHUNK), 0, tl.float64)
    twice_squared = once_squared
    for base in range(0, D, CHUNK):
        k = base + tl.arange(0, CHUNK)[None, :]
        at, valid = row_at[:, None] * D + k, active[:, None] & (k < D)
        z, pull = tl.load(points + at, valid, 0.0), tl.load(first + at, valid, 0.0)
        once = mass[:, None] * z - pull
        tl.store(first + at, once, valid)
        once_squared += once * once
        if second is not None:
            twice = (once - pull) * z + tl.load(second + at, valid, 0.0)
            tl.store(second + at, twice, valid)
            twice_squared += twice * twice
    least = tl.abs(mass) * MIN_SHARE
    clear = tl.sqrt(tl.sum(once_squared, 1)) >= least * tl.sqrt(norms)
    if second is not None:
        clear &= tl.sqrt(tl.sum(twice_squared, 1)) >= least * norms
    return clear
