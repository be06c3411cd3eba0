"""The torch back end: a few rows at a time, on any device.

`differentiable_moments` is also the reference that `torch.func` and second derivatives go through.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl._core.devices import can_synchronise, device_kind, widest_float
from torchitl.kernels.pairs import MAX_EXPONENT, Geometry, Moments, Need, Pairs
from torchitl.kernels.torch import series
from torchitl.kernels.torch.differences import Differences
from torchitl.kernels.torch.products import Products

_COPIES = 8
_LOG2_E = math.log2(math.e)


def moments(pairs: Pairs, need: Need) -> Moments:
    """See `Backend`."""
    if pairs.x.numel() and series.series_fits(pairs) and can_synchronise(pairs.x):
        sums = series.series_sums(pairs, need)
        if sums is not None:
            return _as_moments(pairs, need, sums, by_series=True)
    return _sum_tiles(pairs, need, Products.if_it_pays(pairs) or _differences(pairs, need))


def geometry_for_whole_matrix(pairs: Pairs, in_logs: bool) -> Geometry | None:
    """See `GeometryOf`. It declines if the differences of all pairs would not fit a tile."""
    if products := Products.if_it_pays(pairs):
        return products
    differences = Differences(pairs, in_logs)
    return differences if len(row_tiles(pairs.x, differences.elements_per_row)) == 1 else None


def _differences(pairs: Pairs, need: Need) -> Differences:
    return Differences(pairs, in_logs=need.logs or pairs.offsets is not None)


def differentiable_moments(pairs: Pairs, need: Need) -> Moments:
    """The moments in operations that every autograd mode can follow."""
    return _sum_tiles(pairs, need, _differences(pairs, need))


def differentiable_runs(
    pairs: Pairs, *, products: bool
) -> list[tuple[slice, Callable[[Pairs, Need], Moments]]]:
    """Runs of rows, each with its own `differentiable_moments`.

    `products` allows matrix products where they are exact, which suits only the zeroth moment.
    """
    exact = Products.if_it_pays(pairs) if products else None
    if exact is None:
        runs = row_tiles(pairs.x, (pairs.x if pairs.y is None else pairs.y).numel())
    else:  # each run prepares all columns again, which must stay a small part of it
        runs = row_tiles(pairs.x, exact.elements_per_row, least=thresholds.MATMUL_MIN_ROWS)

    def of_run(rows: slice, pairs: Pairs, need: Need) -> Moments:
        geometry = _differences(pairs, need) if exact is None else Products(pairs, exact.dtypes[0])
        return _as_moments(pairs, need, _sum_tile(pairs, need, geometry, rows))

    return [(rows, functools.partial(of_run, rows)) for rows in runs]


def is_small(x: Tensor, y: Tensor | None) -> bool:
    """Whether the differences of all pairs fit one tile, with the copies that autograd keeps."""
    elements = _COPIES * x.numel() * (x if y is None else y).shape[-2]
    return elements <= thresholds.TILE_ELEMENTS[device_kind(x)]


def row_tiles(x: Tensor, elements_per_row: int, least: int = 1) -> list[slice]:
    """Runs of rows whose temporaries have a bounded size. A compiler gets one run, to fuse."""
    count = x.shape[-2]
    if torch.compiler.is_compiling():
        return [slice(0, count)]
    step = max(least, thresholds.TILE_ELEMENTS[device_kind(x)] // max(1, elements_per_row))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _sum_tiles(pairs: Pairs, need: Need, geometry: Products | Differences) -> Moments:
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


def nan_unless_finite(x: Tensor, y: Tensor | None) -> Tensor:
    """NaN for each set that is not finite, and 0 for the others, (...). An infinite point is
    merely far from the rest, which would pass unnoticed."""
    found = (x.detach() * 0).sum((-2, -1))
    return found if y is None else found + nan_unless_finite(y, None)


def _as_moments(
    pairs: Pairs, need: Need, results: list[Tensor], by_series: bool = False
) -> Moments:
    zeroth, *higher = (each.to(pairs.x.dtype) for each in results[: need.order + 1])
    # In a plain total, a point that is not finite shows through its difference from itself.
    if by_series or pairs.y is not None or need.rows or need.logs:
        spoilt = nan_unless_finite(pairs.x, pairs.y)[..., None]
        zeroth, higher = zeroth + spoilt, [each + spoilt[..., None] for each in higher]
    return Moments(
        zeroth,
        higher[0] if need.order > 0 else None,
        higher[1] if need.order > 1 else None,
        results[-1].to(widest_float(pairs.x.device)) if need.logs and not by_series else None,
    )


def _sum_tile(pairs: Pairs, need: Need, geometry: Geometry, rows: slice) -> list[Tensor]:
    """The tile's moments, followed by its shifts if there are any."""
    exponents = geometry.exponents(rows)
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
    # On the CPU, exp is many times slower than exp2 where it underflows.
    terms = (exponents * _LOG2_E).exp2() if device_kind(exponents) == "cpu" else exponents.exp()
    if weights is not None:
        terms = terms * weights
    return [terms.sum(-1), *geometry.moments(terms, rows, need.order), *shifts]
