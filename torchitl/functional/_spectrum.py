"""The Rényi entropy of a matrix's eigenvalues, with derivatives that survive ties and zeros."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchitl.functional._eigen import eigen, eigen_for_float32
from torchitl.functional._means import log_power_mean
from torchitl.kernels.autograd import needs_gradient, rebuilt_gradients
from torchitl.kernels.devices import can_read, is_transformed, without_autocast

MAX_MATRIX_ELEMENTS = 2**26


def check_matrix_size(batch: torch.Size, count: int) -> None:
    if math.prod(batch) * count * count > MAX_MATRIX_ELEMENTS:
        raise ValueError(
            f"{math.prod(batch)} matrices of {count} x {count} are past the limit of "
            f"{MAX_MATRIX_ELEMENTS} elements for eigenvalues; use alpha=2, which needs none, "
            "or fewer samples"
        )


class Precision(NamedTuple):
    entries: torch.dtype  # in which the matrix was computed
    result: torch.dtype


def spectral_entropy(matrix: Tensor, alpha: float, precision: Precision) -> Tensor:
    """Of the eigenvalues of a symmetric (..., N, N) matrix over its trace."""
    if is_transformed() or torch.compiler.is_compiling():
        return _second_order_entropy(matrix, alpha, precision)
    if needs_gradient([matrix]):
        return _SpectralEntropy.apply(matrix, alpha, precision)
    return _Spectrum.of(matrix, alpha, precision, vectors=False).entropy()


class _Spectrum(NamedTuple):
    values: Tensor  # (..., N), ascending. Those that rounding cannot tell from 0 are 0.
    floor: Tensor  # (..., 1): the size of that rounding
    vectors: Tensor  # of the largest eigenvalues, if not of all
    alpha: float

    @classmethod
    def of(
        cls, matrix: Tensor, alpha: float, precision: Precision, vectors: bool = True
    ) -> "_Spectrum":
        matrix, count = matrix.detach(), matrix.shape[-1]
        size = torch.linalg.matrix_norm(matrix)[..., None]
        # The solver raises on NaN, which must reach the result instead.
        readable = can_read(matrix)
        solved = matrix if readable and size.isfinite().all() else matrix.nan_to_num(0, 0, 0)
        shortcuts = readable and precision.result == torch.float32
        values, basis = (
            eigen_for_float32(solved, alpha, vectors) if shortcuts else eigen(solved, vectors)
        )
        entries = torch.finfo(precision.entries).eps
        floor = size * (2 * entries / math.sqrt(count) + 8 * torch.finfo(matrix.dtype).eps)
        indefinite = values[..., :1] < -size * math.sqrt(
            max(entries, torch.finfo(values.dtype).eps)
        )
        values = values.to(matrix.dtype)
        if readable and indefinite.any():
            raise ValueError(
                f"a Gram matrix must be positive semi-definite, got the eigenvalue {values.min():g}"
            )
        poison = (size * 0).masked_fill(indefinite, math.nan)
        return cls(values.masked_fill(values <= floor, 0) + poison, floor, basis, alpha)

    def entropy(self, values: Tensor | None = None) -> Tensor:
        zero = self.values == 0
        values = self.values if values is None else values.masked_fill(zero, 0)
        shares = values / values.sum(-1, keepdim=True)
        return -log_power_mean(shares.masked_fill(zero, 1).log(), shares, self.alpha - 1)

    def slopes(self, entropy: Tensor) -> Tensor:
        """The entropy's derivative by each eigenvalue."""
        values, alpha = self.values, self.alpha
        trace = values.sum(-1, keepdim=True)
        if alpha == math.inf:
            top = (values >= values[..., -1:] - self.floor).to(values.dtype)
            return 1 / trace - top / (top.sum(-1, keepdim=True) * values[..., -1:])
        surprise = (values.maximum(self.floor) / trace).log() + entropy[..., None]
        slopes = (
            -alpha
            / trace
            * (surprise if alpha == 1 else (surprise * (alpha - 1)).expm1() / (alpha - 1))
        )
        # Below order 1 the slope at 0 is infinite. Those eigenvalues are taken to stay at 0.
        return slopes if alpha >= 1 else slopes.masked_fill(values == 0, 0)

    def bends(self, entropy: Tensor) -> Tensor:
        """The divided differences of the slopes between distinct indices, (..., N, N)."""
        values, slopes = self.values, self.slopes(entropy)
        gaps = values[..., :, None] - values[..., None, :]
        middles = (values[..., :, None] + values[..., None, :]) / 2
        at_ties = torch.zeros_like(gaps)
        if self.alpha < math.inf:
            trace = values.sum(-1)[..., None, None]
            surprise = (middles / trace).log() + entropy[..., None, None]
            at_ties = -self.alpha * (surprise * (self.alpha - 1)).exp() / (trace * middles)
        tied = gaps.abs() <= middles * torch.finfo(values.dtype).eps ** (1 / 3)
        bends = torch.where(tied, at_ties, (slopes[..., :, None] - slopes[..., None, :]) / gaps)
        own = torch.eye(values.shape[-1], dtype=torch.bool, device=values.device)
        return bends.masked_fill(own | (middles == 0), 0)


class _SpectralEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, alpha: float, precision: Precision) -> Tensor:
        spectrum = _Spectrum.of(matrix, alpha, precision)
        entropy = spectrum.entropy()
        ctx.save_for_backward(matrix, spectrum.vectors, spectrum.slopes(entropy))
        ctx.settings = alpha, precision
        return entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrix, vectors, slopes = ctx.saved_tensors
        if torch.is_grad_enabled():
            return rebuilt_gradients(ctx, _second_order_entropy, (matrix, *ctx.settings), grad)
        # What the slopes have in common is a multiple of the identity, which needs no rounding.
        slopes = slopes * grad[..., None]
        rank = vectors.shape[-1]
        common = slopes.narrow(-1, rank // 2 if rank == slopes.shape[-1] else 0, 1)
        with without_autocast(vectors):
            scaled = vectors * (slopes[..., -rank:] - common).to(vectors.dtype)[..., None, :]
            gradient = (scaled @ vectors.mT).to(matrix.dtype)
        gradient.diagonal(0, -2, -1).add_(common)
        return gradient, None, None


def _second_order_entropy(matrix: Tensor, alpha: float, precision: Precision) -> Tensor:
    """The entropy's expansion around the matrix (Daleckii and Krein), in plain operations.

    Differentiating the eigenvectors instead would divide by the gaps between eigenvalues.
    """
    spectrum = _Spectrum.of(matrix, alpha, precision._replace(result=torch.float64))
    entropy = spectrum.entropy()
    step = matrix - matrix.detach()
    step = spectrum.vectors.mT @ ((step + step.mT) / 2) @ spectrum.vectors
    own = step.diagonal(0, -2, -1)
    from_zeros = (spectrum.slopes(entropy) * own * (spectrum.values == 0)).sum(-1)
    from_turning = (spectrum.bends(entropy) * step * step).sum((-2, -1)) / 2
    # This is 0 up to the second derivative, and turns a third, which would be wrong, into NaN.
    limit = own.sum(-1).abs() ** 2.5
    return spectrum.entropy(spectrum.values + own) + from_zeros + from_turning + limit
