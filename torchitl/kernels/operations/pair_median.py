"""The median distance of chosen pairs of points, for the `median` rule. It has no gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.order import median_of_positive
from torchitl.kernels.engine import Operation
from torchitl.kernels.torch.tiled import row_tiles


class PairMedian(NamedTuple):
    """For each set, (..., 1), the median of those distances that are not 0; or 0 if all are."""

    points: Tensor  # (..., N, d)
    first: Tensor  # (pairs,) or (..., pairs): indices of points
    second: Tensor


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
