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
from torchitl.kernels.numba.series.series import series_pays
from torchitl.kernels.numba.two_pass.fields import Fields

# No shift is taken, so a sum must stay above this, by bytes per number.
LEAST_SUM = {4: LEAST_MEAN_TERM[4], 8: math.exp(-600)}


class TwoPass(NamedTuple):
    """A `LogSum` or `SharedFields`, in arrays."""

    x: Array
    y: Array | None  # the columns or, if it has a width of its own, a second variable
    sigma: Array | float
    row_weights: Array | float | None  # None wants each row, and not their total
    column_weights: Array | None  # (..., M) or (..., C, M)
    sigma_y: Array | float | None
    leave_one_out: bool

    def log_fields(
        self, wanted: Wanted
    ) -> tuple[Array, Callable[[Array], dict[str, Array]]] | None:
        """The logarithms and their pullback, or None where another path must serve."""
        x, y, sigma, row_weights, weights, sigma_y, leave_one_out = self
        if not self._is_served(learned="sigma" in wanted or "sigma_y" in wanted):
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
            gradients = path.backward(by_fields, leave_one_out, wanted)
            if "row_weights" in wanted:
                gradients["row_weights"] = self._capped(by_sums * fields)
            if "column_weights" in wanted:
                gradients["column_weights"] = self._capped(gradients["column_weights"])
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
