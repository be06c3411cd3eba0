"""Measures of the global batch: the samples of all processes of `torch.distributed` together.

DDP averages the ranks' gradients. Everything here is scaled so that this average is the gradient
that one process would get from the whole batch, however the samples are shared out. Only forward
passes communicate. Without a process group, each function gives what it would on one process.
"""

import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchitl import functional
from torchitl._inputs import check_tensor
from torchitl.functional._parzen import Parzen
from torchitl.functional._samples import one_set, two_sets
from torchitl.functional._sigma import Sigma
from torchitl.kernels import Width, log_mean_kernel

__all__ = ["cs_divergence", "gather", "quadratic_entropy"]

P = ParamSpec("P")
T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _outside_compiled_graphs(function: Callable[P, T]) -> Callable[P, T]:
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


def gather_each(tensors: Mapping[str, Tensor | None], axes: Mapping[str, int]) -> list[Any]:
    """`gather` for several named tensors in one exchange. None stays None.

    A tensor that has no entry in `axes` is shaped (N,), (N, d) or (..., N, d).
    """
    if world_size() == 1:
        return list(tensors.values())
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    shared = dict(zip(given, _exchange(given, axes, world_size()), strict=True))
    return [shared[name].whole if name in shared else None for name in tensors]


def gather_objects(value: T, group: Any = None) -> list[T]:
    """A picklable value from every rank of the group."""
    values: list[Any] = [None] * dist.get_world_size(group)
    with torch.inference_mode(False):  # gloo writes from a thread that is not in inference mode
        dist.all_gather_object(values, value, group)
    return values


def quadratic_entropy(x: Tensor, sigma: Sigma) -> Tensor:
    """`functional.quadratic_entropy` of the global batch. Each rank sums only its own rows.

        H2 = -log Σ_ranks Σ_(i in rank) Σ_j G(x_i - x_j; 2σ²) / N²

    Args:
        x: This rank's samples, (n,), (n, d) or (..., n, d). n may be 0.
        sigma: The same on every rank, and it may be learned. A rule sees the global batch.

    Returns:
        (...), the same on every rank. First derivatives are exact; for more, use one process.

    Example:
        >>> quadratic_entropy(torch.tensor([0.0, 0.5, 3.0]), 1.0)
        tensor(1.7564)
    """
    if world_size() == 1:
        return functional.quadratic_entropy(x, sigma)
    (shared,) = _exchange({"x": x}, {}, 1)
    p = one_set(shared.whole, sigma)
    (log_potential,) = _log_totals([_rows_of_potential(p, shared.own)])
    return p.result(-p.log_normaliser() - log_potential)


def cs_divergence(x: Tensor, y: Tensor, sigma: Sigma) -> Tensor:
    """`functional.cs_divergence` of the global batches. Each rank sums only its own rows.

        D = log V(x, x) + log V(y, y) - 2 log V(x, y)

    Args:
        x: This rank's samples, (n,), (n, d) or (..., n, d). n may be 0.
        y: This rank's samples of the other set, (m,), (m, d) or (..., m, d). m may be 0.
        sigma: The same on every rank, and it may be learned. A rule sees both global batches.

    Returns:
        (...), the same on every rank. First derivatives are exact; for more, use one process.

    Example:
        >>> cs_divergence(torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0]), 1.0)
        tensor(0.0988)
    """
    if world_size() == 1:
        return functional.cs_divergence(x, y, sigma)
    xs, ys = _exchange({"x": x, "y": y}, {}, 1)
    p, q = two_sets(xs.whole, ys.whole, sigma)
    pairs = p.points.shape[-2] * q.points.shape[-2]
    across = _log_share(p.points[..., xs.own, :], q.points.detach(), p.sigma, pairs)
    within_x, within_y, between = _log_totals(
        [_rows_of_potential(p, xs.own), _rows_of_potential(q, ys.own), across]
    )
    if q.points.requires_grad:
        # The rows of y cover the same pairs again, so they give y's gradient and nothing else.
        fixed = p.sigma.detach() if isinstance(p.sigma, Tensor) else p.sigma
        back = _log_share(q.points[..., ys.own, :], p.points.detach(), fixed, pairs)
        between = between + _gradient_of_share(back, between.detach())
    return p.result(within_x + within_y - 2 * between)


class _Shared(NamedTuple):
    whole: Tensor
    own: slice  # this rank's samples, the only ones with a gradient


@_outside_compiled_graphs
def _exchange(
    tensors: dict[str, Tensor], axes: Mapping[str, int], gradient_scale: int
) -> list[_Shared]:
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
        for padded, size in zip(_all_gather(torch.cat([message, padding])), sizes, strict=True)
    ]

    rank, results = dist.get_rank(), []
    for index, (name, own) in enumerate(rows.items()):
        parts = [
            pieces[index].clone().view(own.dtype).view(count[index], *own.shape[1:])
            for pieces, count in zip(received, counts, strict=True)
        ]
        parts[rank] = _scale_gradient(own, gradient_scale)
        start = sum(count[index] for count in counts[:rank])
        whole = torch.cat(parts).movedim(0, axes[name])
        results.append(_Shared(whole, slice(start, start + len(own))))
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
    headers = torch.stack(_all_gather(torch.tensor(header, device=device))).tolist()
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


def _all_gather(tensor: Tensor) -> list[Tensor]:
    with torch.inference_mode(False):  # gloo writes from a thread that is not in inference mode
        parts = [torch.empty_like(tensor) for _ in range(world_size())]
        if tensor.numel():
            dist.all_gather(parts, tensor)
    return parts


def _scale_gradient(tensor: Tensor, factor: int) -> Tensor:
    if factor == 1 or not tensor.requires_grad:
        return tensor
    alias = tensor.view_as(tensor)
    if alias.requires_grad:  # not under no_grad
        alias.register_hook(lambda gradient: None if gradient is None else gradient * factor)
    return alias


def _rows_of_potential(p: Parzen, own: slice) -> Tensor:
    """The log of this rank's share of the mean kernel over all pairs."""
    rows, pairs = p.points[..., own, :], p.points.shape[-2] ** 2
    others = torch.cat([p.points[..., : own.start, :], p.points[..., own.stop :, :]], -2).detach()
    # Pairs within the rank are a symmetric sum: half the work, and an exact diagonal.
    within = _log_share(rows, None, p.sigma, pairs)
    if not rows.shape[-2] or not others.shape[-2]:
        return within
    # A sample is also a column in the other ranks' sums, where its gradient would be the same.
    return torch.logaddexp(within, _log_share(_scale_gradient(rows, 2), others, p.sigma, pairs))


def _log_share(rows: Tensor, columns: Tensor | None, sigma: Width, pairs: int) -> Tensor:
    """The log of the kernel's sum over these rows and columns, divided by `pairs`."""
    count = rows.shape[-2] * (rows if columns is None else columns).shape[-2]
    if count:
        return log_mean_kernel(rows, columns, sigma) + math.log(count / pairs)
    # DDP waits for a gradient of every parameter, so an empty sum stays tied to them.
    return (rows * sigma).sum((-2, -1)) - math.inf


@_outside_compiled_graphs
def _log_totals(log_shares: Sequence[Tensor]) -> Sequence[Tensor]:
    """The log of each sum over all ranks, with the gradient of this rank's share."""
    own = torch.stack(list(log_shares))
    totals = torch.stack(_all_gather(own.detach())).logsumexp(0)
    return (totals + _gradient_of_share(own, totals)).unbind()


def _gradient_of_share(log_share: Tensor, log_total: Tensor) -> Tensor:
    """Zero, with the gradient that `log_total` gets from one share, scaled for DDP's average."""
    share = (log_share - log_total).exp()
    return (share - share.detach()) * world_size()
