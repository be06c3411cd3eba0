"""The Cauchy-Schwarz divergence as one operation, as three would cost more than small sums do."""

from typing import NamedTuple

from torch import Tensor

from torchitl._core.devices import widest_float
from torchitl.kernels.engine import Operation
from torchitl.kernels.operations.sums import log_mean_kernel
from torchitl.kernels.pairs import Width


class CSDivergence(NamedTuple):
    """`log V(x, x) + log V(y, y) - 2 log V(x, y)`, (...). See `sums` for the shapes."""

    x: Tensor
    y: Tensor
    sigma: Width
    weights_x: Tensor | None
    weights_y: Tensor | None


def _reference(arguments: CSDivergence) -> Tensor:
    x, y, sigma, weights_x, weights_y = arguments
    within = log_mean_kernel(x, None, sigma, weights_x) + log_mean_kernel(y, None, sigma, weights_y)
    return within.sub(log_mean_kernel(x, y, sigma, weights_x, weights_y), alpha=2)


cauchy_schwarz = Operation(
    CSDivergence,
    reference=_reference,
    result=lambda each: each.x.new_empty(each.x.shape[:-2], dtype=widest_float(each.x.device)),
    per_set=lambda each: True,
)
