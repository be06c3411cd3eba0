"""The inputs and outputs of the kernels: contiguous tensors with one batch axis."""

from collections.abc import Callable
from typing import NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels.pairs import Moments, Pairs, Width

_EXPONENT_BITS = tl.constexpr(0x7FF << 52)  # of a float64


class Job(NamedTuple):
    """See `Pairs`."""

    x: Tensor  # (B, N, d)
    y: Tensor  # (B, M, d)
    sigma: Width  # a number, (B, 1, 1) or (B, 1, d)
    weights: Tensor | None  # (B, M)
    offsets: Tensor | None  # (B, M)
    symmetric: bool  # y is x, and so has a diagonal
    leave_one_out: bool

    @classmethod
    def of(cls, pairs: Pairs) -> Self:
        x, y, sigma, weights, offsets, leave_one_out = pairs
        points = with_one_batch_axis(x, 2)
        return cls(
            points,
            points if y is None else with_one_batch_axis(y, 2),
            sigma if isinstance(sigma, float) else with_one_batch_axis(sigma, 2),
            None if weights is None else with_one_batch_axis(weights, 1),
            None if offsets is None else with_one_batch_axis(offsets, 1),
            y is None,
            leave_one_out,
        )

    @property
    def widths(self) -> int:
        """How many values σ has in a set: 1 or d."""
        return 1 if isinstance(self.sigma, float) else self.sigma.shape[2]

    @property
    def sigma_arguments(self) -> tuple[Tensor | None, float]:
        """For `load_sigma`. A number is passed as one, since filling a tensor takes a launch."""
        return (None, self.sigma) if isinstance(self.sigma, float) else (self.sigma, 0.0)

    @property
    def total_weight(self) -> int:
        """Of a set's columns, where logarithms are wanted: the weights then add up to 1."""
        return self.y.shape[1] if self.weights is None else 1


def has_one_width(sigma: Width) -> bool:
    return isinstance(sigma, float) or sigma.shape[-1] == 1


def with_one_batch_axis(tensor: Tensor, own_axes: int) -> Tensor:
    if tensor.ndim != own_axes + 1:
        tensor = tensor.reshape(-1, *tensor.shape[-own_axes:])
    return tensor.contiguous()


@triton.jit
def load_sigma(sigma: tl.tensor, fixed_sigma: tl.tensor, at: tl.tensor) -> tl.tensor:
    """In float64."""
    return (
        tl.full((), fixed_sigma, tl.float64)
        if sigma is None
        else tl.load(sigma + at).to(tl.float64)
    )


@triton.jit
def split_scale(sigma: tl.tensor) -> tl.tuple:
    """1/2σ as a power of two and the rest. The power rounds nothing, so it may come before a
    subtraction, and brings the points into range."""
    scale = 0.5 / sigma
    power = (scale.to(tl.int64, bitcast=True) & _EXPONENT_BITS).to(tl.float64, bitcast=True)
    return power, scale / power


class Sums(NamedTuple):
    """See `Moments`. Programs that share a row each write their own copy, along a leading axis."""

    zeroth: Tensor  # (B, N)
    first: Tensor | None  # (B, N, d)
    second: Tensor | None  # (B, N, 1) or (B, N, d), as σ is

    @classmethod
    def empty(cls, job: Job, order: int, copies: int = 1) -> Self:
        x = job.x
        sets, count, dimensions = x.shape
        rows = (sets, count) if copies == 1 else (copies, sets, count)
        return cls(
            x.new_empty(rows),
            x.new_empty((*rows, dimensions)) if order > 0 else None,
            x.new_empty((*rows, job.widths)) if order > 1 else None,
        )

    def merged(self) -> "Sums":
        """The total of the copies."""
        return self if self.zeroth.ndim == 2 else self._each(lambda copies: copies.sum(0))

    def as_moments(self, x: Tensor, shift: Tensor | None) -> Moments:
        """With the batch axes of `x`."""
        sums = self._each(lambda sums: sums.view(x.shape[:-1] + sums.shape[2:]))
        return Moments(*sums, None if shift is None else shift.view(x.shape[:-1]))

    def _each(self, change: Callable[[Tensor], Tensor]) -> "Sums":
        return Sums(
            change(self.zeroth), *(each if each is None else change(each) for each in self[1:])
        )
