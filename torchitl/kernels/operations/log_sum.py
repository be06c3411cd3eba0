"""The logarithm of a kernel sum, and its gradients, from a back end's moments.

The derivative of a kernel sum is another kernel sum: the first moment gives the gradient by a row,
the second that by σ, and the transposed pairs that by a column. The code serves tensors and NumPy
arrays alike.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torchitl._core.order import Values
from torchitl.kernels.interface import Wanted
from torchitl.kernels.pairs import MAX_EXPONENT, Moments, Need, Pairs


class LogSum(NamedTuple):
    """`log Σ_ij a_i b_j K_ij`, or `log Σ_j b_j K_ij` per row. See `sums` for the shapes."""

    x: Values
    y: Values | None
    sigma: Values
    row_weights: Values | None = None  # a; in a total of x with itself, also b
    column_weights: Values | None = None  # b
    per_row: bool = False
    leave_one_out: bool = False

    def may_underflow(self) -> bool:
        """A row's own term keeps its sum away from 0, unless it is absent or weighs nothing."""
        has_weights = self.per_row and self.column_weights is not None
        return self.y is not None or self.leave_one_out or has_weights

    def moves_columns(self, wanted: Wanted) -> bool:
        """Whether a gradient by the columns' positions is needed, apart from that by the rows'."""
        return "y" in wanted or ("x" in wanted and self.y is None and self.per_row)


class FieldSlope(NamedTuple):
    """The derivative of a `LogSum` per row along a direction, (..., N).

    Its pullback, to the arguments of the sum, is that sum's second derivative.
    """

    field: LogSum
    along: Mapping[str, Values]  # the change of some of the sum's tensors, by their names


class TotalSlope(NamedTuple):
    """As `FieldSlope` for a `LogSum` in total, (...), whose value and gradients are known."""

    total: LogSum
    along: Mapping[str, Values]
    value: Values
    gradients: Mapping[str, Values]


def from_moments(
    log_sum: LogSum, wanted: Wanted, moments: Callable[[Pairs, Need], Moments]
) -> tuple[Values, Callable[[Values], dict[str, Values]]]:
    """The value and its pullback."""
    x, y, sigma, row_weights, column_weights, per_row, leave_one_out = log_sum
    library: Any = np if type(x) is np.ndarray else torch
    symmetric, logs = y is None and not per_row, log_sum.may_underflow()
    weights = row_weights if symmetric else column_weights
    order = 2 if "sigma" in wanted else int("x" in wanted)
    zeroth, first, second, shift = moments(
        Pairs(x, y, sigma, weights, leave_one_out=leave_one_out),
        Need(order, rows=per_row or (logs and row_weights is not None), logs=logs),
    )

    total, peak, to_peak = zeroth, shift, None
    count = (x if y is None else y).shape[-2] if weights is None else 1
    if not per_row:
        if shift is not None:  # each row has its own, and all are brought to the largest
            present = (
                shift if row_weights is None else library.where(row_weights != 0, shift, -math.inf)
            )
            peak = library.amax(present, -1)
            to_peak = _like(library.exp((shift - peak[..., None]).clip(max=MAX_EXPONENT)), x)
            total = total * to_peak
        total = (total if row_weights is None else total * row_weights).sum(-1)
        count *= x.shape[-2] if row_weights is None else 1

    def pullback(grad: Values) -> dict[str, Values]:
        gradients = {}
        roles = 2 if symmetric else 1  # a sample's part as a column equals its part as a row
        by_zeroth = (grad if shift is None else _like(grad, x)) / total
        by_zeroth = by_zeroth if per_row else by_zeroth[..., None]
        by_zeroth = by_zeroth if to_peak is None else by_zeroth * to_peak
        if "row_weights" in wanted:
            gradients["row_weights"] = by_zeroth * zeroth * roles
        if row_weights is not None:
            by_zeroth = by_zeroth * row_weights
        if "x" in wanted:
            gradients["x"] = first * (by_zeroth[..., None] * (-roles / sigma))
        if "sigma" in wanted:
            spread = _sum_over_rows(second * by_zeroth[..., None])
            spread = spread if sigma.shape[-1] > 1 else spread.sum(-1)[..., None]
            gradients["sigma"] = _like(spread * (2 / sigma), x)

        moves_columns = log_sum.moves_columns(wanted)
        if moves_columns or "column_weights" in wanted:
            transposed = Pairs(
                x if y is None else y,
                None if y is None else x,
                sigma,
                weights=library.broadcast_to(by_zeroth, x.shape[:-1]),
                offsets=None if shift is None else -shift,
                leave_one_out=leave_one_out,
            )
            columns = moments(transposed, Need(int(moves_columns), rows=True, logs=False))
            if "column_weights" in wanted:
                gradients["column_weights"] = columns.zeroth
            if moves_columns:
                pull: Values = columns.first
                pull = pull if column_weights is None else pull * column_weights[..., None]
                if y is None:
                    gradients["x"] = gradients["x"] - pull / sigma
                else:
                    gradients["y"] = pull / -sigma
        return gradients

    value = library.log(total / count)
    return value if peak is None else value + peak, pullback


def _like(values: Values, x: Values) -> Values:
    return values.astype(x.dtype) if type(x) is np.ndarray else values.to(x.dtype)


def _sum_over_rows(values: Values) -> Values:
    """NumPy adds along this axis one by one, which loses too much in float32."""
    return values.sum(-2, dtype=np.float64 if type(values) is np.ndarray else None)[..., None, :]
