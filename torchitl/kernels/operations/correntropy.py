"""The correntropy loss as an operation. Its reference is in `functional.correntropy`."""

from typing import Any, NamedTuple

from torch import Tensor

# The default σ over the median size of the errors. It is 2.11 standard deviations of normal errors,
# at which the loss keeps 95% of the MSE's efficiency.
WIDTH_PER_MEDIAN = 2.11 * 1.4826


class Correntropy(NamedTuple):
    """The checked arguments of `correntropy_loss`."""

    input: Tensor
    target: Tensor
    weights: Tensor | None  # as for `MEE`
    # A fast form gets None, a float, a tensor that broadcasts against (..., 1, d), or, if there are
    # no weights, a rule's name.
    sigma: Any


class CorrentropyOfEach(Correntropy):
    """The same arguments, for each element's loss. Weights enter only its width and its gaps."""
