"""The dense kernel matrix, for the measures that need its eigenvalues."""

import math

import torch
from torch import Tensor

from torchitl.kernels.devices import is_transformed, widest_float
from torchitl.kernels.matmul import robust_centre
from torchitl.kernels.pairs import Width

# The matrix product is off by 1e-16 |z|², which is kept below the result's own rounding.
_MAX_SQUARED_NORM = {torch.float32: 1e5, torch.float64: 1e3}
_MAX_DIFFERENCES = 2**24


def gram_matrix(x: Tensor, sigma: Width, result: torch.dtype) -> Tensor:
    """`exp(-|x_i - x_j|² / 2σ²)`, (..., N, N), in float64 where the device has it."""
    wide = x.to(widest_float(x.device))
    scale = math.sqrt(math.log2(math.e) / 2) / (
        sigma.to(wide.dtype) if isinstance(sigma, Tensor) else sigma
    )
    if wide.dtype == torch.float64 and not (is_transformed() or torch.compiler.is_compiling()):
        centre = robust_centre(wide.detach())
        z = (wide - centre) * scale
        norms = (z * z).sum(-1, keepdim=True)
        if norms.numel() == 0 or norms.max() <= _MAX_SQUARED_NORM[result]:
            ones = torch.ones_like(norms)
            exponents = torch.cat([2 * z, -norms, ones], -1) @ torch.cat([z, ones, -norms], -1).mT
            return exponents.exp2_()
        if x.numel() * x.shape[-2] > _MAX_DIFFERENCES and x.shape[-1] > 8:
            distances = torch.cdist(z, z, compute_mode="donot_use_mm_for_euclid_dist")
            return (-distances * distances).exp2()
    t = (wide[..., :, None, :] - wide[..., None, :, :]) * (
        scale[..., None, :] if isinstance(scale, Tensor) else scale
    )
    return (-(t * t).sum(-1)).exp2()
