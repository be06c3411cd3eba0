"""The geometry of explicit differences, which is exact wherever the points lie."""

import math

from torch import Tensor

from torchitl._core.devices import widest_float
from torchitl.kernels.pairs import Pairs


class Differences:
    """See `Geometry`. Every autograd mode can follow it."""

    def __init__(self, pairs: Pairs, in_logs: bool) -> None:
        # A float32 exponent of 100 is uncertain by 1e-5, so the log domain is worked in float64.
        self.in_logs, self.dtype = in_logs, pairs.x.dtype
        working = widest_float(pairs.x.device) if in_logs else self.dtype
        # Coordinates come first, so that the long axis is the contiguous one.
        self.x = self.y = pairs.x.to(working).movedim(-1, 0).contiguous()
        if pairs.y is not None:
            # An infinite point would be merely far from the other set, and pass unnoticed.
            self.x, self.y = (
                each.nan_to_num(math.nan, math.nan, math.nan)
                for each in (self.x, pairs.y.to(working).movedim(-1, 0).contiguous())
            )
        sigma = pairs.sigma
        self.width = 2 * (
            sigma.to(working).movedim(-1, 0)[..., None] if isinstance(sigma, Tensor) else sigma
        )
        self.elements_per_row = self.y.numel()
        self.rows: slice | None = None

    def exponents(self, rows: slice) -> Tensor:
        self._subtract(rows)
        squares = self.t * self.t
        return -(_fold(squares) if self.in_logs and not squares.requires_grad else _sum(squares))

    def moments(
        self, terms: Tensor, rows: slice, order: int, transposed: bool = False
    ) -> list[Tensor]:
        if self.rows is None or (rows.start, rows.stop) != (self.rows.start, self.rows.stop):
            self._subtract(rows)
        found = []
        for _ in range(order):
            terms = terms * self.t
            found.append(terms.sum(-2 if transposed else -1).movedim(0, -1).to(self.dtype))
        return [-found[0], *found[1:]] if transposed else found

    def _subtract(self, rows: slice) -> None:
        self.rows, self.t = rows, (self.x[..., rows, None] - self.y[..., None, :]) / self.width


def _sum(values: Tensor) -> Tensor:
    return values[0] if len(values) == 1 else values.sum(0)


def _fold(values: Tensor) -> Tensor:
    """The sum over axis 0, in an order that the other axes' sizes cannot change. A shift may be as
    large as 1e24, and must cancel in the transposed pairs to the last bit."""
    while len(values) > 1:
        half = len(values) // 2
        folded = values[:half] + values[half : 2 * half]
        if len(values) % 2:
            folded[0] += values[-1]
        values = folded
    return values[0]
