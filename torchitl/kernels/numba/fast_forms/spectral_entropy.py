"""The entropies of matrices' eigenvalues, from their tridiagonal forms in float64."""

import functools
import math
from typing import Any

import numpy as np
import torch

from torchitl._core.jit import jit
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.matrices import low_rank
from torchitl.kernels.numba.matrices.kernels import gaussian, given
from torchitl.kernels.numba.matrices.measure import of_matrices
from torchitl.kernels.numba.matrices.padded import zeros
from torchitl.kernels.numba.matrices.resolvents import fill_entropies
from torchitl.kernels.numba.matrices.tridiagonal import Tridiagonal
from torchitl.kernels.operations.gram import MAX_NORM_FOR_PRODUCT
from torchitl.kernels.operations.matrix_entropies import MatrixEntropies
from torchitl.kernels.operations.spectral_entropy import SpectralEntropy, from_eigenvectors
from torchitl.kernels.spectrum import rounding_of

_EPS = {dtype: torch.finfo(dtype).eps for dtype in (torch.float32, torch.float64)}


def spectral_entropy(arguments: SpectralEntropy, wanted: Wanted) -> Result | None:
    """It declines a matrix that is not finite, or not positive semi-definite."""
    matrix, alpha, entries = arguments

    def measure(
        stacks: list[Array], needs: list[bool], _: slice
    ) -> tuple[Array, list[Array]] | None:
        found = _entropies(stacks[0], matrix.shape[-1], alpha, entries, 1, needs[0])
        return found and (found[0], [found[1]])

    return of_matrices(arguments, wanted, {"matrix": None}, given, measure, matrix.dtype)


def matrix_entropies(arguments: MatrixEntropies, wanted: Wanted) -> Result | None:
    """It declines as `spectral_entropy` does."""
    x, y, sigma, _, signs, alpha, result = arguments
    count, names = x.shape[-2], {"x": "sigma"} if y is None else {"x": "sigma", "y": "sigma_y"}
    entries = x.dtype if sigma is None else torch.float64
    may_cut = sigma is not None and result == torch.float32 and alpha >= 1
    solve = _of_low_rank if may_cut and count >= low_rank.MIN_COUNT else _entropies

    def measure(
        stacks: list[Array], needs: list[bool], _: slice
    ) -> tuple[Array, list[Array]] | None:
        joint = stacks[0] if y is None else stacks[0] * stacks[1]
        found = solve(joint, count, alpha, entries, signs[0], any(needs))
        if found is None:
            return None
        values, slopes = found[0], [found[1]] * len(stacks)
        for own, sign in enumerate(signs[1:]):
            if needs[own]:
                slopes[own] = slopes[own] * stacks[1 - own]
            if sign:
                found = solve(stacks[own], count, alpha, entries, sign, needs[own])
                if found is None:
                    return None
                values += found[0]
                if needs[own]:
                    slopes[own] += found[1]
        return values, slopes

    if sigma is None:
        return of_matrices(arguments, wanted, dict.fromkeys(names), given, measure, result)
    kernel = functools.partial(gaussian, spread=2, max_norm=MAX_NORM_FOR_PRODUCT[result])
    return of_matrices(arguments, wanted, names, kernel, measure, result)


def _entropies(
    stack: Array, count: int, alpha: float, entries: torch.dtype, sign: int, gradient: bool
) -> tuple[Array, Array] | None:
    """Times the sign, with their gradients if those are wanted."""
    reduced = Tridiagonal.of(stack, count, _EPS.get(entries, _EPS[torch.float32]))
    if reduced is None:
        return None
    values, slopes = np.empty(len(stack)), zeros(len(stack) * gradient, count, count)
    rounding, factors = rounding_of(entries, torch.float64, count), sign / reduced.traces
    bands, norms = reduced.bands, reduced.norms
    # Resolvents blur the eigenvalues that are rounding, of which half precision has too many.
    smooth = 1 <= alpha < 2 and entries in _EPS
    if not (
        (smooth and fill_entropies(bands, norms, rounding[0], alpha - 1, factors, values, slopes))
        or _by_eigenvalues(bands, norms, rounding, alpha, factors, values, slopes)
    ):
        return None
    if gradient:
        reduced.turn_back(slopes)
    return values if sign > 0 else 0 - values, slopes


def _of_low_rank(
    stack: Array, count: int, alpha: float, entries: torch.dtype, sign: int, gradient: bool
) -> tuple[Array, Array] | None:
    """As `_entropies`, but for the gradient by the diagonal, which is constant."""
    factor = low_rank.thin_factor(stack[0, :count, :count]) if len(stack) == 1 else None
    if factor is None:
        return _entropies(stack, count, alpha, entries, sign, gradient)
    basis, triangle = torch.linalg.qr(factor, "reduced" if gradient else "r")
    rank = len(triangle)
    small = zeros(1, rank + 1, rank + 1)  # its last direction stands for the null space
    small[0, :rank, :rank] = (triangle @ triangle.T).numpy()
    found = _entropies(small, rank + 1, alpha, entries, sign, gradient)
    if found is None or not gradient:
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
