"""The width that keeps typical pairs of samples within the kernel's reach."""

import functools
import math

import torch
from torch import Tensor

from torchitl._order import median_of_positive
from torchitl.bandwidth._shared import as_width, detached_points
from torchitl.kernels.devices import can_read
from torchitl.kernels.tiled import row_tiles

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
    points, present = detached_points(x, weights)
    if present is not None:
        # Padding moves to the end, and becomes a copy of the first sample.
        present, order = present.to(torch.uint8).sort(dim=-1, descending=True, stable=True)
        points = points.take_along_dim(order[..., None], -2)
        points = points.where(present[..., None] != 0, points[..., :1, :])
    extent = (points.amax(-2) - points.amin(-2)).amax(-1)[..., None, None]
    if points.shape[-1] >= _WIDE:
        points, present = _subsample(points, present)
    typical = median_of_positive(_distances(points, present))[..., None]
    # If all chosen pairs are ties, the few other samples set the scale.
    return as_width(torch.where(typical > 0, typical, extent) / 2, x)


def _subsample(points: Tensor, present: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """At most 64 samples. In many dimensions their distances are as good as any."""
    size = points.shape[-2]
    if size <= _ALL_PAIRS_UP_TO:
        return points, present
    numbers = torch.arange(_ALL_PAIRS_UP_TO, device=points.device)
    if present is None:
        return _take(points, _scattered(numbers, size)), None
    count = present.sum(-1, keepdim=True).clamp(min=_ALL_PAIRS_UP_TO)
    return _take(points, _scattered(numbers, count)), present[..., :_ALL_PAIRS_UP_TO]


def _scattered(numbers: Tensor, count: Tensor | int) -> Tensor:
    """One index from each of 64 runs, at varying places, as interleaved classes defeat a stride."""
    start, end = numbers * count // _ALL_PAIRS_UP_TO, (numbers + 1) * count // _ALL_PAIRS_UP_TO
    return start + ((numbers * _STEPS[0] & 0xFFFFFFFF) * (end - start) >> 32)


def _distances(points: Tensor, present: Tensor | None) -> Tensor:
    """Of the chosen pairs, (..., pairs)."""
    *batch, size, dimensions = points.shape
    if present is None and can_read(points):
        if dimensions >= _WIDE and size > 1 and points.numel():  # this copies no coordinates
            found = torch.stack(
                [torch.pdist(each) for each in points.reshape(-1, size, dimensions)]
            )
            if _in_range(found):
                return found.reshape(*batch, -1)
        first, second = _cached_pairs(size)
    else:
        first, second = _pairs(size, points.device, present)
    # A few pairs at a time: all at once would be many times the size of a small, wide batch.
    runs = row_tiles(first[..., None], points.numel() // size)
    differences = (
        _take(points, first[..., run]).sub_(_take(points, second[..., run])) for run in runs
    )
    return torch.cat([_lengths(each) for each in differences], -1)


def _in_range(lengths: Tensor) -> bool:
    """Whether no square can have overflowed or vanished."""
    least, greatest = lengths.aminmax()
    return bool(least > 1e-15 and greatest < math.inf)


@functools.lru_cache(maxsize=8)
def _cached_pairs(size: int) -> tuple[Tensor, Tensor]:
    return _pairs(size, torch.device("cpu"), None)


def _pairs(size: int, device: torch.device, present: Tensor | None) -> tuple[Tensor, Tensor]:
    """Two indices for each pair. A pair of equal indices counts as a tie."""
    if present is None and torch.compiler.is_compiling():  # one graph must serve every size
        present = torch.ones(size, dtype=torch.bool, device=device)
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
    if can_read(vectors) and vectors.numel():
        lengths = torch.linalg.vector_norm(vectors, dim=-1)
        if _in_range(lengths):
            return lengths
    # Each at unit scale, where its squares neither overflow nor vanish.
    unit = vectors.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(vectors.dtype).tiny)
    return torch.linalg.vector_norm(vectors.div_(unit), dim=-1) * unit.squeeze(-1)
