"""The entropy of a matrix's `Spectrum`, under each of torch's autograd modes."""

import math
from typing import Any

import torch
from torch import Tensor

from torchitl._core.autograd import needs_gradient, rebuilt_gradients
from torchitl._core.devices import is_transformed, without_autocast
from torchitl._core.operators import define_operator
from torchitl.functional._spectrum import Precision, Spectrum

MAX_MATRIX_ELEMENTS = 2**26


def check_matrix_size(batch: torch.Size, count: int) -> None:
    if math.prod(batch) * count * count > MAX_MATRIX_ELEMENTS:
        raise ValueError(
            f"{math.prod(batch)} matrices of {count} x {count} are past the limit of "
            f"{MAX_MATRIX_ELEMENTS} elements for eigenvalues; use alpha=2, which needs none, "
            "or fewer samples"
        )


def spectral_entropy(matrix: Tensor, alpha: float, precision: Precision) -> Tensor:
    """Of the eigenvalues of a symmetric (..., N, N) matrix over its trace."""
    if is_transformed():
        return _second_order_entropy(matrix, alpha, precision)
    if torch.compiler.is_compiling():
        return _first_order_entropy(matrix, alpha, precision)
    if needs_gradient([matrix]):
        return _SpectralEntropy.apply(matrix, alpha, precision)
    return Spectrum.of(matrix, alpha, precision, vectors=False).entropy()


class _SpectralEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, alpha: float, precision: Precision) -> Tensor:
        spectrum = Spectrum.of(matrix, alpha, precision)
        entropy = spectrum.entropy()
        ctx.save_for_backward(matrix, spectrum.vectors, spectrum.slopes(entropy))
        ctx.settings = alpha, precision
        return entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrix, vectors, slopes = ctx.saved_tensors
        if torch.is_grad_enabled():
            return rebuilt_gradients(ctx, _second_order_entropy, (matrix, *ctx.settings), grad)
        return _gradient(vectors, slopes * grad[..., None]), None, None


def _gradient(vectors: Tensor, slopes: Tensor) -> Tensor:
    """By the matrix. What the slopes share is a multiple of the identity, and needs no rounding."""
    rank = vectors.shape[-1]
    common = slopes.narrow(-1, rank // 2 if rank == slopes.shape[-1] else 0, 1)
    with without_autocast(vectors):
        scaled = vectors * (slopes[..., -rank:] - common).to(vectors.dtype)[..., None, :]
        gradient = (scaled @ vectors.mT).to(slopes.dtype)
    gradient.diagonal(0, -2, -1).add_(common)
    return gradient


def _first_order_entropy(matrix: Tensor, alpha: float, precision: Precision) -> Tensor:
    """For compilers, which take one derivative. In an operator, shortcuts can read values."""
    wanted, fixed = needs_gradient([matrix]), matrix.detach()
    entropy, gradient = torch.ops.torchitl.spectrum(fixed, alpha, *precision, wanted)
    if not wanted:
        return entropy
    step = matrix - fixed
    # This is 0 up to the first derivative, and turns a second, which would be wrong, into NaN.
    limit = step[..., 0, 0].abs() ** 1.5
    return entropy + (gradient * step).sum((-2, -1)) + limit


def _second_order_entropy(matrix: Tensor, alpha: float, precision: Precision) -> Tensor:
    """The entropy's expansion around the matrix (Daleckii and Krein), in plain operations.

    Differentiating the eigenvectors instead would divide by the gaps between eigenvalues.
    """
    spectrum = Spectrum.of(matrix, alpha, precision._replace(result=torch.float64))
    entropy = spectrum.entropy()
    step = matrix - matrix.detach()
    step = spectrum.vectors.mT @ ((step + step.mT) / 2) @ spectrum.vectors
    own = step.diagonal(0, -2, -1)
    from_zeros = (spectrum.slopes(entropy) * own * (spectrum.values == 0)).sum(-1)
    from_turning = (spectrum.bends(entropy) * step * step).sum((-2, -1)) / 2
    # This is 0 up to the second derivative, and turns a third, which would be wrong, into NaN.
    limit = own.sum(-1).abs() ** 2.5
    return spectrum.entropy(spectrum.values + own) + from_zeros + from_turning + limit


def _operator(
    matrix: Tensor, alpha: float, entries: torch.dtype, result: torch.dtype, gradient: bool
) -> tuple[Tensor, Tensor]:
    spectrum = Spectrum.of(matrix, alpha, Precision(entries, result), gradient)
    entropy = spectrum.entropy()
    found = (
        _gradient(spectrum.vectors, spectrum.slopes(entropy)) if gradient else matrix.new_empty(0)
    )
    return entropy.contiguous(), found.contiguous()


def _operator_shapes(matrix: Tensor, *settings: object) -> tuple[Tensor, Tensor]:
    return matrix.new_empty(matrix.shape[:-2]), matrix.new_empty(
        matrix.shape if settings[-1] else 0
    )


define_operator(
    "spectrum",
    "(Tensor matrix, float alpha, ScalarType entries, ScalarType result, bool gradient) "
    "-> (Tensor, Tensor)",
    _operator,
    _operator_shapes,
)
