"""Eigenvalues of kernel matrices, in the cheapest way that keeps an entropy's gradient exact."""

import torch
from torch import Tensor

_MIN_SIZE_FOR_FLOAT32 = 64
_MIN_SIZE_FOR_LOW_RANK = 256


def eigen(matrix: Tensor, vectors: bool) -> tuple[Tensor, Tensor]:
    """The ascending eigenvalues and, if wanted, the eigenvectors."""
    if matrix.is_mps:  # it has no symmetric eigensolver
        values, basis = eigen(matrix.cpu(), vectors)
        return values.to(matrix.device), basis.to(matrix.device)
    if vectors:
        return tuple(torch.linalg.eigh(matrix))
    return torch.linalg.eigvalsh(matrix), matrix[..., :0]


def eigen_for_float32(matrix: Tensor, alpha: float, vectors: bool) -> tuple[Tensor, Tensor]:
    """As `eigen`, for a float64 matrix on the CPU whose entropy is wanted in float32."""
    size = matrix.shape[-1]
    if alpha >= 1 and size >= _MIN_SIZE_FOR_FLOAT32:
        single = matrix.float()
        if _float32_is_enough(single, alpha):
            return eigen(single, vectors)
        if matrix.ndim == 2 and size >= _MIN_SIZE_FOR_LOW_RANK:
            factor = _thin_factor(matrix)
            if factor is not None:
                values, basis = eigen(factor.mT @ factor, vectors)
                basis = factor @ (basis / values.sqrt()) if vectors else basis
                return torch.cat([values.new_zeros(size - len(values)), values]), basis
    return eigen(matrix, vectors)


def _float32_is_enough(matrix: Tensor, alpha: float) -> bool:
    """A float32 eigensolver is twice as fast, but blurs eigenvalues below 1e-7 of the largest.

    The gradient stays within 1e-5 if the matrix is near neither the identity nor all ones, and
    small eigenvalues either count for little or do not occur.
    """
    row_sums = matrix.sum(-1)
    neighbours = row_sums.sum(-1) / matrix.diagonal(0, -2, -1).sum(-1)
    if not ((neighbours >= 2) & (neighbours <= matrix.shape[-1] / 2)).all():
        return False
    if alpha >= 1.5:
        return alpha <= 8
    lowered = matrix.clone()
    lowered.diagonal(0, -2, -1).sub_(5e-5 * row_sums.amax(-1, keepdim=True))
    return not torch.linalg.cholesky_ex(lowered).info.any()


def _thin_factor(matrix: Tensor) -> Tensor | None:
    """A thin L with L Lᵀ near the matrix, if any. In few dimensions most eigenvalues are 0."""
    from scipy.linalg.lapack import dpstrf

    diagonal = matrix.diagonal()
    # A wide kernel has a small entropy, and the part left out must be small beside that.
    tolerance = 1e-8 * float(diagonal.mean() - matrix.mean())
    triangle, order, rank, _ = dpstrf(matrix.numpy().T, tolerance, lower=True)
    if not (tolerance > 1e-12 and 0 < rank <= 0.75 * len(matrix)):
        return None
    factor = torch.empty(len(matrix), rank, dtype=matrix.dtype)
    factor[order - 1] = torch.from_numpy(triangle[:, :rank]).tril()
    # The factorisation also stops early at a matrix that is not positive semi-definite.
    return factor if ((factor * factor).sum(-1) - diagonal).abs().max() <= 2 * tolerance else None
