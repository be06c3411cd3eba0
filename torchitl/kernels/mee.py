"""The MEE loss as an operation, which a back end may offer in one call.

As small torch operations its robust statistics cost more than its kernel sum. The reference
implementation is in `functional.error`, and a test holds each fast form equal to it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchitl.kernels.interface import Pullback, Wanted

SHORTEST_TWO_THIRDS = 1.935  # of a normal distribution, in standard deviations
MAD_TO_STD = 1.4826
BIWEIGHT_WINDOW = 9.0  # in spreads
BIWEIGHT_STEPS = 3
HUBER_MIN_DELTA = 3.0  # in spreads

MAX_FUSED_ERRORS = 2**29  # sums of two indices must fit in 32 bits


class MEE(NamedTuple):
    """The checked arguments of `mee_loss`."""

    input: Tensor
    target: Tensor
    sigma: Any  # a fast form gets only a float or None
    width: float
    tail: float
    output_dim: int | None  # not negative


def least_spread(dtype: torch.dtype) -> float:
    """A floor for the spread, at which its square and its inverse are still in range."""
    return float(torch.finfo(dtype).tiny ** 0.5)


def pullback_of(slopes: Tensor, wanted: Wanted) -> Pullback:
    """From the loss's gradient by its input."""

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        gradient = slopes.mul_(grad)
        gradients = {"input": gradient} if "input" in wanted else {}
        return gradients | {"target": -gradient} if "target" in wanted else gradients

    return pullback
