"""1 - exp(-t²) within a few units in its last place, in arithmetic that can be vectorised."""

import math

import numpy as np

from torchitl._core.jit import jit_helper
from torchitl.kernels.numba.arrays import Array

_HALVINGS = 6
# Taylor's series of 1 - exp(-x / 2^halvings), from the first power on.
_SERIES = np.array([-((-(0.5**_HALVINGS)) ** n) / math.factorial(n) for n in range(1, 15)])


@jit_helper
def reach(like: Array) -> float:
    """The t at which the deficit is exactly 1 in the array's precision."""
    return like.dtype.type(4.25 if np.finfo(like.dtype).bits == 32 else 6.25)


@jit_helper
def deficit(t: float, like: Array) -> float:
    """For a t within `reach`, in the array's precision."""
    real, square = like.dtype.type, t * t
    terms = 6 if np.finfo(like.dtype).bits == 32 else 14
    value = square * real(_SERIES[terms - 1])
    for n in range(2, terms + 1):
        value = square * (value + real(_SERIES[terms - n]))
    for _ in range(_HALVINGS):  # each step squares the kernel, and shrinks any error
        value = (value + value) - value * value
    return value
