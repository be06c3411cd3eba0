"""The width that keeps typical pairs of samples within the kernel's reach."""

import functools

import torch
from torch import Tensor

from torchitl._core.devices import can_read
from torchitl._core.order import Values
from torchitl.bandwidth._operator import apply_rule
from torchitl.kernels.operations.pair_median import PairMedian, median_distance

_ALL_PAIRS_UP_TO = 64
_WIDE = 64  # dimensions
_PAIRS = _ALL_PAIRS_UP_TO * (_ALL_PAIRS_UP_TO - 1) // 2
# Steps of the R2 sequence, in 2^-32. It covers the square of pairs more evenly than chance would.
_STEPS = 3242174889, 2447445414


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
    return apply_rule(__name__, x, weights, per_dimension=False)


def width_of(points: Tensor, present: Tensor | None) -> Values:
    size, dimensions = points.shape[-2:]
    if present is None:
        choose = _remembered_pairs if can_read(points) else _chosen_pairs
        first, second = choose(size, dimensions, points.device, None)
    else:
        # The pairs are chosen as if the padding were at the end.
        kept, order = present.to(torch.uint8).sort(dim=-1, descending=True, stable=True)
        pairs = _chosen_pairs(size, dimensions, points.device, kept)
        first, second = (order.gather(-1, each) for each in pairs)
    typical = median_distance(PairMedian(points, first, second))[..., None]
    if can_read(typical) and (values := typical.numpy()).all():
        return values / 2
    # If all chosen pairs are ties, the few other samples set the scale.
    if present is not None:
        points = points.where(present[..., None], points.take_along_dim(order[..., :1, None], -2))
    extent = (points.amax(-2) - points.amin(-2)).amax(-1)[..., None, None]
    return torch.where(typical > 0, typical, extent) / 2


def _chosen_pairs(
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


_remembered_pairs = functools.lru_cache(maxsize=16)(_chosen_pairs)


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
