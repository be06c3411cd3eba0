"""`Pairs` and `Moments` as NumPy arrays with one batch axis."""

from typing import Any, NamedTuple, TypeVar

import numpy as np

from torchitl._core.devices import numpy_view, to_numpy
from torchitl.kernels.pairs import Width

Array = np.ndarray[Any, Any]
Batched = TypeVar("Batched", bound=Any)

LOW_WIDTH, HIGH_WIDTH = 1e-30, 1e30  # whole-call forms leave other widths to the reference


class Declined(Exception):
    """A fast form leaves this case to the reference."""


class Extent(NamedTuple):
    """The size of a sum."""

    sets: int
    rows: int
    columns: int
    dimensions: int
    symmetric: bool  # the columns are the rows


class Job(NamedTuple):
    """See `Pairs`. The last three fields serve rows that are summed again, in the log domain."""

    x: Array  # (B, N, d)
    y: Array | None  # (B, M, d)
    sigma: Array  # (B, 1) or (B, d), float64
    weights: Array | None = None  # (B, M)
    leave_one_out: bool = False
    shifts: Array | None = None  # (B, N), float64: subtracted from each row's exponents
    offsets: Array | None = None  # (B, M), float64: added to each column's
    skip: Array | None = None  # (B, N): the column that each row leaves out, or -1

    @property
    def columns(self) -> Array:
        return self.x if self.y is None else self.y

    @property
    def extent(self) -> Extent:
        (sets, rows, dimensions), y = self.x.shape, self.y
        return Extent(sets, rows, rows if y is None else y.shape[1], dimensions, y is None)

    @property
    def present(self) -> Array:
        """Which columns are no padding, (B, M)."""
        return np.ones(self.columns.shape[:2], bool) if self.weights is None else self.weights != 0

    @property
    def mass(self) -> int:
        """The sum of a set's weights, which add up to 1 wherever a logarithm is wanted."""
        return (self.x if self.y is None else self.y).shape[1] if self.weights is None else 1

    def weights_where(self, kept: Array) -> Array:
        """The columns' weights, with 0 for those that are not kept."""
        return kept.astype(self.x.dtype) if self.weights is None else self.weights * kept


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


def of_sets(arrays: Batched, which: Any) -> Batched:
    """The same named tuple, for some of the sets."""
    return arrays._make(each[which] if isinstance(each, np.ndarray) else each for each in arrays)


def as_array(values: Any, shape: tuple[int, ...], *, keep: bool = True) -> Array:
    """A contiguous, writable array, as each other kind would need its own compiled code.

    A tensor is copied, unless the caller promises not to `keep` the array for a backward pass.
    """
    array = values if type(values) is np.ndarray else (to_numpy if keep else numpy_view)(values)
    return (array if array.flags.carray else array.copy()).reshape(shape)


def as_widths(sigma: Width | Array, sets: int) -> Array:
    """(B, 1) or (B, d), float64."""
    if isinstance(sigma, float):
        widths = np.empty((sets, 1))
        widths.fill(sigma)  # `np.full` takes three times as long
        return widths
    return as_array(sigma, (sets, -1), keep=False).astype(np.float64)
