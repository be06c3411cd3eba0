"""What a back end is asked for, and what it returns."""

from typing import NamedTuple, Protocol

from torch import Tensor

Width = float | Tensor

# No exponent exceeds this once it is shifted, except at a column of weight 0. Capping it there
# keeps `0 * exp(...)` at 0.
MAX_EXPONENT = 44.0


class Pairs(NamedTuple):
    """The terms `c_ij = weights_j exp(offsets_j - |t_ij|²)`, where `t_ij = (x_i - y_j) / 2σ`.

    All tensors have the same batch axes and device, and all but `offsets` the same dtype.
    """

    x: Tensor  # (..., N, d)
    y: Tensor | None  # (..., M, d); None pairs x with itself
    sigma: Width  # a number, (..., 1, 1) or (..., 1, d)
    weights: Tensor | None = None  # (..., M); None is 1. A distribution if `Need.logs`
    offsets: Tensor | None = None  # (..., M): minus the `shift` of the transposed pairs
    leave_one_out: bool = False  # drop i = j; only where y is None


class Need(NamedTuple):
    """What the caller will do with the sums, and so how accurate they must be."""

    order: int  # the highest moment
    rows: bool  # each row's zeroth moment is used by itself, not only in a total
    logs: bool  # that moment or total may be tiny, and must be right relative to its own size


# Of a plain total, by the order: 1 for its gradient by the points, and 2 for that by σ too.
TOTAL_NEED = [Need(order, rows=False, logs=False) for order in range(3)]


class Moments(NamedTuple):
    """Sums over j, each divided by `exp(shift_i)`. A set that holds NaN or inf gets NaN."""

    zeroth: Tensor  # (..., N): Σ c_ij
    first: Tensor | None  # (..., N, d): Σ c_ij t_ij, from order 1
    # (..., N, d): Σ c_ij t_ij², from order 2. With one σ for all coordinates it may be their sum.
    second: Tensor | None
    shift: Tensor | None  # (..., N), in the precision of the exponents; None is 0


class Geometry(Protocol):
    """A way from points to the exponents of a run of rows, and from their terms to moments."""

    def exponents(self, rows: slice) -> Tensor:
        """-|t|², (..., rows, M), as a new tensor."""

    def moments(
        self, terms: Tensor, rows: slice, order: int, transposed: bool = False
    ) -> list[Tensor]:
        """From the first up to `order`: of the rows last asked for, or of the transposed pairs."""
