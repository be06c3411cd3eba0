"""The Rényi entropy of a matrix's eigenvalues, with derivatives that survive ties and zeros."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.devices import can_read
from torchitl.functional._eigensolvers import eigen, eigen_for_float32
from torchitl.kernels.means import log_power_mean


class Precision(NamedTuple):
    entries: torch.dtype  # in which the matrix was computed
    result: torch.dtype


class Spectrum(NamedTuple):
    values: Tensor  # (..., N), ascending. Those that rounding cannot tell from 0 are 0.
    floor: Tensor  # (..., 1): the size of that rounding
    vectors: Tensor  # of the largest eigenvalues, if not of all
    alpha: float

    @classmethod
    def of(
        cls, matrix: Tensor, alpha: float, precision: Precision, vectors: bool = True
    ) -> "Spectrum":
        matrix, count = matrix.detach(), matrix.shape[-1]
        size = torch.linalg.matrix_norm(matrix)[..., None]
        # The eigensolver raises on NaN, which must reach the result instead.
        readable = can_read(matrix)
        solved = matrix if readable and size.isfinite().all() else matrix.nan_to_num(0, 0, 0)
        shortcuts = readable and precision.result == torch.float32
        values, basis = (
            eigen_for_float32(solved, alpha, vectors) if shortcuts else eigen(solved, vectors)
        )
        entries = torch.finfo(precision.entries).eps
        floor = size * (2 * entries / math.sqrt(count) + 8 * torch.finfo(matrix.dtype).eps)
        # A float64 matrix may have been computed in float32.
        rounding = max(entries, torch.finfo(torch.float32).eps)
        indefinite = values[..., :1] < -size * math.sqrt(rounding)
        values = values.to(matrix.dtype)
        if alpha < 1:
            floor = floor.maximum(_noise_of_sums(values, entries))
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


def _noise_of_sums(values: Tensor, eps: float) -> Tensor:
    """A bound on the eigenvalues that rounding adds to a matrix whose entries are long sums.

    Orders below 1 magnify the smallest eigenvalues, and would count each of those. Rounding falls
    on both sides of 0, so the lowest eigenvalue shows its size. Where too few are 0 for that, a few
    roundings of each entry are assumed; half precision sums in float32.
    """
    trace = values.sum(-1, keepdim=True)
    assumed = 8 * min(eps, torch.finfo(torch.float32).eps) / math.sqrt(values.shape[-1]) * trace
    return assumed.maximum(-4 * values[..., :1])
