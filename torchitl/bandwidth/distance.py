"""The width that keeps typical pairs of samples within the kernel's reach."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl._core.devices import can_read
from torchitl._core.order import Values, median_of_positive
from torchitl.bandwidth._operator import apply_rule
from torchitl.kernels.torch.tiled import row_tiles

_ALL_PAIRS_UP_TO = 64
_WIDE = 64  # dimensions
_PAIRS = _ALL_PAIRS_UP_TO * (_ALL_PAIRS_UP_TO - 1) // 2
# Steps of the R2 sequence, in 2^-32. It covers the square of pairs more evenly than chance would.
_STEPS = 3242174889, 2447445414


def median(x: Tensor, *, weights: Tensor | None = None) -> Tensor:
    """Half the median of the non-zero distances between samples.

    A typical pair then has the kernel value 1/e, in any dimension. Above 64 samples the median is
    taken over a fixed choice of 2016 pairs, so it is repeatable and draws no random number.

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        weights: (..., N). Samples of weight 0 are ignored.

    Returns:
        (..., 1, 1), or a scalar for (N,) samples.

    Example:
        >>> median(torch.tensor([0.0, 0.5, 3.0]))
        tensor(1.2500)
    """
    return apply_rule(__name__, x, weights, per_dimension=False)


def width_of(points: Tensor, present: Tensor | None) -> Values:
    if present is None and can_read(points) and points.numel():
        found = _compiled_median(points)
        if found is not None:
            return found / 2
    if present is not None:
        # Padding moves to the end, and becomes a copy of the first sample.
        present, order = present.to(torch.uint8).sort(dim=-1, descending=True, stable=True)
        points = points.take_along_dim(order[..., None], -2)
        points = points.where(present[..., None] != 0, points[..., :1, :])
    extent = (points.amax(-2) - points.amin(-2)).amax(-1)[..., None, None]
    typical = median_of_positive(_distances(*_subsample(points, present)))[..., None]
    # If all chosen pairs are ties, the few other samples set the scale.
    return torch.where(typical > 0, typical, extent) / 2


def _compiled_median(points: Tensor) -> Any:
    """The usual case, many times faster. None if all pairs tie, or squares are out of range."""
    from torchitl.bandwidth._pair_median import median_distances

    *batch, size, dimensions = points.shape
    sets = points.contiguous().numpy().reshape(-1, size, dimensions)
    medians = median_distances(sets, *_cached_pairs(size, dimensions))
    in_range = np.count_nonzero((medians > 1e-140) & (medians < math.inf)) == len(medians)
    return medians.reshape(*batch, 1, 1) if in_range else None


@functools.lru_cache(maxsize=16)
def _cached_pairs(size: int, dimensions: int) -> list[Any]:
    """The samples that `_distances` would pair after `_subsample`."""
    cpu = torch.device("cpu")
    chosen = (
        _scattered(size, cpu)
        if _is_subsampled(size, dimensions)
        else torch.arange(size, device=cpu)
    )
    return [chosen[each].numpy().astype(np.uint64) for each in _pairs(len(chosen), cpu, None)]


def _is_subsampled(size: int, dimensions: int) -> bool:
    """In many dimensions the distances among 64 samples are as good as any."""
    return size > _ALL_PAIRS_UP_TO and dimensions >= _WIDE


def _subsample(points: Tensor, present: Tensor | None) -> tuple[Tensor, Tensor | None]:
    size, dimensions = points.shape[-2:]
    if not _is_subsampled(size, dimensions):
        return points, present
    if present is None:
        return _take(points, _scattered(size, points.device)), None
    count = present.sum(-1, keepdim=True).clamp(min=_ALL_PAIRS_UP_TO)
    return _take(points, _scattered(count, points.device)), present[..., :_ALL_PAIRS_UP_TO]


def _scattered(count: Tensor | int, device: torch.device) -> Tensor:
    """One index from each of 64 runs, at varying places, as interleaved classes defeat a stride."""
    numbers = torch.arange(_ALL_PAIRS_UP_TO, device=device)
    start, end = numbers * count // _ALL_PAIRS_UP_TO, (numbers + 1) * count // _ALL_PAIRS_UP_TO
    return start + ((numbers * _STEPS[0] & 0xFFFFFFFF) * (end - start) >> 32)


def _distances(points: Tensor, present: Tensor | None) -> Tensor:
    """Of the chosen pairs, (..., pairs)."""
    size = points.shape[-2]
    first, second = _pairs(size, points.device, present)
    # A few pairs at a time: all at once would be many times the size of a small, wide batch.
    runs = row_tiles(first[..., None], points.numel() // size)
    differences = (
        _take(points, first[..., run]).sub_(_take(points, second[..., run])) for run in runs
    )
    return torch.cat([_lengths(each) for each in differences], -1)


def _pairs(size: int, device: torch.device, present: Tensor | None) -> tuple[Tensor, Tensor]:
    """Two indices for each pair. A pair of equal indices counts as a tie."""
    if present is None and size <= _ALL_PAIRS_UP_TO:
        every = torch.tril_indices(size, size, -1 if size > 1 else 0, device=device)
        return every[0], every[1]
    count = size if present is None else present.sum(-1, keepdim=True).clamp(min=1)
    numbers = torch.arange(1, _PAIRS + 1, device=device)
    first, apart = ((numbers * step & 0xFFFFFFFF) for step in _STEPS)
    first = first * count >> 32
    second = (first + 1 + (apart * (count - 1) >> 32)) % count
    if isinstance(count, Tensor):
        every = torch.tril_indices(_ALL_PAIRS_UP_TO, _ALL_PAIRS_UP_TO, -1, device=device)
        first = first.where(count > _ALL_PAIRS_UP_TO, every[0] * (every[0] < count))
        second = second.where(count > _ALL_PAIRS_UP_TO, every[1] * (every[0] < count))
    return first, second


def _take(points: Tensor, indices: Tensor) -> Tensor:
    if indices.ndim == 1:
        return points.index_select(-2, indices)
    return points.take_along_dim(indices[..., None], -2)


def _lengths(vectors: Tensor) -> Tensor:
    if vectors.shape[-1] == 1:
        return vectors.abs_().squeeze(-1)
    # Each at unit scale, where its squares neither overflow nor vanish.
    unit = vectors.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(vectors.dtype).tiny)
    return torch.linalg.vector_norm(vectors.div_(unit), dim=-1) * unit.squeeze(-1)
