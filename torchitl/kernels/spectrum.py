"""The Rényi entropy of a matrix's eigenvalues, with derivatives that survive ties and zeros."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.devices import can_read
from torchitl.kernels.means import log_power_mean


def eigen(matrix: Tensor, vectors: bool) -> tuple[Tensor, Tensor]:
    """The ascending eigenvalues and, if wanted, the eigenvectors."""
    if matrix.is_mps:  # it has no symmetric eigensolver
        values, basis = eigen(matrix.cpu(), vectors)
        return values.to(matrix.device), basis.to(matrix.device)
    if vectors:
        return tuple(torch.linalg.eigh(matrix))
    return torch.linalg.eigvalsh(matrix), matrix[..., :0]


def rounding_of(
    entries: torch.dtype, solver: torch.dtype, count: int
) -> tuple[float, float, float]:
    """How far rounding moves the eigenvalues of a matrix that was computed in the dtype `entries`.

    Returns:
        The usual error, as a share of the matrix's norm. The error where entries are long sums, as
        a share of the trace; half precision sums in float32. And the most that is taken for
        rounding, as a share of the norm; a float64 matrix may have been computed in float32.
    """
    eps, single = torch.finfo(entries).eps, torch.finfo(torch.float32).eps
    usual = 2 * eps / math.sqrt(count) + 8 * torch.finfo(solver).eps
    return usual, 8 * min(eps, single) / math.sqrt(count), math.sqrt(max(eps, single))


class Spectrum(NamedTuple):
    values: Tensor  # (..., N), ascending. Those that rounding cannot tell from 0 are 0.
    floor: Tensor  # (..., 1): the size of that rounding
    vectors: Tensor
    alpha: float

    @classmethod
    def of(
        cls, matrix: Tensor, alpha: float, entries: torch.dtype, vectors: bool = True
    ) -> "Spectrum":
        matrix, count = matrix.detach(), matrix.shape[-1]
        size = torch.linalg.matrix_norm(matrix)[..., None]
        # The eigensolver raises on NaN, which must reach the result instead.
        readable = can_read(matrix)
        solved = matrix if readable and size.isfinite().all() else matrix.nan_to_num(0, 0, 0)
        values, basis = eigen(solved, vectors)
        of_norm, of_trace, negative = rounding_of(entries, matrix.dtype, count)
        floor, indefinite = size * of_norm, values[..., :1] < -size * negative
        if alpha < 1:
            # These orders magnify the smallest eigenvalues. Rounding falls on both sides of 0, so
            # the lowest one shows its size, unless too few are 0 for that.
            noise = (of_trace * values.sum(-1, keepdim=True)).maximum(-4 * values[..., :1])
            floor = floor.maximum(noise)
        if readable and indefinite.any():
            raise ValueError(
                f"a Gram matrix must be positive semi-definite, got the eigenvalue {values.min():g}"
            )
        nan_if_bad = (size * 0).masked_fill(indefinite, math.nan)
        return cls(values.masked_fill(values <= floor, 0) + nan_if_bad, floor, basis, alpha)

    def entropy(self, values: Tensor | None = None) -> Tensor:
        zero = self.values == 0
        values = self.values if values is None else values.masked_fill(zero, 0)
        shares = values / values.sum(-1, keepdim=True)
        return -log_power_mean(
            shares.masked_fill(zero, 1).log(), power=self.alpha - 1, weights=shares
        )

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
