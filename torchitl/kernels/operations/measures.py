"""Two measures after their checks and rule, which a device's back end may offer in one launch.

On small sets, the few operations around their sums take longer than the sums do. Each function
returns None unless the back end has such a form; the formula in `functional` then serves.
"""

import math
from typing import NamedTuple

from torch import Tensor

from torchitl.kernels.engine import Operation
from torchitl.kernels.operations.shared import concatenated
from torchitl.kernels.operations.sums import log_kernel_field, log_mean_kernel
from torchitl.kernels.pairs import Width

LOG_2_ROOT_PI = math.log(2 * math.sqrt(math.pi))


class QuadraticEntropy(NamedTuple):
    x: Tensor
    sigma: Width


class CSInformation(NamedTuple):
    x: Tensor
    y: Tensor
    sigma: Width
    sigma_y: Width


def entropy_at_once(x: Tensor, sigma: Width) -> Tensor | None:
    """The quadratic entropy of unweighted sets, (...)."""
    return _entropy(QuadraticEntropy(x, sigma), optional=True)


def information_at_once(x: Tensor, y: Tensor, sigma: Width, sigma_y: Width) -> Tensor | None:
    """The Cauchy-Schwarz mutual information of unweighted sets, (...)."""
    return _information(CSInformation(x, y, sigma, sigma_y), optional=True)


def _reference_entropy(arguments: QuadraticEntropy) -> Tensor:
    x, sigma = arguments
    log_width = sigma.log().mean((-2, -1)) if isinstance(sigma, Tensor) else math.log(sigma)
    return x.shape[-1] * (log_width + LOG_2_ROOT_PI) - log_mean_kernel(x, None, sigma)


def _reference_information(arguments: CSInformation) -> Tensor:
    x, y, sigma, sigma_y = arguments
    of_x, of_y = log_kernel_field(x, None, sigma).exp(), log_kernel_field(y, None, sigma_y).exp()
    both, widths = concatenated([x, y], [sigma, sigma_y])
    apart = of_x.mean(-1) * of_y.mean(-1) / (of_x * of_y).mean(-1) ** 2
    return log_mean_kernel(both, None, widths) + apart.log()


_entropy = Operation(QuadraticEntropy, reference=_reference_entropy, result=None)
_information = Operation(CSInformation, reference=_reference_information, result=None)
