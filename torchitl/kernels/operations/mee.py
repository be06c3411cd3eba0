"""The MEE loss as an operation, which a back end may offer in one call.

As small torch operations its robust statistics cost more than its kernel sum. The reference
implementation is in `functional.error`, and a test holds each fast form equal to it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchitl.kernels.interface import Pullback, Wanted

# The spread is half the shortest interval that holds this share of the errors. For a normal
# distribution that is one standard deviation. No simple fraction such as 2/3 lies near it, so
# a count of equal weights never sits on the threshold, where a tiny further weight would tip it.
BULK_PER_MILLION = 682_689
BULK = BULK_PER_MILLION / 1_000_000

# Among n errors that interval comes out too short. It is stretched by 1 + BIAS / max(n, COUNT).
SMALL_SAMPLE_BIAS = 5.0
SMALL_SAMPLE_COUNT = 10.0

BIWEIGHT_WINDOW = 9.0  # in spreads
BIWEIGHT_STEPS = 2

# The Huber term pulls up to the first d at which mean min(|e - m| / s, d) = BUDGET + SLACK · d.
# So errors that are rarer than SLACK get the strongest pull, and many far ones a weak pull each.
PULL_BUDGET = 0.75
PULL_SLACK = 0.05
PULL_KNOTS = 5  # d is sought between 1, 2, 4, 8 and 16

# The value takes a fixed d. With the d above it could rise as the fit improves.
VALUE_LIMIT = 2.0

# Below this mean of min((e - m)² / σ², 1), rounding would swamp v⁻² - 1, which then equals it.
FLAT_KERNEL = 1e-11

MAX_FUSED_ERRORS = 2**29  # sums of two indices must fit in 32 bits


class MEE(NamedTuple):
    """The checked arguments of `mee_loss`."""

    input: Tensor
    target: Tensor
    # In the input's shape and dtype, perhaps with strides of 0. They have any scale, and may all be
    # 0. If one is negative or not finite, the loss is NaN. A fast form is not asked their gradient.
    weights: Tensor | None
    sigma: Any  # a fast form gets only a float or None
    width: float
    tail: float
    output_dim: int | None  # not negative
    each_output: bool = False  # give the outputs' own losses, (K,), and no gradient


class MEEWithWidths(MEE):
    """The same arguments, with a tensor as `sigma` that has one width, or one for each output.

    Without weights, it may be a rule's name instead.
    """


class MEEOfEach(MEE):
    """The same arguments with either kind of `sigma`, for each element's part of its output's loss.

    It takes no gradient.
    """


class ErrorEntropy(NamedTuple):
    """The checked arguments of `ErrorEntropyLoss`. A rule passes on no gradient."""

    input: Tensor
    target: Tensor
    weights: Tensor | None  # in the input's shape and dtype
    sigma: Any


def least_spread(dtype: torch.dtype) -> float:
    """A floor for the spread, at which its square and its inverse are still in range."""
    return float(torch.finfo(dtype).tiny ** 0.5)


def largest_error(dtype: torch.dtype) -> float:
    """In σ. Errors are clipped at this for the kernel sum, so that it does not overflow."""
    return torch.finfo(dtype).max / 256


def pullback_of(slopes: Tensor, wanted: Wanted, by_sigma: Tensor | None = None) -> Pullback:
    """From the loss's gradients by its input and its width."""

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        gradients = {} if by_sigma is None else {"sigma": by_sigma.mul_(grad)}
        gradient = slopes.mul_(grad)
        if "input" in wanted:
            gradients["input"] = gradient
        if "target" in wanted:
            gradients["target"] = -gradient
        return gradients

    return pullback
