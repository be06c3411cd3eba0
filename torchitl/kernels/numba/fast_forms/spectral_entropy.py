"""The entropies of matrices' eigenvalues, from their tridiagonal forms in float64."""

import functools
import math
from typing import Any

import numpy as np
import torch

from torchitl._core import thresholds
from torchitl._core.inputs import result_dtype
from torchitl._core.jit import jit
from torchitl._core.threads import thread_count
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array, Declined
from torchitl.kernels.numba.fast_forms.cka import cka
from torchitl.kernels.numba.matrices import low_rank
from torchitl.kernels.numba.matrices.kernels import gaussian, given
from torchitl.kernels.numba.matrices.measure import of_matrices, size_of
from torchitl.kernels.numba.matrices.padded import is_mostly_padding, zeros
from torchitl.kernels.numba.matrices.resolvents import fill_entropies
from torchitl.kernels.numba.matrices.tridiagonal import Tridiagonal
from torchitl.kernels.operations.gram import MAX_NORM_FOR_PRODUCT
from torchitl.kernels.operations.matrix_entropies import MatrixEntropies
from torchitl.kernels.operations.public import OfMatrices
from torchitl.kernels.operations.spectral_entropy import (
    MAX_MATRIX_ELEMENTS,
    SpectralEntropy,
    from_eigenvectors,
)
from torchitl.kernels.spectrum import rounding_of

_EPS = {dtype: torch.finfo(dtype).eps for dtype in (torch.float32, torch.float64)}
_SIGNS = {
    "matrix_joint_entropy": (1, 0, 0),
    "matrix_conditional_entropy": (1, 0, -1),
    "matrix_mutual_information": (-1, 1, 1),
    "_total_correlation_of_two": (-1, 1, 1),
}


def of_two_matrices(call: OfMatrices, wanted: Wanted) -> Result | None:
    """See `operations.public`."""
    if call.name == "cka":
        return cka(call, wanted)
    x, y, signs = call.x, call.y, _SIGNS[call.name]
    if math.prod(x.shape[:-2]) * size_of(x)[0] ** 2 > MAX_MATRIX_ELEMENTS:
        return None
    widths: Any = call.sigma, call.sigma_y  # `of_matrices` takes a rule's name too
    arguments = MatrixEntropies(
        x, y, widths[0], widths[1], signs, float(call.alpha), result_dtype(x, y)
    )
    return matrix_entropies(arguments, wanted)


def spectral_entropy(arguments: SpectralEntropy, wanted: Wanted) -> Result | None:
    """It declines as `matrix_entropies` does."""
    matrix, alpha, entries = arguments
    alone = MatrixEntropies(matrix, None, None, None, (1,), alpha, matrix.dtype)
    found: Any = matrix_entropies(alone, ["x"] * len(wanted), entries)
    return found and (found[0], lambda grad: {"matrix": found[1](grad)["x"]})


def matrix_entropies(
    arguments: MatrixEntropies, wanted: Wanted, entries: torch.dtype | None = None
) -> Result | None:
    """It declines a matrix that is not finite, or not positive semi-definite."""
    x, y, sigma, _, signs, alpha, result = arguments
    count, entries = size_of(x)[0], entries or (x.dtype if sigma is None else torch.float64)
    if is_mostly_padding(math.prod(x.shape[:-2]), count):
        return None
    may_cut = sigma is not None and result == torch.float32 and alpha >= 1
    solve = _of_low_rank if may_cut and count >= low_rank.MIN_COUNT else _entropies

    def measure(stacks: list[Array], needs: list[bool], _: object) -> tuple[Array, list[Array]]:
        joint = stacks[0] if y is None else stacks[0] * stacks[1]
        values, by_joint = solve(joint, count, alpha, entries, signs[0], any(needs))
        slopes = [by_joint] * len(stacks)
        for own, sign in enumerate(signs[1:]):
            if needs[own]:
                slopes[own] = by_joint * stacks[1 - own]
            if sign:
                terms, by_own = solve(stacks[own], count, alpha, entries, sign, needs[own])
                values += terms
                if needs[own]:
                    slopes[own] += by_own
        return values, slopes

    kernel = functools.partial(gaussian, spread=2, max_norm=MAX_NORM_FOR_PRODUCT[result])
    # SciPy's OpenBLAS, which finds the eigenvectors, prints warnings on a thread of OpenMP.
    grams_of, on_threads = given if sigma is None else kernel, _by_resolvents(alpha, entries)
    return of_matrices(arguments, wanted, grams_of, measure, result, on_threads)


def _by_resolvents(alpha: float, entries: torch.dtype) -> bool:
    """They blur the eigenvalues that are rounding, of which half precision has too many."""
    return 1 <= alpha < 2 and entries in _EPS


def _entropies(
    stack: Array, count: int, alpha: float, entries: torch.dtype, sign: int, gradient: bool
) -> tuple[Array, Array]:
    """Times the sign, with their gradients if those are wanted."""
    has_threads = count >= thresholds.THREADED_LAPACK_MIN_ROWS and thread_count(count**3) >= 4
    if has_threads or (count >= thresholds.LAPACK_MIN_ROWS and not gradient):
        raise Declined
    reduced = Tridiagonal.of(stack, count, _EPS.get(entries, _EPS[torch.float32]))
    values, slopes = (
        np.empty(len(stack)),
        zeros(len(stack), count, count) if gradient else stack[:0],
    )
    rounding, factors = rounding_of(entries, torch.float64, count), sign / reduced.traces
    bands, norms = reduced.bands, reduced.norms
    if _by_resolvents(alpha, entries):
        found = fill_entropies(bands, norms, rounding[0], alpha - 1, factors, values, slopes)
    else:
        found = _by_eigenvalues(bands, norms, rounding, alpha, factors, values, slopes)
    if not found:
        raise Declined
    if gradient:
        reduced.turn_back(slopes)
    return values if sign > 0 else 0 - values, slopes


def _of_low_rank(
    stack: Array, count: int, alpha: float, entries: torch.dtype, sign: int, gradient: bool
) -> tuple[Array, Array]:
    """As `_entropies`, but for the gradient by the diagonal, which is constant."""
    factor = low_rank.thin_factor(stack[0, :count, :count]) if len(stack) == 1 else None
    if factor is None:
        return _entropies(stack, count, alpha, entries, sign, gradient)
    basis, triangle = torch.linalg.qr(factor, "reduced" if gradient else "r")
    rank = len(triangle)
    small = zeros(1, rank + 1, rank + 1)  # its last direction stands for the null space
    small[0, :rank, :rank] = (triangle @ triangle.T).numpy()
    found = _entropies(small, rank + 1, alpha, entries, sign, gradient)
    if not gradient:
        return found
    within, slopes = torch.from_numpy(found[1][0]), zeros(1, count, count)
    within.diagonal().sub_(within[rank, rank].item())
    torch.mm(basis @ within[:rank, :rank], basis.T, out=torch.from_numpy(slopes[0, :count, :count]))
    return found[0], slopes


def _by_eigenvalues(
    bands: Array, norms: Array, rounding: tuple[float, ...], alpha: float,
    factors: Array, entropies: Array, upper: Array,
) -> bool:  # fmt: skip
    """As `resolvents.fill_entropies`, for any order."""
    from scipy.linalg import eigh_tridiagonal

    sets, _, count = bands.shape
    found: list[Any] = [
        eigh_tridiagonal(diagonal, beside[:-1], not upper.size, check_finite=False)
        for diagonal, beside in bands
    ]
    spectra = np.array([each[0] for each in found] if upper.size else found)
    slopes = np.empty((sets, count))
    if not _of_spectra(spectra, norms, alpha, *rounding, entropies, slopes):
        return False
    if upper.size:
        vectors = torch.from_numpy(np.array([each[1] for each in found]))
        gradient = from_eigenvectors(vectors, torch.from_numpy(slopes * factors[:, None])).triu_()
        gradient.diagonal(0, 1, 2).mul_(0.5)
        upper[:, :count, :count] = gradient.numpy()
    return True


@jit
def _of_spectra(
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
