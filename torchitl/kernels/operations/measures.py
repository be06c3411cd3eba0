"""Whole measures as operations, which a back end may offer in one call.

On small sets, the few operations around their sums take longer than the sums do. Each function
returns None unless the back end has such a form; the formula in `functional` then serves.
"""

import math
from typing import NamedTuple

from torch import Tensor

from torchitl.kernels.engine import Operation
from torchitl.kernels.operations.hsic import HSIC, independence_criterion
from torchitl.kernels.operations.rms_width import rms_width
from torchitl.kernels.operations.shared import concatenated
from torchitl.kernels.operations.sums import log_kernel_field, log_mean_kernel
from torchitl.kernels.pairs import Width

LOG_2_ROOT_PI = math.log(2 * math.sqrt(math.pi))


class QuadraticEntropy(NamedTuple):
    x: Tensor
    sigma: Width  # a form takes only one per set


class EntropyAtOwnWidth(NamedTuple):
    """The default of the entropy modules: of order 2, under each set's `rms_width`."""

    x: Tensor
    matrix: bool  # otherwise it is the Parzen entropy


class CSInformation(NamedTuple):
    x: Tensor
    y: Tensor
    sigma: Width
    sigma_y: Width


class DependenceAtOwnWidths(NamedTuple):
    """The default of the modules of dependence: each variable is under its own `rms_width`."""

    x: Tensor
    y: Tensor
    sigma_y: float | None  # y's instead, if it has one, as classes do
    hsic: bool  # otherwise it is the Cauchy-Schwarz mutual information
    unbiased: bool


def entropy_at_once(x: Tensor, sigma: Width) -> Tensor | None:
    """The quadratic entropy of unweighted sets, (...)."""
    return _entropy(QuadraticEntropy(x, sigma), optional=True)


def entropy_at_own_width(x: Tensor, *, matrix: bool) -> Tensor | None:
    """See `EntropyAtOwnWidth`. The sets have no weights, and the result is (...)."""
    return _at_own_width(EntropyAtOwnWidth(x, matrix), optional=True)


def information_at_once(x: Tensor, y: Tensor, sigma: Width, sigma_y: Width) -> Tensor | None:
    """The Cauchy-Schwarz mutual information of unweighted sets, (...)."""
    return _information(CSInformation(x, y, sigma, sigma_y), optional=True)


def dependence_at_own_widths(arguments: DependenceAtOwnWidths) -> Tensor | None:
    """The sets have no weights, and the result is (...)."""
    return _at_own_widths(arguments, optional=True)


def _reference_entropy(arguments: QuadraticEntropy) -> Tensor:
    x, sigma = arguments
    log_width = sigma[..., 0, 0].log() if isinstance(sigma, Tensor) else math.log(sigma)
    return x.shape[-1] * (log_width + LOG_2_ROOT_PI) - log_mean_kernel(x, None, sigma)


def _reference_at_own_width(arguments: EntropyAtOwnWidth) -> Tensor:
    x, sigma = arguments.x, rms_width(arguments.x, None)
    if arguments.matrix:
        return -log_mean_kernel(x, None, sigma / 2)
    return _reference_entropy(QuadraticEntropy(x, sigma))


def _reference_information(arguments: CSInformation) -> Tensor:
    x, y, sigma, sigma_y = arguments
    of_x, of_y = log_kernel_field(x, None, sigma).exp(), log_kernel_field(y, None, sigma_y).exp()
    both, widths = concatenated([x, y], [sigma, sigma_y])
    apart = of_x.mean(-1) * of_y.mean(-1) / (of_x * of_y).mean(-1) ** 2
    return log_mean_kernel(both, None, widths) + apart.log()


def _reference_at_own_widths(arguments: DependenceAtOwnWidths) -> Tensor:
    x, y, sigma_y, hsic, unbiased = arguments
    widths = rms_width(x, None), sigma_y or rms_width(y, None)
    if hsic:
        return independence_criterion(HSIC(x, y, *widths, None, unbiased))
    return _reference_information(CSInformation(x, y, *widths))


_at_own_widths = Operation(DependenceAtOwnWidths, reference=_reference_at_own_widths, result=None)
_entropy = Operation(QuadraticEntropy, reference=_reference_entropy, result=None)
_at_own_width = Operation(EntropyAtOwnWidth, reference=_reference_at_own_width, result=None)
_information = Operation(CSInformation, reference=_reference_information, result=None)
