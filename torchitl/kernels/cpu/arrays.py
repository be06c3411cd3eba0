"""`Pairs` and `Moments` as NumPy arrays with one batch axis."""

from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]


class Job(NamedTuple):
    """See `Pairs`. The last two fields serve rows that are summed again, in the log domain."""

    x: Array  # (B, N, d)
    y: Array | None  # (B, M, d)
    sigma: Array  # (B, 1) or (B, d), float64
    weights: Array | None = None  # (B, M)
    leave_one_out: bool = False
    offsets: Array | None = None  # (B, M), float64
    skip: Array | None = None  # (B, N): the column that each row leaves out, or -1

    @property
    def columns(self) -> Array:
        return self.x if self.y is None else self.y

    @property
    def present(self) -> Array:
        """Which columns are no padding, (B, M)."""
        return np.ones(self.columns.shape[:2], bool) if self.weights is None else self.weights != 0

    @property
    def mass(self) -> int:
        """The sum of a set's weights, where logarithms are wanted."""
        return self.columns.shape[1] if self.weights is None else 1

    def sets(self, which: Any) -> "Job":
        """The job of some of the sets."""
        return Job(*(field[which] if isinstance(field, np.ndarray) else field for field in self))  # type: ignore[arg-type]


class Sums(NamedTuple):
    """See `Moments`. A moment above the order has no entries on its last axis."""

    zeroth: Array  # (B, N)
    first: Array  # (B, N, d)
    second: Array  # (B, N, 1) or (B, N, d), as sigma is

    @classmethod
    def zeros(cls, job: Job, order: int) -> "Sums":
        x = job.x
        sets, count, dimensions = x.shape
        return cls(
            np.zeros((sets, count), x.dtype),
            np.zeros((sets, count, dimensions * (order > 0)), x.dtype),
            np.zeros((sets, count, job.sigma.shape[1] * (order > 1)), x.dtype),
        )

    def sets(self, which: Any) -> "Sums":
        return Sums(self.zeroth[which], self.first[which], self.second[which])
