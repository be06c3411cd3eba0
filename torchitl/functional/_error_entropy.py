"""The textbook criterion on errors, as one operation. `ErrorEntropyLoss` is its public form."""

from torch import Tensor

from torchitl._core.devices import can_read
from torchitl.functional._reduction import sample_weights
from torchitl.functional._sigma import held_fixed
from torchitl.functional.entropy import quadratic_entropy
from torchitl.kernels.engine import Operation
from torchitl.kernels.operations.error_statistics import kept_errors
from torchitl.kernels.operations.mee import ErrorEntropy


def _reference(arguments: ErrorEntropy) -> Tensor:
    input, target, weights, sigma = arguments
    errors, sigma = kept_errors(input, target, weights), held_fixed(sigma)
    if weights is None:
        return quadratic_entropy(errors, sigma)
    weights = sample_weights(
        weights,
        "be equal for all outputs of a sample, as ErrorEntropyLoss takes their joint entropy; "
        "MEELoss takes one weight per element",
    )
    empty = ~weights.any(-1)
    if can_read(empty) and not empty.any():
        return quadratic_entropy(errors, sigma, weights=weights)
    entropy = quadratic_entropy(errors, sigma, weights=weights + empty[..., None])
    return entropy.masked_fill(empty, 0)


error_entropy = Operation(ErrorEntropy, reference=_reference, result=None)
