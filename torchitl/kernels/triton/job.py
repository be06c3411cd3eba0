"""The inputs and outputs of the kernels: contiguous tensors with one batch axis."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchitl.kernels.pairs import Moments, Pairs


class Job(NamedTuple):
    """See `Pairs`."""

    x: Tensor  # (B, N, d)
    y: Tensor  # (B, M, d)
    sigma: Tensor  # (B, 1, 1) or (B, 1, d)
    weights: Tensor | None  # (B, M)
    offsets: Tensor | None  # (B, M)
    symmetric: bool  # y is x, and so has a diagonal
    leave_one_out: bool

    @classmethod
    def of(cls, pairs: Pairs) -> Self:
        x, y, sigma, weights, offsets, leave_one_out = pairs
        points = _flat(x, 2)
        return cls(
            points,
            points if y is None else _flat(y, 2),
            _flat(sigma, 2)
            if isinstance(sigma, Tensor)
            else x.new_full((len(points), 1, 1), sigma, dtype=torch.float64),
            None if weights is None else _flat(weights, 1),
            None if offsets is None else _flat(offsets, 1),
            y is None,
            leave_one_out,
        )

    @property
    def total_weight(self) -> int:
        """Of a set's columns, where logarithms are wanted: the weights then add up to 1."""
        return self.y.shape[1] if self.weights is None else 1


def _flat(tensor: Tensor, own_axes: int) -> Tensor:
    return tensor.reshape(-1, *tensor.shape[-own_axes:]).contiguous()


class Sums(NamedTuple):
    """See `Moments`."""

    zeroth: Tensor  # (B, N)
    first: Tensor | None  # (B, N, d)
    second: Tensor | None  # (B, N, d)

    @classmethod
    def empty(cls, x: Tensor, order: int, dtype: torch.dtype, splits: int = 1) -> Self:
        """Programs that share a row each write their own copy, along a leading axis."""
        shape = x.shape if splits == 1 else (splits, *x.shape)
        return cls(
            x.new_empty(shape[:-1], dtype=dtype),
            x.new_empty(shape, dtype=dtype) if order > 0 else None,
            x.new_empty(shape, dtype=dtype) if order > 1 else None,
        )

    def merged(self, dtype: torch.dtype) -> "Sums":
        """The total of the copies."""
        return self if self.zeroth.ndim == 2 else self._each(lambda parts: parts.sum(0).to(dtype))

    def as_moments(self, x: Tensor, shift: Tensor | None) -> Moments:
        """With the batch axes and dtype of `x`."""
        sums = self._each(lambda sums: sums.to(x.dtype).view(x.shape[:-1] + sums.shape[2:]))
        return Moments(*sums, None if shift is None else shift.view(x.shape[:-1]))

    def _each(self, change: Callable[[Tensor], Tensor]) -> "Sums":
        return Sums(
            change(self.zeroth), *(each if each is None else change(each) for each in self[1:])
        )
