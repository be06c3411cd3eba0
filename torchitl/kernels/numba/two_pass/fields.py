"""The two-pass path: several fields from one set of distances, and all gradients from one more.

The direct path takes a pass for each field, and another for each gradient by columns.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from torchitl._core import thresholds
from torchitl.kernels.interface import Wanted
from torchitl.kernels.numba import schedule
from torchitl.kernels.numba.arrays import Array, Extent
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
        padded = np.zeros(
            (sets, 1 if weights is None else weights.shape[1], blocks * lanes), x.dtype
        )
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
        return sums if self.cross or leave_one_out else sums + self.weights[:, None, :, :count]

    def backward(self, by_fields: Array, leave_one_out: bool, wanted: Wanted) -> dict[str, Array]:
        """From the gradient by the fields, the wanted ones. Rows have no weights here."""
        x, y, sigma_x, sigma_y, weights, *_ = self
        (sets, fields, channels, _), count = by_fields.shape, x.shape[1]
        padded = np.zeros((sets, fields * channels, self._padded(count)), x.dtype)
        padded[..., :count] = by_fields.reshape(sets, fields * channels, -1)
        results = by_weights, first_x, first_y, second = (
            np.zeros(weights.shape if "column_weights" in wanted else (sets, 0, 0)),
            np.zeros(x.shape if "x" in wanted else (sets, 0, 0), x.dtype),
            np.zeros(y.shape if "y" in wanted else (sets, 0, 0), x.dtype),
            np.zeros((sets, 2 if "sigma" in wanted or "sigma_y" in wanted else 0)),
        )
        schedule.sweep(_add_gradients, self._extent(), self._replace(by_fields=padded), results)
        if "column_weights" in wanted and not (self.cross or leave_one_out):
            by_weights[..., :count] += by_fields.sum(axis=1)
        gradients = {}
        if "x" in wanted:
            gradients["x"] = _by_points(first_x, sigma_x)
        if "y" in wanted:
            gradients["y"] = _by_points(first_y, sigma_y)
        if "sigma" in wanted:
            gradients["sigma"] = second[:, :1] * (2 / sigma_x)
        if "sigma_y" in wanted:
            gradients["sigma_y"] = second[:, 1:] * (2 / sigma_y)
        if "column_weights" in wanted:
            gradients["column_weights"] = by_weights[..., : y.shape[1]]
        return gradients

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


def _by_points(first: Array, sigma: Array) -> Array:
    first *= (-1 / sigma[:, None]).astype(first.dtype)
    return first


def _add_fields(job: Fields, size: int, listed: Array, sums: Array) -> None:
    add_fields(*job[:-1], size, listed, sums)


def _add_gradients(job: Fields, size: int, listed: Array, *results: Array) -> None:
    add_gradients(*job, size, listed, *results)
