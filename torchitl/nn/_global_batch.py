"""The arguments of a module's `forward`, gathered from all ranks."""

from typing import Any

from torch import Tensor

from torchitl.distributed.exchange import gather_each


def gather_two_sets(
    x: Tensor, y: Tensor, weights_x: Tensor | None, weights_y: Tensor | None
) -> list[Any]:
    weights = {"weights_x": weights_x, "weights_y": weights_y}
    return gather_each({"x": x, "y": y, **weights}, dict.fromkeys(weights, -1))


def gather_paired(x: Tensor, y: Tensor, weights: Tensor | None, *, discrete_y: bool) -> list[Any]:
    axes = {"weights": -1}
    if discrete_y:
        is_column = y.ndim > 1 and y.shape[-2:] == (x.shape[max(x.ndim - 2, 0)], 1)
        y, axes["y"] = y.squeeze(-1) if is_column else y, -1
    return gather_each({"x": x, "y": y, "weights": weights}, axes)
