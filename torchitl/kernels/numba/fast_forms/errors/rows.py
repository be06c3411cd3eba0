"""Between a view of the errors as (output, outer, inner), and one contiguous row per output."""

import numpy as np

from torchitl._core.jit import jit
from torchitl.kernels.numba.arrays import Array

_TILE = 64  # samples
_FIRST_CACHE = 2**14  # numbers


def as_rows(grid: Array) -> Array:
    if not _is_transposed(grid):
        return np.ascontiguousarray(grid).reshape(len(grid), -1)
    rows = np.empty(grid.shape[:2], grid.dtype)
    _copy_by_tiles(grid[..., 0], rows)
    return rows


def put_rows(rows: Array, grid: Array) -> None:
    if _is_transposed(grid):
        _copy_by_tiles(rows, grid[..., 0])
    else:
        grid[...] = rows.reshape(grid.shape)


def _is_transposed(grid: Array) -> bool:
    """Whether its outputs lie side by side in memory, and it is too large for the first cache."""
    return grid.size > _FIRST_CACHE and len(grid) > 1 and grid.shape[2] == 1


@jit
def _copy_by_tiles(source: Array, target: Array) -> None:
    count = source.shape[1]
    for start in range(0, count, _TILE):
        end = start + _TILE if start + _TILE < count else count
        for k in range(len(source)):
            for i in range(np.uint64(start), np.uint64(end)):
                target[k, i] = source[k, i]
