"""From a first moment to the gradient by the points."""

import numpy as np

from torchitl._core.jit import jit_reordered, not_unrolled
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.simd.lane_memory import aligned_zeros

_ABSENT = {size: np.empty((0, 0), f"f{size}") for size in (4, 8)}
_UNSCALED = np.empty(0)


def to_gradient(
    first: Array, sigma: Array, weights: Array | None = None, factors: Array = _UNSCALED
) -> Array:
    """Multiply the (B, N, d) moment by `-1 / σ`, its (B, N) weights and (B,) factors, in place."""
    _scale(first, sigma, _ABSENT[first.itemsize] if weights is None else weights, factors)
    return first


@jit_reordered
@not_unrolled
def _scale(first: Array, sigma: Array, weights: Array, factors: Array) -> None:
    sets, count, dimensions = first.shape
    for s in range(sets):
        factor = -factors[s] if len(factors) else -1.0
        if sigma.shape[1] == 1 and not len(weights):
            flat, scale = first[s].reshape(-1), factor / sigma[s, 0]
            for place in range(len(flat)):
                flat[place] *= scale
            continue
        scales = aligned_zeros((dimensions,), sigma)
        for k in range(dimensions):
            scales[k] = factor / sigma[s, k if sigma.shape[1] > 1 else 0]
        for i in range(count):
            weight = weights[s, i] if len(weights) else 1.0
            for k in range(dimensions):
                first[s, i, k] *= weight * scales[k]
