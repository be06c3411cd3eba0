"""The correntropy loss on the CPU. `functional.correntropy` has the formula."""

import numpy as np
import torch

from torchitl._core.devices import to_numpy
from torchitl._core.jit import jit, jit_helper, jit_reordered
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.fast_forms.errors.weights import sorted_with_weights, total_weight
from torchitl.kernels.operations.correntropy import WIDTH_PER_MEDIAN, Correntropy
from torchitl.kernels.operations.mee import pullback_of

_LEAST_EXPONENT = -40.0  # below it, `expm1` gives -1 even in float64


def loss(arguments: Correntropy, wanted: Wanted) -> Result:
    input, target, weights, sigma = arguments
    outputs = input.shape[-1] if input.ndim > 1 else 1
    slopes = (target - input).contiguous().numpy(force=True)
    errors, sigmas, masses = slopes.reshape(-1, outputs), np.empty(outputs), None
    if weights is not None:
        masses = to_numpy(weights).reshape(-1, outputs)
        _clear_weightless(errors.reshape(-1), masses.reshape(-1))
    if sigma is not None:
        sigmas.fill(sigma)
    elif masses is None:
        sizes = np.abs(errors.T, order="C")
        sizes.sort()
        _default_widths(sizes, None, sigmas)
    else:
        rows = np.abs(errors.T, order="C"), np.ascontiguousarray(masses.T)
        _default_widths(*sorted_with_weights(*rows), sigmas)
    deficits, inverses = np.empty_like(errors), np.reciprocal(sigmas)
    _exponents(errors, inverses, deficits)
    torch.from_numpy(deficits).expm1_()  # numba's is not vectorised, and NumPy's only with AVX-512
    whole = float(errors.size) if masses is None else total_weight(masses.ravel())
    value = _finish(errors, deficits, masses, whole, sigmas, inverses, sigma is None)
    pullback = pullback_of(torch.from_numpy(slopes), wanted) if wanted else None
    return torch.scalar_tensor(value, dtype=input.dtype), pullback


@jit
def _clear_weightless(errors: Array, weights: Array) -> None:
    for i in range(len(errors)):
        errors[i] = errors[i] if weights[i] != 0 else 0


@jit
def _default_widths(sizes: Array, weights: Array | None, sigmas: Array) -> None:
    """From each output's sorted absolute errors, of which those that are 0 do not count."""
    count = sizes.shape[1]
    for k in range(len(sizes)):
        zeros = 0
        while zeros < count and sizes[k, zeros] == 0:
            zeros += 1
        if zeros == count:
            sigmas[k] = 1
            continue
        if weights is None:
            low, high = (zeros + count - 1) // 2, (zeros + count) // 2
        else:
            low, high = _weighted_middles(weights[k], zeros)
        sigmas[k] = WIDTH_PER_MEDIAN * (sizes[k, low] / 2 + sizes[k, high] / 2)


@jit_helper
def _weighted_middles(weights: Array, start: int) -> tuple[int, int]:
    """The places that `error_statistics.median_size` averages, among the weights from `start`."""
    total = squares = 0.0
    for i in range(start, len(weights)):
        total += weights[i]
    for i in range(start, len(weights)):
        squares += (weights[i] / total) ** 2
    low, high, through = start, start, weights[start] / total
    while through < 0.5 + squares / 4 and high + 1 < len(weights):
        low += through < 0.5 - squares / 4
        high += 1
        through += weights[high] / total
    return low, high


@jit
def _exponents(errors: Array, inverses: Array, exponents: Array) -> None:
    """Write -e² / 2σ², or NaN for an infinite error, and turn the errors into e / σ."""
    for i in range(len(errors)):
        for k in range(errors.shape[1]):
            scaled = errors[i, k] * inverses[k]
            exponent = -0.5 * scaled * scaled + 0 * errors[i, k]
            # Past the limit the kernel is 0, and e / σ may overflow.
            exponents[i, k] = _LEAST_EXPONENT if exponent < _LEAST_EXPONENT else exponent
            errors[i, k] = 0 if exponent < _LEAST_EXPONENT else scaled


@jit_reordered
def _finish(
    slopes: Array,
    deficits: Array,
    weights: Array | None,
    whole: float,
    sigmas: Array,
    inverses: Array,
    times_sigma: bool,
) -> float:
    """From e / σ and the kernel less 1, write the gradient by the input and return the loss."""
    total, even_share = 0.0, 1 / whole if whole != 0 else 0.0
    for i in range(len(slopes)):
        for k in range(len(sigmas)):
            share = even_share if weights is None else even_share * weights[i, k]
            total -= share * deficits[i, k] * (sigmas[k] if times_sigma else 1)
            slopes[i, k] *= -share * (deficits[i, k] + 1) * (1 if times_sigma else inverses[k])
    return total
