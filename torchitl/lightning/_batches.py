"""Batches of the form (x, y) or (x, y, weights)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchitl._core.inputs import check_tensor


def is_supervised(batch: Any) -> bool:
    return isinstance(batch, (tuple, list)) and len(batch) in (2, 3)


def loss_arguments(network: Callable[[Any], Tensor], batch: Any) -> tuple[Tensor, ...]:
    """The prediction and the target in one shape, and then the weights, if the batch has any."""
    if not is_supervised(batch):
        length = f" of {len(batch)}" if isinstance(batch, (tuple, list)) else ""
        raise TypeError(
            f"a batch must be (x, y) or (x, y, weights), got a {type(batch).__name__}{length}"
        )
    prediction, target = network(batch[0]), batch[1]
    check_tensor("the model's output", prediction)
    check_tensor("y", target)
    weights = [_per_target(batch[2], target)] if len(batch) == 3 else []
    if prediction.shape == target.shape:
        return prediction, target, *weights
    # torch's own losses would broadcast (N, 1) against (N,), and learn the mean.
    if prediction.squeeze().shape != target.squeeze().shape:
        raise ValueError(
            "the model's output and y must have the same shape, "
            f"got {tuple(prediction.shape)} and {tuple(target.shape)}"
        )
    # The longer shape has the axis of outputs.
    shape = prediction.shape if prediction.ndim > target.ndim else target.shape
    return tuple(each.reshape(shape) for each in (prediction, target, *weights))


def _per_target(weights: Tensor, target: Tensor) -> Tensor:
    """The batch is the first axis of both, so their axes are matched from the left."""
    check_tensor("weights", weights)
    axes = max(weights.ndim, target.ndim)
    own, wanted = ((*each.shape, *[1] * (axes - each.ndim)) for each in (weights, target))
    if any(size not in (1, full) for size, full in zip(own, wanted, strict=True)):
        raise ValueError(
            "weights must hold one value per sample or one per target, "
            f"got {tuple(weights.shape)} for y of {tuple(target.shape)}"
        )
    return weights.reshape(own).expand(wanted).reshape(target.shape)
