"""One set beside a batch of sets, where the sums cannot share it: each comparison has its own
width, or each set its own field at the shared points."""

from typing import Any

import torch
from torch import Tensor

from torchitl._core.devices import can_read
from torchitl.kernels.engine import Operation, recomputed
from torchitl.kernels.operations.public import AtPoints, OfTwoSets

_REPEATED_ELEMENTS = 2**18
_WEIGHTS_OF: dict[type, dict[str, str | None]] = {
    AtPoints: {"x": "weights", "at": None},
    OfTwoSets: {"x": "weights_x", "y": "weights_y"},
}


def in_chunks(operation: Operation[Any], call: Any) -> Tensor | None:
    """The value from plain calls on a few sets each, so that memory does not grow with the product
    of the batch and the shared set. None for any other call."""
    names = _batched_and_shared(call)
    if names is None:
        return None
    batched, shared = getattr(call, names[0]), getattr(call, names[1])
    batch, size = batched.shape[:-2], max(1, _REPEATED_ELEMENTS // shared.numel())
    whole, parts = {}, {}
    for name in names:
        for field, own_axes in (name, 2), (_WEIGHTS_OF[type(call)][name], 1):
            tensor = getattr(call, field) if field else None
            if field is None or not isinstance(tensor, Tensor):
                continue
            if tensor.ndim == own_axes:
                whole[field] = tensor
            elif tensor.shape[:-own_axes] == batch:
                parts[field] = tensor.flatten(0, len(batch) - 1).split(size)
            else:
                return None
    values = []
    with recomputed(batch.numel() > size):
        for index, sets in enumerate(parts[names[0]]):
            # Made only now, a view's gradient is summed before the next chunk's is computed.
            views = {field: each.expand(len(sets), *each.shape) for field, each in whole.items()}
            chunk = call._replace(**views, **{field: each[index] for field, each in parts.items()})
            if not chunk.is_plain():
                return None
            values.append(operation(chunk))
    return torch.cat(values).unflatten(0, batch)


def _batched_and_shared(call: Any) -> tuple[str, str] | None:
    if type(call) is AtPoints and not (isinstance(call.sigma, Tensor) and call.sigma.ndim > 2):
        orders = [("x", "at")]
    elif type(call) is OfTwoSets and type(call.sigma) is str:
        orders = [("x", "y"), ("y", "x")]
    else:
        return None
    for names in orders:
        batched, shared = (getattr(call, name) for name in names)
        if not (isinstance(batched, Tensor) and isinstance(shared, Tensor) and can_read(batched)):
            return None
        if batched.ndim > 2 == shared.ndim and batched.numel() and shared.numel():
            return names
    return None
