"""A fast form from a function of Gram matrices, a few sets at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl._core.threads import split, thread_count, thread_map
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array, as_array, as_widths
from torchitl.kernels.numba.matrices.kernels import Grams

# From each variable's padded matrices, whether it takes a gradient, and which sets these are,
# to the values and the symmetric gradients by the matrices. None declines.
Measure = Callable[[list[Array], list[bool], slice], tuple[Array, Sequence[Array]] | None]

_ENTRIES_IN_CACHE = 2**15


def of_matrices(
    arguments: Any,
    wanted: Wanted,
    variables: Mapping[str, str | None],
    grams_of: Callable[..., Grams | None],
    measure: Measure,
    dtype: torch.dtype,
) -> Result | None:
    """`variables` names the arguments that `grams_of` takes: each set, and its width if any."""
    shape = arguments[0].shape
    sets, count = math.prod(shape[:-2]), shape[-2]
    if not sets:
        return None
    inputs: list[tuple[Array, ...]] = []
    needs, gradients = [], {}
    for name, width in variables.items():
        points = as_array(getattr(arguments, name), (sets, count, -1), keep=False)
        inputs.append((points, as_widths(getattr(arguments, width), sets)) if width else (points,))
        needs.append(name in wanted or width in wanted)
        if needs[-1]:
            gradients[name] = np.empty_like(points)
        if width and width in wanted:
            gradients[width] = np.empty(inputs[-1][1].shape, points.dtype)
    values = np.empty(sets, np.float64 if dtype == torch.float64 else np.float32)

    def fill(which: slice) -> bool:
        step = max(1, _ENTRIES_IN_CACHE // count**2)
        for start in range(which.start, which.stop, step):
            chunk = slice(start, min(start + step, which.stop))
            grams: list[Any] = [grams_of(*[each[chunk] for each in own]) for own in inputs]
            found = all(grams) and measure([each.entries for each in grams], needs, chunk)
            if not found:
                return False
            values[chunk] = found[0]
            for (name, width), own, slopes in zip(variables.items(), grams, found[1], strict=True):
                if name in gradients:
                    by_widths = own.pullback(slopes, gradients[name][chunk])
                if width in gradients:
                    one = gradients[width].shape[1] == 1
                    gradients[width][chunk] = by_widths.sum(1, keepdims=True) if one else by_widths
        return True

    parts = min(sets, thread_count(sets * count**2 * 4))
    if not (fill(slice(0, sets)) if parts == 1 else all(thread_map(fill, split(sets, parts)))):
        return None

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        factors = grad[..., None, None] if grad.ndim else grad
        return {
            name: torch.from_numpy(gradients[name].reshape(getattr(arguments, name).shape)).mul_(
                factors
            )
            for name in wanted
        }

    return torch.from_numpy(values.reshape(shape[:-2])), pullback
