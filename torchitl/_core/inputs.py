"""Checks and conversions of what users pass in. Every error names the argument."""

import math
import numbers
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torchitl._core.devices import widest_float
from torchitl._core.order import robust_centre

_WORKING_DTYPES = (torch.float32, torch.float64)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {value.layout}; call to_dense()")
    if value.dtype not in _WORKING_DTYPES and value.is_complex():
        raise TypeError(f"{name} must be real, got {value.dtype}")


def check_list(name: str, value: object) -> None:
    if not isinstance(value, (list, tuple)):
        raise TypeError(f"{name} must be a list of tensors, got {type(value).__name__}")
    if not value:
        raise ValueError(f"{name} must hold at least one tensor, got none")


def check_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(f"{name} is on {value.device}, but {other_name} is on {other.device}")


def check_flag(name: str, value: object) -> None:
    if value not in (False, True):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def as_number(name: str, value: object) -> float:
    if not isinstance(value, (float, numbers.Real)) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return float(value)


def as_positive(name: str, value: object) -> float:
    number = as_number(name, value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return number


def as_alpha(alpha: object) -> float:
    order = as_number("alpha", alpha)
    if not order >= 0:
        raise ValueError(f"alpha must be 0 or more, got {alpha}")
    return order


def as_points(name: str, samples: Tensor) -> Tensor:
    """Samples as (..., N, d)."""
    check_tensor(name, samples)
    shape = samples.shape
    if not shape or 0 in shape[-2:]:
        raise ValueError(
            f"{name} must hold samples, shaped (N,), (N, d) or (..., N, d), got {tuple(shape)}"
        )
    return samples.unsqueeze(-1) if len(shape) == 1 else samples


def result_dtype(*tensors: Tensor) -> torch.dtype:
    for tensor in tensors:
        if tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def as_floats(*sets: Tensor) -> Sequence[Tensor]:
    """Sets of points in one working dtype. Integers keep their exact differences."""
    floating = [points.is_floating_point() for points in sets]
    dtype = result_dtype(*sets) if all(floating) else widest_float(sets[0].device)
    if any(floating):
        return [points if points.dtype == dtype else points.to(dtype) for points in sets]
    # Not even float64 holds a timestamp in nanoseconds.
    last = sets[-1].long()
    per_set = all(points.shape[:-2] == last.shape[:-2] for points in sets) or not last.numel()
    origin = robust_centre(last if per_set else last.flatten(0, -2))
    return [_exact_difference(points.long(), origin, dtype) for points in sets]


def _exact_difference(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """`left - right` of 64-bit integers, whose high and low halves subtract without overflow."""
    return ((left >> 32) - (right >> 32)).to(dtype) * 2.0**32 + (left % 2**32 - right % 2**32)


def batch_shape(shapes: Mapping[str, Sequence[int]]) -> tuple[int, ...]:
    """The broadcast of the named arguments' batch shapes."""
    given = {name: tuple(shape) for name, shape in shapes.items() if shape}
    batch = [1] * max([0, *map(len, given.values())])
    for shape in given.values():
        for axis, size in enumerate(shape, len(batch) - len(shape)):
            if size != 1 and not broadcasts_to(batch[axis], size):
                raise ValueError(f"the batch axes do not broadcast: {given}")
            batch[axis] = batch[axis] if size == 1 else size
    return tuple(batch)


def broadcasts_to(size: int, full: int) -> bool:
    """Not by `in`, which `torch.compile` cannot take for symbolic sizes."""
    return size == 1 or size == full


def exceeds(size: int, limit: int) -> bool:
    """False for a size that `torch.export` holds as a symbol, which a comparison would bound."""
    return isinstance(size, int) and size > limit


def with_batch(tensor: Tensor, batch: tuple[int, ...], own_axes: int) -> Tensor:
    shape = (*batch, *tensor.shape[tensor.ndim - own_axes :])
    return tensor if tensor.shape == shape else tensor.expand(shape)


def paired(**tensors: Tensor) -> tuple[Tensor, Tensor]:
    """Two tensors of one shape, such as a loss's input and target, in one working dtype."""
    (name, first), (other_name, second) = tensors.items()
    check_tensor(name, first)
    check_tensor(other_name, second)
    if first.shape != second.shape:
        raise ValueError(
            f"{name} and {other_name} must have the same shape, "
            f"got {tuple(first.shape)} and {tuple(second.shape)}"
        )
    if not first.numel():
        raise ValueError(f"{name} must hold samples, got shape {tuple(first.shape)}")
    check_device(name, first, other_name, second)
    if first.dtype == second.dtype and first.dtype in _WORKING_DTYPES:
        return first, second
    if first.is_floating_point() or second.is_floating_point():
        first, second = as_floats(first, second)
        return first, second
    # The errors are exact, and the second tensor is kept small enough that they stay so.
    (centred,) = as_floats(second.reshape(-1, 1))
    centred = centred.reshape(second.shape).clamp(-(2.0**52), 2.0**52)
    return centred - _exact_difference(second.long(), first.long(), centred.dtype), centred
