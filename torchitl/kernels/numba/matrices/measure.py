"""A fast form from a function of Gram matrices, a few sets at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl._core.inputs import result_dtype
from torchitl._core.threads import split, thread_count, thread_map
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array, Declined
from torchitl.kernels.numba.matrices.kernels import Grams
from torchitl.kernels.numba.measures import results
from torchitl.kernels.numba.measures.space import Space

# From each variable's padded matrices, whether it takes a gradient, and the samples' weights, to
# the values and the symmetric gradients by the matrices.
Measure = Callable[[list[Array], list[bool], Array | None], tuple[Array, Sequence[Array]]]

_ENTRIES_IN_CACHE = 2**15


def size_of(samples: Tensor) -> tuple[int, ...]:
    """N and d."""
    return samples.shape[-2:] if samples.ndim > 1 else (len(samples), 1)


def of_matrices(
    call: Any,
    wanted: Wanted,
    grams_of: Callable[[Array, Array], Grams],
    measure: Measure,
    dtype: torch.dtype,
    sets_on_threads: bool = True,
) -> Result | None:
    """Of `call.x` and any `call.y`. `grams_of` takes sets and widths."""
    return of_spaces(
        call, wanted, lambda spaces: _measured(spaces, grams_of, measure, sets_on_threads), dtype
    )


def of_spaces(
    call: Any, wanted: Wanted, measure: Callable[[list[Space]], Array], dtype: torch.dtype
) -> Result | None:
    """`measure` returns the values, and leaves the gradients in the spaces."""
    if not call.x.numel():
        return None
    call = call._replace(sigma=1.0) if call.sigma is None else call
    names = {"x": "sigma"}
    if call.y is not None:
        names["y"] = "sigma" if call.sigma_y is None else "sigma_y"
    weights = ("weights",) if hasattr(call, "weights") else ()
    working = result_dtype(call.x, call.x if call.y is None else call.y)
    try:
        spaces = [Space(call, (x,), weights, sigma, wanted, working) for x, sigma in names.items()]
        values = measure(spaces)
    except Declined:
        return None
    value, pullback = results.plain(call, wanted, values, spaces)
    return value if value.dtype == dtype else value.to(dtype), pullback


def _measured(
    spaces: list[Space],
    grams_of: Callable[[Array, Array], Grams],
    measure: Measure,
    on_threads: bool,
) -> Array:
    (sets, count, _), weights = spaces[0].points[0].shape, spaces[0].weights[0]
    values, needs = np.empty(sets), [space.moves[0] or space.varies for space in spaces]
    for space, need in zip(spaces, needs, strict=True):
        space.sigma_from_points = False  # a pullback has the gradient by each coordinate's width
        space.by_points = [np.empty_like(space.points[0]) if need else None]

    def fill(which: slice) -> None:
        step = max(1, _ENTRIES_IN_CACHE // count**2)
        for start in range(which.start, which.stop, step):
            chunk = slice(start, min(start + step, which.stop))
            grams = [grams_of(space.points[0][chunk], space.sigma[chunk]) for space in spaces]
            own_weights = None if weights is None else weights[chunk]
            values[chunk], slopes = measure([each.entries for each in grams], needs, own_weights)
            for index, space in enumerate(spaces):
                if needs[index]:
                    by_widths = grams[index].pullback(slopes[index], space.by_points[0][chunk])
                if space.varies:
                    is_one = space.sigma.shape[1] == 1
                    space.by_sigma[chunk] = by_widths.sum(1, keepdims=True) if is_one else by_widths

    parts = min(sets, thread_count(sets * count**2 * 4)) if on_threads else 1
    if parts == 1:
        fill(slice(0, sets))
    else:
        thread_map(fill, split(sets, parts))
    return values
