"""The width that keeps typical pairs of samples within the kernel's reach."""

import functools

import torch
from torch import Tensor

from torchitl._core.devices import can_read
from torchitl.bandwidth._operator import apply_rule, quick_width
from torchitl.kernels.operations.pair_median import PairMedian, chosen_pairs, median_distance

_remembered_pairs = functools.lru_cache(maxsize=16)(chosen_pairs)


def median(x: Tensor, *, weights: Tensor | None = None) -> Tensor:
    """Half the median of the non-zero distances between samples.

    A typical pair then has the kernel value 1/e, in any dimension. Above 64 samples the median is
    taken over a fixed choice of 2016 pairs, so it draws no random number, but it changes by a few
    percent with the order of the rows. `robust_rms` does not.

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        weights: (..., N). Samples of weight 0 are ignored.

    Returns:
        (..., 1, 1), or a scalar for (N,) samples.

    Example:
        >>> median(torch.tensor([0.0, 0.5, 3.0]))
        tensor(1.2500)
    """
    width = quick_width("median", x, weights)
    return apply_rule(__name__, x, weights, per_dimension=False) if width is None else width


def width_of(points: Tensor, present: Tensor | None) -> Tensor:
    size, dimensions = points.shape[-2:]
    if present is None:
        choose = _remembered_pairs if can_read(points) else chosen_pairs
        first, second = choose(size, dimensions, points.device, None)
    else:
        # The pairs are chosen as if the padding were at the end.
        kept, order = present.to(torch.uint8).sort(dim=-1, descending=True, stable=True)
        pairs = chosen_pairs(size, dimensions, points.device, kept)
        first, second = (order.gather(-1, each) for each in pairs)
    typical = median_distance(PairMedian(points, first, second))[..., None]
    if can_read(typical) and typical.all():
        return typical / 2
    # If all chosen pairs are ties, the few other samples set the scale.
    if present is not None:
        points = points.where(present[..., None], points.take_along_dim(order[..., :1, None], -2))
    extent = (points.amax(-2) - points.amin(-2)).amax(-1)[..., None, None]
    return torch.where(typical > 0, typical, extent) / 2
