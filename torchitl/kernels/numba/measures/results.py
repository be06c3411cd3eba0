"""From a measure's values and its spaces to a tensor and a pullback."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl._core.jit import jit
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array, Declined, as_array
from torchitl.kernels.numba.measures.space import Space

# A density's factor, and the sum that it multiplies, must both lie well within float32's range.
MAX_LOG_FACTOR = 55.0


def plain(call: Any, wanted: Wanted, values: Array, spaces: Sequence[Space]) -> Result:
    """Of a measure in which the normalisers cancel. The values are (B,)."""
    gradients: dict[str, Array] = {}
    for space in spaces if wanted else ():
        space.add_gradients(None, gradients)
    return per_set(call, values, spaces[0], gradients)


def entropy(call: Any, wanted: Wanted, values: Array, space: Space) -> Result:
    """The values less the logarithm of the normaliser."""
    gradients: dict[str, Array] = {}
    if wanted:
        space.add_gradients(_minus_ones(len(values)) if space.varies else None, gradients)
    return per_set(call, values - space.log_normaliser(), space, gradients)


def density(call: Any, wanted: Wanted, values: Array, spaces: Sequence[Space]) -> Result:
    """The values times the normalisers."""
    gradients: dict[str, Array] = {}
    for space in spaces if wanted else ():
        space.add_gradients(values, gradients)
    factors = spaces[0].log_normaliser()
    for space in spaces[1:]:
        factors += space.log_normaliser()
    if not _multiply_by_exp(values, factors):
        raise Declined
    return per_set(call, values, spaces[0], gradients, factors)


def per_set(
    call: Any, values: Array, space: Space, gradients: dict[str, Array], factors: Any = None
) -> Result:
    """The gradients are still to be multiplied by the (B,) factors."""
    value = as_value(values, space, call.x.shape[:-2] if call.x.ndim > 2 else ())
    if not gradients:
        return value, None
    shapes = shapes_of(call, gradients)

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        if len(values) == 1:
            scale = grad.item() if factors is None else grad.item() * factors.item()
            scales = None if scale == 1 else np.array([scale], float)
        else:
            scales = as_array(grad, (-1,), keep=False).astype(np.float64)
            scales = scales if factors is None else scales * factors
        for each in () if scales is None else gradients.values():
            _scale_sets(each.reshape(len(each), -1), scales)
        return as_gradients(gradients, shapes)

    return value, pullback


def as_value(values: Array, space: Space, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(values.astype(space.points[0].dtype).reshape(shape))


def shapes_of(call: Any, names: Wanted) -> dict[str, torch.Size]:
    return {name: getattr(call, name).shape for name in names}


def as_gradients(gradients: dict[str, Array], shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
    """A width that the sets share gets their sum."""
    tensors = {}
    for name, shape in shapes.items():
        each = gradients[name]
        each = each if len(each) == 1 or each.size == shape.numel() else each.sum(0)
        tensors[name] = torch.from_numpy(each.reshape(shape))
    return tensors


@functools.lru_cache(maxsize=4)
def _minus_ones(count: int) -> Array:
    return np.full(count, -1.0)


@jit
def _multiply_by_exp(values: Array, logs: Array) -> bool:
    """The logarithms turn into the factors. Return whether all is within range."""
    for s in range(len(values)):
        if abs(logs[s]) > MAX_LOG_FACTOR or abs(values[s]) < math.exp(-MAX_LOG_FACTOR):
            return False
        logs[s] = math.exp(logs[s])
        values[s] *= logs[s]
    return True


@jit
def _scale_sets(gradient: Array, scales: Array) -> None:
    for s in range(len(gradient)):
        scale = scales[s]
        for place in range(gradient.shape[1]):
            gradient[s, place] *= scale
