"""The dense kernel matrix, for the measures that need its spectrum."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchitl._core.devices import is_tracing, is_transformed, widest_float
from torchitl._core.order import robust_centre
from torchitl.kernels.by_rows import Run, by_rows, can_go_by_rows
from torchitl.kernels.engine import Operation
from torchitl.kernels.interface import Backend, Result, Wanted
from torchitl.kernels.pairs import Width
from torchitl.kernels.torch.tiled import row_tiles

# The matrix product is off by 1e-16 |z|², which is kept below the result's own rounding.
MAX_NORM_FOR_PRODUCT = {torch.float32: 1e5, torch.float64: 1e3}
_MAX_DIFFERENCES = 2**22


class Exponents(NamedTuple):
    """`-|x_i - x_j|² / 4σ²`, (..., N, N), which a back end may offer without waiting."""

    x: Tensor
    sigma: Width


_pair_exponents = Operation(
    Exponents, reference=lambda each: _exponents(each.x, each.x, 0.5 / each.sigma), result=None
)


class Gram(NamedTuple):
    """`exp(-|x_i - x_j|² / 2σ²)`, (..., N, N), in float64 where the device has it."""

    x: Tensor
    sigma: Width
    result: torch.dtype  # of the measure that it is for


def _gram(arguments: Gram) -> Tensor:
    x, sigma, result = arguments
    wide = x.to(widest_float(x.device))
    sigma = sigma.to(wide.dtype) if isinstance(sigma, Tensor) else sigma
    if (found := _pair_exponents(Exponents(wide, sigma), optional=True)) is not None:
        return (2 * found).exp_()
    scale = math.sqrt(math.log2(math.e) / 2) / sigma
    if is_transformed() and can_go_by_rows() and x.numel() * x.shape[-2] > _MAX_DIFFERENCES:
        return (2 * by_rows(_pair_exponents, Exponents(wide, sigma), _runs)).exp()
    if wide.dtype != torch.float64 or is_transformed() or is_tracing():
        return _exponents(wide, wide, scale).exp2()
    z = (wide - robust_centre(wide)) * scale
    norms = (z * z).sum(-1, keepdim=True)
    ones = torch.ones_like(norms)
    exponents = torch.cat([2 * z, -norms, ones], -1) @ torch.cat([z, ones, -norms], -1).mT
    exponents.diagonal(0, -2, -1).zero_()  # its rounding would swamp a tiny gradient
    # Rows that are too far out for the product, in any set, are replaced by their differences.
    far = ~(norms <= MAX_NORM_FOR_PRODUCT[result]).reshape(-1, x.shape[-2]).all(0)
    if far.any():
        rows = far.nonzero()[:, 0]
        # Recomputed in the backward pass, so that only one run's differences exist at a time.
        runs = rows.split(max(1, _MAX_DIFFERENCES // x.numel()))
        exact = torch.cat(
            [
                checkpoint(_exponents, wide[..., run, :], wide, scale, use_reentrant=False)
                for run in runs
            ],
            -2,
        )
        exponents = exponents.index_copy(-2, rows, exact).index_copy(-1, rows, exact.mT)
    return exponents.exp2_()


gram_matrix = Operation(
    Gram,
    reference=_gram,
    result=lambda gram: gram.x.new_empty(
        (*gram.x.shape[:-1], gram.x.shape[-2]), dtype=widest_float(gram.x.device)
    ),
)


def _runs(whole: Exponents) -> list[Run]:
    """Each has about as many differences as the matrix has elements."""

    def of_rows(rows: slice, each: Exponents) -> Tensor:
        return _exponents(each.x[..., rows, :], each.x, 0.5 / each.sigma)

    count, dimensions = whole.x.shape[-2:]
    runs = row_tiles(whole.x, whole.x.numel(), least=1 + count // dimensions)
    return [(rows, functools.partial(of_rows, rows)) for rows in runs]


def _exponents(rows: Tensor, columns: Tensor, scale: Width) -> Tensor:
    scale = scale[..., None, :] if isinstance(scale, Tensor) else scale
    t = (rows[..., :, None, :] - columns[..., None, :, :]) * scale
    return -(t * t).sum(-1)


class TraceOfPower(NamedTuple):
    matrix: Tensor
    order: int

    def lower_power_and_log_trace(self) -> tuple[Tensor, Tensor]:
        matrix = self.matrix / self.matrix.shape[-1]
        lower = matrix.matrix_power(self.order - 1)
        return lower, (lower * matrix).sum((-2, -1)).log()


def log_trace_of_power(matrix: Tensor, order: int) -> Tensor:
    """`log tr (K / N)^order` of a symmetric float64 matrix."""
    return _log_trace(TraceOfPower(matrix, order))


def _log_trace_and_pullback(trace: TraceOfPower, wanted: Wanted, backend: Backend) -> Result:
    """The gradient is the lower power itself, which spares two thirds of the products."""
    lower, value = trace.lower_power_and_log_trace()
    slope = trace.order / lower.shape[-1] / value.exp()
    return value, lambda grad: {"matrix": lower.mul_((grad * slope)[..., None, None])}


_log_trace = Operation(
    TraceOfPower,
    reference=lambda trace: trace.lower_power_and_log_trace()[1],
    result=None,
    portable=_log_trace_and_pullback,
    backend="torch",
)
