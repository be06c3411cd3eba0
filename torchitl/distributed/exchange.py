"""The exchange of samples between ranks."""

import functools
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchitl._core.inputs import check_tensor

P = ParamSpec("P")
T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def outside_compiled_graphs(function: Callable[P, T]) -> Callable[P, T]:
    """Sizes depend on other ranks. `torch.compiler.disable` itself takes seconds to import."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        eager = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return eager(*args, **kwargs)

    return call


def gather(x: Tensor, dim: int = 0) -> Tensor:
    """The samples of all ranks, in rank order, with the gradient that DDP needs.

    Every rank must call it, and then take the same function of the result. The gradient of a
    rank's own samples is multiplied by the number of ranks, which DDP's average undoes.

    Args:
        x: This rank's samples. Their number may differ between ranks, and may be 0.
        dim: The axis of samples.

    Returns:
        A tensor like x, with the ranks' sizes along `dim` added up.

    Example:
        >>> gather(torch.tensor([0.0, 0.5, 3.0]))  # one process
        tensor([0.0000, 0.5000, 3.0000])
    """
    check_tensor("x", x)
    return gather_each({"x": x}, {"x": dim})[0]


def gather_each(
    tensors: Mapping[str, Tensor | None], axes: Mapping[str, int] | None = None
) -> list[Any]:
    """`gather` for several named tensors in one exchange. None stays None.

    A tensor that has no entry in `axes` is shaped (N,), (N, d) or (..., N, d).
    """
    if world_size() == 1:
        return list(tensors.values())
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    shared = dict(zip(given, exchange(given, axes or {}, world_size()), strict=True))
    return [shared[name].whole if name in shared else None for name in tensors]


def gather_objects(value: T, group: Any = None) -> list[T]:
    """A picklable value from every rank of the group."""
    values: list[Any] = [None] * dist.get_world_size(group)
    with torch.inference_mode(False):  # gloo writes from a thread that is not in inference mode
        dist.all_gather_object(values, value, group)
    return values


class Shared(NamedTuple):
    whole: Tensor
    own: slice  # this rank's samples, the only ones with a gradient


@outside_compiled_graphs
def exchange(
    tensors: dict[str, Tensor], axes: Mapping[str, int], gradient_scale: int
) -> list[Shared]:
    """Two collectives, whatever the number of tensors: their sizes, and then their bytes."""
    axes = {name: _sample_axis(name, tensor, axes.get(name)) for name, tensor in tensors.items()}
    rows = {name: tensor.movedim(axes[name], 0) for name, tensor in tensors.items()}
    counts = _exchange_counts(rows)
    widths = [math.prod(own.shape[1:]) * own.element_size() for own in rows.values()]
    sizes = [[count * width for count, width in zip(rank, widths, strict=True)] for rank in counts]
    message = torch.cat([_as_bytes(own) for own in rows.values()])
    padding = message.new_zeros(max(map(sum, sizes)) - len(message))
    received = [
        padded[: sum(size)].split(size)
        for padded, size in zip(all_gather(torch.cat([message, padding])), sizes, strict=True)
    ]

    rank, results = dist.get_rank(), []
    for index, (name, own) in enumerate(rows.items()):
        parts = [
            pieces[index].clone().view(own.dtype).view(count[index], *own.shape[1:])
            for pieces, count in zip(received, counts, strict=True)
        ]
        parts[rank] = scale_gradient(first_order_only(own), gradient_scale)
        start = sum(count[index] for count in counts[:rank])
        whole = torch.cat(parts).movedim(0, axes[name])
        results.append(Shared(whole, slice(start, start + len(own))))
    return results


def _sample_axis(name: str, tensor: Tensor, given: int | None) -> int:
    check_tensor(name, tensor)
    axis = max(tensor.ndim - 2, 0) if given is None else given
    if not -tensor.ndim <= axis < tensor.ndim:
        raise ValueError(f"{name} has no axis {axis} of samples, got shape {tuple(tensor.shape)}")
    return axis


def _exchange_counts(rows: dict[str, Tensor]) -> list[list[int]]:
    """Each rank's number of rows in each tensor. If their rows differ in kind, all ranks raise."""
    kinds = [f"{own.dtype} of shape {tuple(own.shape[1:])}" for own in rows.values()]
    header = [[len(own) for own in rows.values()], [zlib.crc32(kind.encode()) for kind in kinds]]
    device = next(iter(rows.values())).device
    headers = torch.stack(all_gather(torch.tensor(header, device=device))).tolist()
    for index, (name, kind) in enumerate(zip(rows, kinds, strict=True)):
        others = [rank for rank, (_, sums) in enumerate(headers) if sums[index] != header[1][index]]
        if others:
            raise ValueError(
                f"{name} may differ between ranks only in its number of samples, but a sample is "
                f"{kind} on rank {dist.get_rank()} and something else on ranks {others}"
            )
    return [counts for counts, _ in headers]


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.new_empty(tensor.numel())
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8)


def all_gather(tensor: Tensor) -> list[Tensor]:
    with torch.inference_mode(False):  # gloo writes from a thread that is not in inference mode
        parts = [torch.empty_like(tensor) for _ in range(world_size())]
        if tensor.numel():
            dist.all_gather(parts, tensor)
    return parts


def scale_gradient(tensor: Tensor, factor: int) -> Tensor:
    if factor == 1 or not tensor.requires_grad:
        return tensor
    alias = tensor.view_as(tensor)
    if alias.requires_grad:  # not under no_grad
        alias.register_hook(lambda gradient: None if gradient is None else gradient * factor)
    return alias


def first_order_only(tensor: Tensor) -> Tensor:
    """Other ranks' samples are constants here, so a second derivative would miss their part."""

    def refuse_graph(_: Tensor) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a measure of the global batch has first derivatives only, but got "
                "create_graph=True; take higher ones on one process, or of the local batch"
            )

    alias = tensor.view_as(tensor)
    if alias.requires_grad:
        alias.register_hook(refuse_graph)
    return alias
