"""The entropy of a matrix's eigenvalues, by the cheapest solver that keeps its gradient exact."""

import math

import numpy as np
import torch
from torch import Tensor

from torchitl._core.devices import numpy_view
from torchitl._core.jit import jit, jit_reordered
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.operations.spectral_entropy import SpectralEntropy, from_eigenvectors
from torchitl.kernels.spectrum import eigen, rounding_of

_MIN_SIZE_FOR_SHORTCUTS = 48


def spectral_entropy(arguments: SpectralEntropy, wanted: Wanted) -> Result | None:
    """It declines a matrix that is not finite, or not positive semi-definite."""
    matrix, alpha, entries, result, gaussian = arguments
    matrix, count = matrix.detach(), matrix.shape[-1]
    stack = np.ascontiguousarray(numpy_view(matrix)).reshape(-1, count, count)
    summary = np.empty((4, len(stack)))
    if not (len(stack) and _summarise(stack, summary)):
        return None
    found = None
    if result == torch.float32 and alpha >= 1 and count >= _MIN_SIZE_FOR_SHORTCUTS:
        found = _in_float32(stack, summary, alpha, bool(wanted))
        # What is left out of a linear kernel would show in the gradient, by its square root.
        if found is None and len(stack) == 1 and (gaussian or not wanted):
            found = _of_low_rank(stack[0], summary, bool(wanted))
    values, vectors = found or _eigen(stack, bool(wanted))
    entropies, slopes = np.empty(len(stack)), np.empty((len(stack), count))
    rounding = rounding_of(entries, matrix.dtype, count)
    if not _fill_entropies(values, summary[0], alpha, *rounding, entropies, slopes):
        return None

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        scaled = torch.from_numpy(slopes * numpy_view(grad.detach()).reshape(-1, 1))
        return {"matrix": from_eigenvectors(vectors, scaled).view(matrix.shape)}

    return torch.from_numpy(entropies.reshape(matrix.shape[:-2])), pullback


def _eigen(stack: Array, vectors: bool) -> tuple[Array, Tensor]:
    values, basis = eigen(torch.from_numpy(stack), vectors)
    return np.ascontiguousarray(values.numpy(), np.float64), basis


def _in_float32(
    stack: Array, summary: Array, alpha: float, vectors: bool
) -> tuple[Array, Tensor] | None:
    """A float32 eigensolver is twice as fast, but blurs eigenvalues below 1e-7 of the largest.

    The gradient stays within 1e-5 if the matrix is not near all ones, and small eigenvalues either
    count for little or do not occur. One near the identity is shifted, to keep its digits.
    """
    from scipy.linalg.lapack import spotrf

    (_, diagonal, mean, bound), count = summary, stack.shape[-1]
    if alpha > 8 or (mean > diagonal / 2).any():
        return None
    single, sparse = stack.astype(np.float32), count * mean < 2 * diagonal
    for matrix, is_sparse, most in zip(single, sparse, bound, strict=True):
        if alpha < 1.5 or is_sparse:
            lowered = matrix.copy()
            lowered.ravel()[:: count + 1] -= (1e-3 if is_sparse else 1e-4) * most
            if spotrf(lowered.T, lower=True, clean=False, overwrite_a=True)[1]:
                return None
    # The solver fails on a diagonal of 0, so as much of it stays as the rest of a row amounts to.
    shift = np.maximum(0, (2 - 1e-9) * diagonal - bound)[:, None]
    single.reshape(len(stack), -1)[:, :: count + 1] = stack.diagonal(0, 1, 2) - shift
    values, basis = _eigen(single, vectors)
    return values + shift, basis


def _of_low_rank(matrix: Array, summary: Array, vectors: bool) -> tuple[Array, Tensor] | None:
    """From a thin L with L Lᵀ near the matrix, if any. In few dimensions most eigenvalues are 0."""
    from scipy.linalg.lapack import dpstrf

    # A wide kernel has a small entropy, and the part left out must be small beside that. Among
    # few samples, the small eigenvalue of one close pair weighs more in the gradient.
    contrast = summary[1, 0] - summary[2, 0]
    tolerance = max(min(1e-8, 4e-14 * len(matrix) ** 2) * contrast, 1e-12)
    triangle, order, rank, _ = dpstrf(matrix.T, tolerance, lower=True)
    if not (contrast > 1e-4 and 0 < rank <= 0.75 * len(matrix)):
        return None
    rows = np.tril(triangle[:, :rank])[order.argsort()]
    # The factorisation also stops early at a matrix that is not positive semi-definite.
    if abs(np.einsum("ij,ij->i", rows, rows) - matrix.diagonal()).max() > 2 * tolerance:
        return None
    factor, values = torch.from_numpy(rows[None]), np.zeros((1, len(matrix)))
    top, basis = eigen(factor.mT @ factor, vectors)
    values[:, -rank:] = top.numpy()
    return values, factor @ (basis / top.sqrt()) if vectors else basis


@jit_reordered
def _summarise(stack: Array, summary: Array) -> bool:
    """Each norm, mean diagonal, mean, and bound on the eigenvalues. False unless all are finite."""
    count = stack.shape[1]
    for s in range(len(stack)):
        squares = trace = total = bound = 0.0
        for i in range(count):
            row = 0.0
            for j in range(count):
                entry = stack[s, i, j]
                squares, total, row = squares + entry * entry, total + entry, row + abs(entry)
            trace, bound = trace + stack[s, i, i], max(bound, row)
        if not 0 < squares < math.inf:
            return False
        summary[0, s], summary[1, s] = math.sqrt(squares), trace / count
        summary[2, s], summary[3, s] = total / count / count, bound
    return True


@jit
def _fill_entropies(
    spectra: Array,
    norms: Array,
    alpha: float,
    of_norm: float,
    of_trace: float,
    negative: float,
    entropies: Array,
    slopes: Array,
) -> bool:
    """As `Spectrum` does, from ascending eigenvalues. False if one is too far below 0."""
    power, count = alpha - 1, spectra.shape[1]
    for s in range(len(spectra)):
        values, logs, floor = spectra[s], slopes[s], of_norm * norms[s]
        if values[0] < -negative * norms[s]:
            return False
        if alpha < 1:
            floor = max(floor, of_trace * values.sum(), -4 * values[0])
        trace = shannon = excess = ties = 0.0
        for i in range(count):
            values[i] *= values[i] > floor
            trace, ties = trace + values[i], ties + (values[i] >= values[-1] - floor)
        for i in range(count):
            logs[i] = math.log(max(values[i], floor) / trace)
            shannon -= values[i] / trace * logs[i]
        # A rough entropy is corrected by a term that neither overflows nor cancels near order 1.
        entropy = shannon if power < 0.5 else -logs[-1]
        if power != 0 and power < math.inf:
            for i in range(count):
                excess += values[i] / trace * math.expm1(power * (logs[i] + entropy))
            entropy -= math.log1p(excess) / power
        entropies[s] = entropy
        for i in range(count):
            surprise = logs[i] + entropy
            if power == math.inf:
                slopes[s, i] = 1 / trace - (values[i] >= values[-1] - floor) / (ties * values[-1])
            elif alpha < 1 and values[i] == 0:
                slopes[s, i] = 0
            else:
                bent = math.expm1(surprise * power) / power if power else surprise
                slopes[s, i] = -alpha / trace * bent
    return True
