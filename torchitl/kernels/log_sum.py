"""The logarithm of a kernel sum, and its gradients, from a back end's moments.

The code serves tensors and NumPy arrays alike. `wanted` says which arguments take a gradient.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchitl._core.order import Values
from torchitl.kernels.pairs import MAX_EXPONENT, Backend, Need, Pairs


class State(NamedTuple):
    """What the gradients need from the forward pass."""

    zeroth: Values
    first: Values | None
    second: Values | None
    shift: Values | None
    total: Values  # the sum; if over all rows, divided by the exponential of their largest shift
    factors: Values | None  # that bring each row's moments to that shift


class LogSum(NamedTuple):
    """`log Σ_j b_j K_ij` per row, or `log Σ_ij a_i b_j K_ij`. See `sums` for the shapes."""

    x: Values
    y: Values | None
    sigma: Values
    row_weights: Values | None  # a; they also serve as b if the sum is symmetric
    column_weights: Values | None  # b
    per_row: bool
    leave_one_out: bool

    def needs_columns(self, wanted: Sequence[bool]) -> bool:
        """Whether the gradients take a second pass, over the transposed pairs."""
        return self._pulls_columns(wanted) or wanted[4]

    def _pulls_columns(self, wanted: Sequence[bool]) -> bool:
        return wanted[1] or (wanted[0] and self.y is None and self.per_row)

    def forward(self, backend: Backend, wanted: Sequence[bool]) -> tuple[Values, State]:
        x, y, sigma, row_weights, column_weights, per_row, leave_one_out = self
        library: Any = np if type(x) is np.ndarray else torch
        weights = row_weights if y is None and not per_row else column_weights
        # A row's own term keeps its sum away from 0, unless that term is absent or weighs nothing.
        logs = y is not None or leave_one_out or (per_row and weights is not None)
        order = 2 if wanted[2] else int(wanted[0])
        need = Need(order, per_row or (logs and row_weights is not None), logs)
        zeroth, first, second, shift = backend(
            Pairs(x, y, sigma, weights, None, leave_one_out), need
        )

        total, peak, factors = zeroth, shift, None
        count = (x if y is None else y).shape[-2] if weights is None else 1
        if not per_row:
            if shift is not None:
                present = (
                    shift
                    if row_weights is None
                    else library.where(row_weights != 0, shift, -math.inf)
                )
                peak = library.amax(present, -1)
                factors = _like(library.exp((shift - peak[..., None]).clip(max=MAX_EXPONENT)), x)
                total = total * factors
            total = (total if row_weights is None else total * row_weights).sum(-1)
            count *= x.shape[-2] if row_weights is None else 1
        value = library.log(total / count)
        state = State(zeroth, first, second, shift, total, factors)
        return value if peak is None else value + peak, state

    def gradients(
        self, backend: Backend, state: State, grad: Values, wanted: Sequence[bool]
    ) -> list[Values | None]:
        """By x, y, sigma and the two weights."""
        x, y, sigma, row_weights, column_weights, per_row, _ = self
        zeroth, first, second, shift, total, factors = state
        wants_x, _, wants_sigma, wants_rows, wants_columns = wanted[:5]
        by_x = by_y = by_sigma = by_rows = by_columns = None
        # In a symmetric sum a sample's part as a column equals its part as a row.
        roles = 2 if y is None and not per_row else 1

        # The gradient is that of Σ_i share_i exp(-shift_i) Σ_j b_j K_ij.
        share = (grad if shift is None else _like(grad, x)) / total
        share = share if per_row else share[..., None]
        share = share if factors is None else share * factors
        if wants_rows:
            by_rows = share * zeroth * roles
        if row_weights is not None:
            share = share * row_weights
        if wants_x:
            by_x = first * (share[..., None] * (-roles / sigma))
        if wants_sigma:
            by_sigma = _sum_over_rows(second * share[..., None])
            by_sigma = by_sigma if sigma.shape[-1] > 1 else by_sigma.sum(-1)[..., None]
            by_sigma = _like(by_sigma * (2 / sigma), x)

        if self.needs_columns(wanted):
            wants_pull = self._pulls_columns(wanted)
            columns = backend(self._transposed(share, shift), Need(int(wants_pull), True, False))
            by_columns = columns.zeroth if wants_columns else None
            if wants_pull:
                pull: Values = columns.first
                pull = (
                    pull if column_weights is None else pull * column_weights[..., None]
                ) / sigma
                by_x, by_y = (by_x - pull, None) if y is None else (by_x, -pull)
        return [by_x, by_y, by_sigma, by_rows, by_columns]

    def _transposed(self, share: Values, shift: Values | None) -> Pairs:
        x, y = self.x, self.y
        library: Any = np if type(x) is np.ndarray else torch
        share = library.broadcast_to(share, x.shape[:-1])
        rows, columns = (x, None) if y is None else (y, x)
        return Pairs(
            rows, columns, self.sigma, share, None if shift is None else -shift, self.leave_one_out
        )


def _like(values: Values, x: Values) -> Values:
    return values.astype(x.dtype) if type(x) is np.ndarray else values.to(x.dtype)


def _sum_over_rows(values: Values) -> Values:
    """NumPy adds along this axis one by one, which float32 would not bear."""
    return values.sum(-2, dtype=np.float64 if type(values) is np.ndarray else None)[..., None, :]
