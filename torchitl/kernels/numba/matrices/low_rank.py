"""A thin factor of a Gaussian kernel's matrix, good for float32 results from order 1 on."""

import numpy as np
import torch
from torch import Tensor

from torchitl.kernels.numba.arrays import Array

# From this size on, a pivoted Cholesky factor is quicker than as many passes over the matrix.
MIN_COUNT = 768


def thin_factor(matrix: Array) -> Tensor | None:
    """(N, r), such that L Lᵀ is near the matrix. None unless r is below about N / 4."""
    from scipy.linalg.lapack import dpstrf

    # A wide kernel has a small entropy, and the part left out must be small beside that.
    sample = matrix[::3, ::3]
    contrast = 1 - sample.mean()
    if contrast < 1e-4 or dpstrf(sample.T, 1e-8 * contrast, lower=True)[2] > 0.75 * len(sample):
        return None
    triangle, order, rank, _ = dpstrf(matrix.T, 1e-8 * contrast, lower=True)
    return torch.from_numpy(np.tril(triangle[:, :rank])[order.argsort()])
