"""The entropy of a matrix's `Spectrum`, as a differentiable operation."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.devices import without_autocast
from torchitl._core.inputs import exceeds
from torchitl.kernels.engine import Operation
from torchitl.kernels.interface import Backend, Result, Wanted
from torchitl.kernels.spectrum import Spectrum

MAX_MATRIX_ELEMENTS = 2**26


def check_matrix_size(batch: tuple[int, ...], count: int) -> None:
    if exceeds(math.prod(batch) * count * count, MAX_MATRIX_ELEMENTS):
        raise ValueError(
            f"{math.prod(batch)} matrices of {count} x {count} are past the limit of "
            f"{MAX_MATRIX_ELEMENTS} elements for eigenvalues; use alpha=2, which needs none, "
            "or fewer samples"
        )


def spectral_entropy(matrix: Tensor, alpha: float, entries: torch.dtype) -> Tensor:
    """Of the eigenvalues of a symmetric (..., N, N) matrix over its trace."""
    return _entropy(SpectralEntropy(matrix, alpha, entries))


class SpectralEntropy(NamedTuple):
    matrix: Tensor
    alpha: float
    entries: torch.dtype  # in which the matrix was computed


def _with_pullback(arguments: SpectralEntropy, wanted: Wanted, backend: Backend) -> Result:
    matrix, alpha, entries = arguments
    spectrum = Spectrum.of(matrix, alpha, entries, vectors=bool(wanted))
    entropy = spectrum.entropy()
    if not wanted:
        return entropy, None
    slopes = spectrum.slopes(entropy)
    return entropy, lambda grad: {
        "matrix": from_eigenvectors(spectrum.vectors, slopes * grad[..., None])
    }


def from_eigenvectors(vectors: Tensor, slopes: Tensor) -> Tensor:
    """The gradient by the matrix. What the slopes share needs no rounding, as it is diagonal."""
    common = slopes.narrow(-1, slopes.shape[-1] // 2, 1)
    with without_autocast(vectors):
        gradient = vectors * (slopes - common)[..., None, :] @ vectors.mT
    gradient.diagonal(0, -2, -1).add_(common)
    return gradient


def _second_order_entropy(arguments: SpectralEntropy) -> Tensor:
    """The entropy's expansion around the matrix (Daleckii and Krein), in plain operations.

    Differentiating the eigenvectors instead would divide by the gaps between eigenvalues.
    """
    matrix, alpha, entries = arguments
    spectrum = Spectrum.of(matrix, alpha, entries)
    entropy = spectrum.entropy()
    step = matrix - matrix.detach()
    step = spectrum.vectors.mT @ ((step + step.mT) / 2) @ spectrum.vectors
    own = step.diagonal(0, -2, -1)
    from_zeros = (spectrum.slopes(entropy) * own * (spectrum.values == 0)).sum(-1)
    from_turning = (spectrum.bends(entropy) * step * step).sum((-2, -1)) / 2
    # This is 0 up to the second derivative, and turns a third, which would be wrong, into NaN.
    limit = own.sum(-1).abs() ** 2.5
    return spectrum.entropy(spectrum.values + own) + from_zeros + from_turning + limit


_entropy = Operation(
    SpectralEntropy,
    reference=_second_order_entropy,
    result=lambda arguments: arguments.matrix.new_empty(arguments.matrix.shape[:-2]),
    portable=_with_pullback,
    per_set=lambda arguments: True,
)
