"""A thin factor of a Gaussian kernel's matrix, good for float32 results from order 1 on."""

import numpy as np
import torch
from torch import Tensor

from torchitl.kernels.numba.arrays import Array
from torchitl.kernels.numba.matrices.padded import zeros
from torchitl.kernels.numba.matrices.tridiagonal import Tridiagonal

# From this size on, a pivoted Cholesky factor is quicker than as many passes over the matrix.
MIN_COUNT = 768


def thin_factor(matrix: Array) -> Tensor | None:
    """(N, r), such that L Lᵀ is near the matrix. None unless a sample has a low rank."""
    count = len(matrix) // 3
    sample = zeros(1, count, count)
    sample[0, :count, :count] = matrix[2::3, 2::3]
    # A wide kernel has a small entropy, and the part left out must be small beside that.
    tolerance = 1e-8 * (1 - sample.sum() / count**2)
    # LAPACK would tell the sample's rank too, but its threads then spin for long.
    rank = np.count_nonzero(Tridiagonal.of(sample, count, 0.0).bands[0, 0] * count > tolerance)
    if tolerance < 1e-12 or rank > 0.8 * count:
        return None
    from scipy.linalg.lapack import dpstrf

    triangle, order, rank, _ = dpstrf(matrix.T, tolerance, lower=True)
    return torch.from_numpy(np.tril(triangle[:, :rank])[order.argsort()])
