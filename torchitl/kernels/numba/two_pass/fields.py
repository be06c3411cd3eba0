"""The two-pass path: several fields from one set of distances, and all gradients from one more.

The direct path takes a pass for each field, and another for each gradient by columns.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from torchitl._core import thresholds
from torchitl._core.jit import jit
from torchitl.kernels.numba import schedule
from torchitl.kernels.numba.arrays import Array, Extent
from torchitl.kernels.numba.gradients import to_gradient
from torchitl.kernels.numba.simd.lanes import ROW_BYTES, ROWS
from torchitl.kernels.numba.two_pass.field_sweeps import add_fields, add_gradients


class Fields(NamedTuple):
    """`Σ_j weights_cj K_ij` for each channel c. The arguments of `field_sweeps`."""

    x: Array  # (B, N, d)
    y: Array
    sigma_x: Array  # (B, 1) or (B, d), float64
    sigma_y: Array
    weights: Array  # (B, C, M), padded
    kept: Array  # the squared distances between the passes, or empty
    joint: bool  # y is a second variable
    cross: bool  # y is the columns
    by_fields: Array | None = None  # the gradient by the fields, in the backward pass

    @classmethod
    def of(
        cls,
        points: Sequence[Array],
        sigmas: Sequence[Array],
        weights: Array | None,
        gradient: bool,
    ) -> Self:
        """Two sets of points with one width are rows and columns; with two, they are variables.

        The weights are (B, C, M), or None for one even channel.
        """
        x, y, variables = points[0], points[-1], len(sigmas)
        (sets, count, dimensions), partners = x.shape, y.shape[1]
        lanes = ROW_BYTES // x.itemsize
        blocks = -(-partners // lanes)
        channels = 1 if weights is None else weights.shape[1]
        padded = np.zeros((sets, channels, blocks * lanes), x.dtype)
        padded[:, :, :partners] = 1 / partners if weights is None else weights
        shape = (sets, variables, -(-count // ROWS), blocks, ROWS, lanes)
        wide = max(dimensions, y.shape[2]) >= thresholds.KEEP_MIN_DIMENSIONS
        if gradient and wide and math.prod(shape) <= thresholds.KEEP_MAX_PAIRS:
            kept = _aligned_empty(shape, x.dtype)
        else:
            kept = np.empty((sets, 0, 0, 0, 0, 0), x.dtype)
        return cls(
            x, y, sigmas[0], sigmas[-1], padded, kept, variables > 1, len(points) > variables
        )

    def forward(self, leave_one_out: bool) -> Array:
        """(B, fields, C, N), float64. The fields are x's and, if joint, y's and their product's."""
        sets, count, _ = self.x.shape
        fields, channels = 3 if self.joint else 1, self.weights.shape[1]
        sums = np.zeros((sets, fields * channels, self._padded(count)))
        schedule.sweep(_add_fields, self._extent(), self, (sums,))
        sums = sums.reshape(sets, fields, channels, -1)[..., :count]
        if self.cross or leave_one_out:
            return np.ascontiguousarray(sums)
        return sums + self.weights[:, None, :, :count]

    def backward(
        self, by_fields: Array, rows: range, by_y: bool, by_sigma: bool, by_weights: bool = False
    ) -> tuple[Array, ...]:
        """From the gradient by the fields, those by some rows of x, by y, by their widths, (B, 2),
        and by the padded weights, without the diagonal's part. Those not asked for are empty."""
        x, y, sigma_x, sigma_y, weights, *_ = self
        (sets, fields, channels, _), count = by_fields.shape, x.shape[1]
        padded = np.zeros((sets, fields * channels, self._padded(count)), x.dtype)
        padded[..., :count] = by_fields.reshape(sets, fields * channels, -1)
        results = of_weights, first_x, first_y, second = (
            np.zeros(weights.shape if by_weights else (sets, 0, 0)),
            np.zeros(x.shape if rows else (sets, 0, 0), x.dtype),
            np.zeros(y.shape if by_y else (sets, 0, 0), x.dtype),
            np.zeros((sets, 2 * by_sigma)),
        )
        schedule.sweep(_add_gradients, self._extent(), Fields(*self[:-1], padded), results)
        if rows:
            to_gradient(first_x, sigma_x)
        if by_y:
            to_gradient(first_y, sigma_y)
        if by_sigma:
            _to_width_gradients(second, sigma_x, sigma_y)
        return first_x, first_y, second, of_weights

    def _padded(self, count: int) -> int:
        return count + -count % (ROW_BYTES // self.x.itemsize)

    def _extent(self) -> Extent:
        sets, count, dimensions = self.x.shape
        # A channel is about as much work as a coordinate.
        dimensions += self.y.shape[2] * self.joint + (self.weights.shape[1] - 1) * (1 + self.joint)
        return Extent(sets, count, self.y.shape[1], dimensions, not self.cross)


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    size = math.prod(shape)
    memory = np.empty(size + ROW_BYTES, dtype)
    return memory[-memory.ctypes.data % ROW_BYTES // dtype.itemsize :][:size].reshape(shape)


@jit
def _to_width_gradients(second: Array, sigma_x: Array, sigma_y: Array) -> None:
    for s in range(len(second)):
        second[s, 0] *= 2 / sigma_x[s, 0]
        second[s, 1] *= 2 / sigma_y[s, 0]


def _add_fields(job: Fields, size: int, listed: Array, sums: Array) -> None:
    add_fields(*job[:-1], size, listed, sums)


def _add_gradients(job: Fields, size: int, listed: Array, *results: Array) -> None:
    add_gradients(*job, size, listed, *results)
