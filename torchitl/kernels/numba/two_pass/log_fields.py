"""Logarithms of the two-pass path's fields: when that path serves, and in which precision."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from torchitl._core import thresholds
from torchitl._core.weights import MAX_FLOAT32_GRADIENT
from torchitl.kernels.interface import Wanted
from torchitl.kernels.numba.arrays import Array, Extent, as_array, as_widths
from torchitl.kernels.numba.direct.log_domain import LEAST_MEAN_TERM
from torchitl.kernels.numba.moments import moments
from torchitl.kernels.numba.series.series import series_pays
from torchitl.kernels.numba.two_pass.fields import Fields
from torchitl.kernels.operations.log_sum import LogSum, from_moments

# No shift is taken, so a sum must stay above this, by bytes per number.
LEAST_SUM = {4: LEAST_MEAN_TERM[4], 8: math.exp(-600)}


InArrays = tuple[Array, Callable[[Array], dict[str, Array]]]  # a value and its pullback


def log_sum_in_arrays(
    arrays: LogSum, wanted: Wanted, or_by_moments: bool = True
) -> InArrays | None:
    """By this path if that spares a pass, and otherwise from the back end's moments."""
    x, y, sigma, row_weights, column_weights, per_row, leave_one_out = arrays
    if takes_second_pass(arrays, wanted):
        rows = None if per_row else 1 / x.shape[-2] if row_weights is None else row_weights
        fields = TwoPass(x, y, sigma, rows, column_weights, None, leave_one_out)
        if found := fields.log_fields(wanted):
            return found
    return from_moments(arrays, wanted, moments) if or_by_moments else None


def takes_second_pass(log_sum: LogSum, wanted: Wanted) -> bool:
    return log_sum.moves_columns(wanted) or "column_weights" in wanted


class TwoPass(NamedTuple):
    """A `LogSum` or `SharedFields`, in arrays."""

    x: Array
    y: Array | None  # the columns or, if it has a width of its own, a second variable
    sigma: Array | float
    row_weights: Array | float | None  # None wants each row, and not their total
    column_weights: Array | None  # (..., M) or (..., C, M)
    sigma_y: Array | float | None
    leave_one_out: bool

    def log_fields(self, wanted: Wanted) -> InArrays | None:
        """The logarithms and their pullback, or None where another path must serve."""
        x, y, sigma, row_weights, weights, sigma_y, leave_one_out = self
        learned = "sigma" in wanted or "sigma_y" in wanted
        if not self._is_served(learned):
            return None
        batch, count = x.shape[:-2], x.shape[-2]
        sets = math.prod(batch)
        points = [as_array(each, (sets, *each.shape[-2:])) for each in (x, y) if each is not None]
        sigmas = [as_widths(each, sets) for each in (sigma, sigma_y) if each is not None]
        channels = () if weights is None else weights.shape[len(batch) : -1]
        weights = None if weights is None else weights.reshape(sets, -1, weights.shape[-1])
        if isinstance(row_weights, np.ndarray):
            row_weights = row_weights.reshape(sets, 1, 1, count)

        while True:
            path = Fields.of(points, sigmas, weights, gradient=bool(wanted))
            sums = fields = path.forward(leave_one_out)
            if row_weights is not None:
                sums = (fields * row_weights).sum(-1, keepdims=True)
            too_small = np.count_nonzero(sums < LEAST_SUM[path.x.itemsize])
            if not too_small:
                break
            # The direct path would redo only those rows, but it takes a pass for each field.
            if path.x.itemsize == 8 or (sums.size == sets * count and too_small < sums.size / 4):
                return None
            points = [each.astype(np.float64) for each in points]

        def pullback(grad: Array) -> dict[str, Array]:
            by_sums = grad.reshape(sums.shape) / sums
            by_fields = by_sums if row_weights is None else by_sums * row_weights
            rows, weighs = range(count * ("x" in wanted)), "column_weights" in wanted
            by_x, by_y, by_sigmas, by_weights = path.backward(
                by_fields, rows, "y" in wanted, learned, weighs
            )
            gradients = {
                "x": by_x,
                "y": by_y,
                "sigma": by_sigmas[:, :1],
                "sigma_y": by_sigmas[:, 1:],
            }
            if "row_weights" in wanted:
                gradients["row_weights"] = self._capped(by_sums * fields)
            if weighs:
                diagonal = 0 if path.cross or leave_one_out else by_fields.sum(axis=1)
                by_weights = by_weights[..., : path.y.shape[1]] + diagonal
                gradients["column_weights"] = self._capped(by_weights)
            return {name: gradients[name].reshape(getattr(self, name).shape) for name in wanted}

        shape = (*batch, *(3,) * path.joint, *channels, *(count,) * (row_weights is None))
        return np.log(sums).astype(path.x.dtype).reshape(shape), pullback

    def _is_served(self, learned: bool) -> bool:
        """The path skips no tiles, and has no gradient by a width per coordinate."""
        x, y, sigma, row_weights, _, sigma_y, _ = self
        if learned and any(isinstance(w, np.ndarray) and w.shape[-1] > 1 for w in (sigma, sigma_y)):
            return False
        count, dimensions = x.shape[-2:]
        sets = x.size // (count * dimensions)
        if y is None or sigma_y is not None:
            extent = Extent(
                sets, count, count, dimensions + (0 if y is None else y.shape[-1]), True
            )
        else:
            extent = Extent(sets, count, y.shape[-2], dimensions, False)
        if count * extent.columns >= thresholds.SKIP_TILES_MIN_PAIRS:
            return False
        return not series_pays(extent, float32_rows=row_weights is None and x.itemsize == 4)

    def _capped(self, gradient: Any) -> Array:
        limit = MAX_FLOAT32_GRADIENT if self.x.itemsize == 4 else math.inf
        return gradient.clip(-limit, limit)
