"""Rules that search, and so must read values. To compilers and `vmap` they are one operator."""

import importlib
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from torchitl.bandwidth._shared import detached_points


def search_each_set(module: str, x: Tensor, weights: Tensor | None) -> Tensor:
    """Apply a module's `search` to each finite (N, d) set, without its padding: (..., 1, d)."""
    return torch.ops.torchitl.bandwidth(module, *detached_points(x, weights))


def _operator(module: str, points: Tensor, present: Tensor | None) -> Tensor:
    search = importlib.import_module(module).search
    widths = _operator_shapes(module, points, present).fill_(math.nan)
    for index in itertools.product(*map(range, points.shape[:-2])):
        kept = points[index] if present is None else points[index][present[index]]
        if len(kept) and all(bound.isfinite() for bound in kept.aminmax()):
            widths[index] = search(kept)
    return widths


def _operator_shapes(module: str, points: Tensor, present: Tensor | None) -> Tensor:
    return points.new_empty((*points.shape[:-2], 1, points.shape[-1]))


def _batched_operator(
    info: Any, axes: tuple[int | None, ...], module: str, *tensors: Tensor | None
) -> tuple[Tensor, int]:
    moved = [
        each
        if each is None
        else each.expand(info.batch_size, *each.shape)
        if axis is None
        else each.movedim(axis, 0)
        for each, axis in zip(tensors, axes[1:], strict=True)
    ]
    return torch.ops.torchitl.bandwidth(module, *moved), 0


torch.library.define(
    "torchitl::bandwidth", "(str module, Tensor points, Tensor? present) -> Tensor"
)
torch.library.impl("torchitl::bandwidth", "default", _operator)
torch.library.register_fake("torchitl::bandwidth", _operator_shapes)
torch.library.register_vmap("torchitl::bandwidth", _batched_operator)
