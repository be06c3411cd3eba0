"""A batch of sets against columns that they share: to those columns, they are one long set."""

from collections.abc import Callable

from torch import Tensor

from torchitl._core.inputs import with_batch
from torchitl.kernels.pairs import Width


def has_other_batch(x: Tensor, y: Tensor) -> bool:
    return x.shape[:-2] != y.shape[:-2]


def width_for(x: Tensor, sigma: Width) -> Width:
    """σ with the batch axes of x."""
    if not (isinstance(sigma, Tensor) and has_other_batch(x, sigma)):
        return sigma
    return with_batch(sigma, x.shape[:-2], 2)


def against_shared(of_rows: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """A result for each row of x, (..., N) or (..., N, d), with no copy of y.

    `of_rows` gives it for rows with y's batch axes. x and y have equally many, and none is empty.
    """
    axes = y.ndim - 2
    shared = [axis for axis in range(axes) if y.shape[axis] == 1]
    last = list(range(axes - len(shared), axes))
    batch = tuple(x.shape[axis] if axis in shared else y.shape[axis] for axis in range(axes))
    rows = with_batch(x, batch, 2).movedim(shared, last)
    # A point that is not finite must spoil its own set, and not the others beside it.
    one_or_nan = (rows.detach() * 0).sum((-2, -1), keepdim=True) + 1
    result = of_rows(rows.nan_to_num(0, 0, 0).reshape(*y.shape[:-2], -1, x.shape[-1]))
    own_axes = result.shape[axes + 1 :]
    result = result.reshape(*rows.shape[:-1], *own_axes)
    return (result * (one_or_nan if own_axes else one_or_nan[..., 0])).movedim(last, shared)
