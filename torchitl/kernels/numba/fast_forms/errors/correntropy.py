"""The correntropy loss on the CPU. `functional.correntropy` has the formula."""

from typing import Any

import numpy as np
import torch

from torchitl._core.devices import to_numpy
from torchitl._core.jit import jit, jit_helper, jit_reordered
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array, as_widths
from torchitl.kernels.numba.fast_forms.errors.deficit import deficit, reach
from torchitl.kernels.numba.fast_forms.errors.weights import sorted_with_weights, total_weight
from torchitl.kernels.numba.measures.widths import held_width
from torchitl.kernels.numba.simd.lane_memory import aligned_zeros
from torchitl.kernels.operations.correntropy import WIDTH_PER_MEDIAN, Correntropy, CorrentropyOfEach
from torchitl.kernels.operations.mee import pullback_of

_BLOCK = 1024  # errors that are summed in their own precision


def loss(arguments: Correntropy, wanted: Wanted) -> Result | None:
    """It declines widths that add batch axes, or whose inverses may leave the errors' range."""
    input, target, weights, sigma = arguments
    of_each = type(arguments) is CorrentropyOfEach
    if of_each and "sigma" in wanted:
        return None
    slopes = (target - input).contiguous().numpy(force=True)
    errors, masses, whole = slopes.reshape(-1), None, float(slopes.size)
    if weights is not None:
        masses = to_numpy(weights).reshape(-1)
        whole = total_weight(masses)
        _clear_weightless(errors, masses)

    sigmas = _widths(sigma, slopes if slopes.ndim > 1 else slopes.reshape(-1, 1), masses)
    if sigmas is None:
        return None

    losses = by_sigma = None
    if of_each:
        losses, masses, whole = np.empty_like(errors), None, 1.0
    elif "sigma" in wanted:
        by_sigma = np.empty(sigmas.shape, errors.dtype)
    total = _sum_losses(errors, masses, whole, sigmas, sigma is None, losses, by_sigma)
    if total < 0:
        return None
    by_width = None if by_sigma is None else torch.from_numpy(by_sigma.reshape(sigma.shape))
    pullback = pullback_of(torch.from_numpy(slopes), wanted, by_width) if wanted else None
    if losses is not None:
        return torch.from_numpy(losses.reshape(slopes.shape)), pullback
    return torch.scalar_tensor(total, dtype=input.dtype), pullback


def _widths(sigma: Any, errors: Array, weights: Array | None) -> Array | None:
    """(sets, 1) or (sets, d), from errors shaped (..., N, d)."""
    if sigma is None:
        return _default_widths(errors, weights, errors.shape[-1])
    if type(sigma) is str:
        return held_width(sigma, errors.reshape(-1, *errors.shape[-2:]))
    if isinstance(sigma, float) or sigma.ndim < 3:
        return as_widths(sigma, 1)
    batch = sigma.shape[:-2]
    return as_widths(sigma, batch.numel()) if batch == errors.shape[:-2] else None


def _default_widths(errors: Array, weights: Array | None, outputs: int) -> Array:
    sizes, sigmas = np.abs(errors.reshape(-1, outputs).T, order="C"), np.empty((1, outputs))
    if weights is None:
        sizes.sort()
    else:
        sizes, weights = sorted_with_weights(sizes, weights.reshape(-1, outputs).T.copy())
    _from_medians(sizes, weights, sigmas[0])
    return sigmas


@jit
def _clear_weightless(errors: Array, weights: Array) -> None:
    for i in range(len(errors)):
        errors[i] = errors[i] if weights[i] != 0 else 0


@jit
def _from_medians(sizes: Array, weights: Array | None, sigmas: Array) -> None:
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


@jit_reordered
def _sum_losses(
    errors: Array,
    weights: Array | None,
    whole: float,
    sigmas: Array,
    times_sigma: bool,
    losses: Array | None,
    by_sigma: Array | None,
) -> float:
    """Return the loss, or -1 to decline, and turn the errors into its gradient by the input.

    `sigmas` is (sets, 1) or (sets, outputs). A block holds whole samples, so that one row of
    repeated widths serves every block, and the loop is long however few the outputs are.
    """
    real, (sets, outputs) = errors.dtype.type, sigmas.shape
    length, limit = len(errors) // sets, np.sqrt(np.finfo(errors.dtype).max)
    block = length if length < _BLOCK else outputs * (_BLOCK // outputs + 1)
    inverses, scales = aligned_zeros((block,), errors), aligned_zeros((block,), errors)
    total, share, far = 0.0, 1 / whole if whole != 0 else 0.0, reach(errors)
    for s in range(sets):
        for k in range(outputs):
            if not 1 / limit < sigmas[s, k] < limit:
                return -1.0
            inverse, scale = np.sqrt(0.5) / sigmas[s, k], sigmas[s, k] if times_sigma else 1.0
            for j in range(k, block, outputs):
                inverses[j], scales[j] = inverse, scale
        widening = aligned_zeros((0 if by_sigma is None else block,), sigmas)
        for start in range(s * length, (s + 1) * length, block):
            part, left = real(0), (s + 1) * length - start
            for j in range(np.uint64(block if block < left else left)):
                i = np.uint64(start) + j
                error, weight = errors[i], real(share if weights is None else share * weights[i])
                t = error * inverses[j]
                t = far if t > far else -far if t < -far else t
                lack, weight = deficit(t, errors) + real(0) * error, weight * scales[j]
                part += weight * lack
                errors[i] = slope = real(2) * (lack - real(1)) * t * (weight * inverses[j])
                if losses is not None:
                    losses[i] = weight * lack
                if by_sigma is not None:
                    widening[j] += slope * t
            total += part
        if by_sigma is not None:
            for k in range(outputs):
                part_of_output = 0.0
                for j in range(k, block, outputs):
                    part_of_output += widening[j]
                by_sigma[s, k] = np.sqrt(2.0) * part_of_output
    return total
