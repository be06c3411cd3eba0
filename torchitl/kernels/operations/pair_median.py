"""The median distance of chosen pairs of points, for the `median` rule. It has no gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.order import median_of_positive
from torchitl.kernels.engine import Operation
from torchitl.kernels.torch.tiled import row_tiles

_ALL_PAIRS_UP_TO = 64
_WIDE = 64  # dimensions
_PAIRS = _ALL_PAIRS_UP_TO * (_ALL_PAIRS_UP_TO - 1) // 2
# Steps of the R2 sequence, in 2^-32. It covers the square of pairs more evenly than chance would.
_STEPS = 3242174889, 2447445414


class PairMedian(NamedTuple):
    """For each set, (..., 1), the median of those distances that are not 0; or 0 if all are."""

    points: Tensor  # (..., N, d)
    first: Tensor  # (pairs,) or (..., pairs): indices of points
    second: Tensor


def chosen_pairs(
    size: int, dimensions: int, device: torch.device, present: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Two indices for each pair. In many dimensions, those among 64 samples are as good as any."""
    if size <= _ALL_PAIRS_UP_TO or dimensions < _WIDE:
        return _pairs(size, device, present)
    if present is None:
        count, kept = size, None
    else:
        count = present.sum(-1, keepdim=True).clamp(min=_ALL_PAIRS_UP_TO)  # type: ignore[assignment]
        kept = present[..., :_ALL_PAIRS_UP_TO]
    samples = _scattered(count, device)
    first, second = _pairs(_ALL_PAIRS_UP_TO, device, kept)
    return samples.gather(-1, first), samples.gather(-1, second)


def _scattered(count: Tensor | int, device: torch.device) -> Tensor:
    """One index from each of 64 runs, at varying places, as interleaved classes defeat a stride."""
    numbers = torch.arange(_ALL_PAIRS_UP_TO, device=device)
    start, end = numbers * count // _ALL_PAIRS_UP_TO, (numbers + 1) * count // _ALL_PAIRS_UP_TO
    return start + ((numbers * _STEPS[0] & 0xFFFFFFFF) * (end - start) >> 32)


def _pairs(size: int, device: torch.device, present: Tensor | None) -> tuple[Tensor, Tensor]:
    """Two indices for each pair. A pair of equal indices counts as a tie."""
    count = size if present is None else present.sum(-1, keepdim=True).clamp(min=1)
    few = min(size, _ALL_PAIRS_UP_TO)
    later, earlier = torch.tril_indices(few, few, -1 if few > 1 else 0, device=device)
    if present is not None:
        later, earlier = later * (later < count), earlier * (later < count)
    if size == few:
        return later, earlier
    numbers = torch.arange(1, _PAIRS + 1, device=device)
    first, apart = ((numbers * step & 0xFFFFFFFF) for step in _STEPS)
    first = first * count >> 32
    second = (first + 1 + (apart * (count - 1) >> 32)) % count
    if isinstance(count, Tensor):
        first, second = first.where(count > few, later), second.where(count > few, earlier)
    return first, second


def _reference(pairs: PairMedian) -> Tensor:
    points, first, second = pairs
    # A few pairs at a time: all at once would be many times the size of a small, wide batch.
    runs = row_tiles(first[..., None], points.numel() // points.shape[-2])
    differences = (
        _take(points, first[..., run]).sub_(_take(points, second[..., run])) for run in runs
    )
    return median_of_positive(torch.cat([_lengths(each) for each in differences], -1))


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


median_distance = Operation(PairMedian, reference=_reference, result=None)
