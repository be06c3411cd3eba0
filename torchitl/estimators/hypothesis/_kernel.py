"""A sample's kernel matrix, in blocks or as a thin factor, so that it is never held whole.

Both tests are blind to terms that depend on only a row or only a column. So the blocks hold the
kernel less 1, which keeps its digits where it is much wider than the data.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial.distance import cdist

from torchitl.bandwidth import robust_rms
from torchitl.functional._estimates import one_set

_MAX_SQUARE_FOR_PRODUCT = 1e3  # |a|² + |b|² - 2ab is off by about 1e-16 |a|²
_FACTOR_TOLERANCE = 1e-13
_MAX_RANK = 512
_CLASS_SPACING = 100.0  # at which the kernel is exactly 0


class Kernel(NamedTuple):
    """The mean over the scales s of `exp(-|a - b|² / s²)`, for rows a and b of the points."""

    points: np.ndarray  # (N, d), centred, in units of 2σ
    scales: tuple[float, ...] = (1.0,)

    @classmethod
    def of_sample(cls, sample: np.ndarray, sigma: Any, sigma_name: str = "sigma") -> "Kernel":
        """From a `(d, N)` sample and any form of width. None gives each column its own unit."""
        points = np.array(sample.T, order="C")
        if sigma is None:
            sigma = "robust_rms"
            points -= np.median(points, axis=0)
            # Not the standard deviation, with which one outlier would flatten its column.
            points /= robust_rms(torch.from_numpy(points).T[..., None]).numpy().ravel()
        if isinstance(sigma, list | tuple | np.ndarray):
            sigma = torch.tensor(sigma, dtype=torch.float64)
        found = one_set(torch.from_numpy(points), sigma, sigma_name=sigma_name).sigma
        width = torch.as_tensor(found, dtype=torch.float64).numpy(force=True)
        if width.ndim > 2:
            raise ValueError(f"{sigma_name} must be one number, or one a column, got {width.shape}")
        return cls((points - np.median(points, axis=0)) / (2 * width))

    @classmethod
    def of_classes(cls, codes: np.ndarray) -> "Kernel":
        """1 within a class, and 0 between classes."""
        return cls(codes[:, None] * _CLASS_SPACING)

    def block(self, rows: slice, columns: slice = slice(None)) -> np.ndarray:
        """A part of the matrix, less 1."""
        left, right = self.points[rows], self.points[columns]
        own, others = _squared_norms(left), _squared_norms(right)
        if max(own.max(), others.max()) > _MAX_SQUARE_FOR_PRODUCT * min(self.scales) ** 2:
            return self._less_one(cdist(left, right, "sqeuclidean"))
        squares = (-2 * left) @ right.T
        squares += own[:, None]
        squares += others
        return self._less_one(squares)

    def magnitude(self) -> float:
        """About the size of the blocks' largest entry, against which rounding is judged."""
        return float(-self._from_origin().min())

    def thin_factor(self) -> np.ndarray | None:
        """An `(N, r)` F such that F Fᵀ may stand for the matrix; None if r would save no time.

        In one or two dimensions, or with many ties, a few dozen columns are exact to rounding.
        This is the pivoted Cholesky factor of `k(a, b) - k(a, 0) - k(0, b) + 1`.
        """
        count, from_origin = len(self.points), self._from_origin()
        factor = np.empty((min(_MAX_RANK, math.ceil(2.5 * math.sqrt(count))), count))
        residual = -2 * from_origin
        tolerance = _FACTOR_TOLERANCE * residual.max()
        for rank in range(len(factor)):
            pivot = residual.argmax()
            if residual[pivot] <= tolerance:
                return np.ascontiguousarray(factor[:rank].T)
            column = self._less_one(cdist(self.points[pivot, None], self.points, "sqeuclidean")[0])
            column -= from_origin + from_origin[pivot] + factor[:rank, pivot] @ factor[:rank]
            factor[rank] = column / math.sqrt(residual[pivot])
            residual -= factor[rank] ** 2
        return None

    def _from_origin(self) -> np.ndarray:
        return self._less_one(_squared_norms(self.points))

    def _less_one(self, squares: np.ndarray) -> np.ndarray:
        """The kernel less 1, in place of the squared distances."""
        first, *others = self.scales
        rest = sum(np.expm1(squares / -(scale**2)) for scale in others)
        squares *= -1 / first**2
        np.expm1(squares, out=squares)
        return (squares + rest) / len(self.scales) if others else squares


def _squared_norms(points: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", points, points)


def runs(count: int, length: int) -> list[slice]:
    """Cut `range(count)` into slices of this length, but at least 1. The last may be shorter."""
    length = max(length, 1)
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]
