"""Measures of the global batch for which each rank sums only its own rows."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchitl import functional
from torchitl.distributed.exchange import (
    all_gather,
    exchange,
    first_order_only,
    outside_compiled_graphs,
    scale_gradient,
    world_size,
)
from torchitl.functional._estimates import in_one_space, one_set
from torchitl.functional._parzen import Parzen
from torchitl.functional._sigma import Sigma, named_rule
from torchitl.kernels import Width, log_mean_kernel


def quadratic_entropy(x: Tensor, sigma: Sigma) -> Tensor:
    """`functional.quadratic_entropy` of the global batch. Each rank sums only its own rows.

        H2 = -log Σ_{ranks} Σ_(i in rank) Σ_j G(x_i - x_j; 2σ²) / N²

    Args:
        x: This rank's samples, (n,), (n, d) or (..., n, d). n may be 0.
        sigma: The same on every rank, and it may be learned. A rule sees the global batch.

    Returns:
        (...), the same on every rank. It has first derivatives only.

    Example:
        >>> quadratic_entropy(torch.tensor([0.0, 0.5, 3.0]), 1.0)
        tensor(1.7564)
    """
    if world_size() == 1:
        return functional.quadratic_entropy(x, sigma)
    (shared,) = exchange({"x": x}, {}, 1)

    def entropy(p: Parzen) -> Tensor:
        (log_potential,) = _log_totals([_rows_of_potential(p, shared.own)])
        return -p.log_normaliser() - log_potential

    return _evaluate(entropy, [one_set(shared.whole, sigma)], sigma)


def cs_divergence(x: Tensor, y: Tensor, sigma: Sigma) -> Tensor:
    """`functional.cs_divergence` of the global batches. Each rank sums only its own rows.

        D = log V(x, x) + log V(y, y) - 2 log V(x, y)

    Args:
        x: This rank's samples, (n,), (n, d) or (..., n, d). n may be 0.
        y: This rank's samples of the other set, (m,), (m, d) or (..., m, d). m may be 0.
        sigma: The same on every rank, and it may be learned. A rule sees both global batches.

    Returns:
        (...), the same on every rank. It has first derivatives only.

    Example:
        >>> cs_divergence(torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0]), 1.0)
        tensor(0.0988)
    """
    if world_size() == 1:
        return functional.cs_divergence(x, y, sigma)
    xs, ys = exchange({"x": x, "y": y}, {}, 1)
    divergence = functools.partial(_cs_divergence, own_x=xs.own, own_y=ys.own)
    return _evaluate(divergence, in_one_space({"x": xs.whole, "y": ys.whole}, sigma), sigma)


def _cs_divergence(p: Parzen, q: Parzen, own_x: slice, own_y: slice) -> Tensor:
    pairs = p.points.shape[-2] * q.points.shape[-2]
    across = _log_share(p.points[..., own_x, :], q.points.detach(), p.sigma, pairs)
    within_x, within_y, between = _log_totals(
        [_rows_of_potential(p, own_x), _rows_of_potential(q, own_y), across]
    )
    if q.points.requires_grad:
        # The rows of y cover the same pairs again, so they give y's gradient and nothing else.
        fixed = p.sigma.detach() if isinstance(p.sigma, Tensor) else p.sigma
        back = _log_share(q.points[..., own_y, :], p.points.detach(), fixed, pairs)
        between = between + _gradient_of_share(back, between.detach())
    return within_x + within_y - 2 * between


def _evaluate(measure: Callable[..., Tensor], sets: Sequence[Parzen], sigma: Sigma) -> Tensor:
    if named_rule(sigma) and torch.is_grad_enabled():
        return sets[0].result(_with_gradient_through_width(measure, sets))
    return sets[0].result(measure(*sets))


@outside_compiled_graphs
def _with_gradient_through_width(measure: Callable[..., Tensor], sets: Sequence[Parzen]) -> Tensor:
    """A rule's width depends on this rank's samples, and acts in every rank's rows.

    So the ranks add up their gradients by it. They take all gradients at once, which costs no more
    and keeps the backward pass free of communication.
    """
    first = sets[0]
    width = first.sigma
    if not isinstance(width, Tensor):  # this rank needs no gradient, but others may
        width = first.points.new_full((1, 1), width)
    leaf = width.detach().requires_grad_()
    points = [p.points.detach().requires_grad_(p.points.requires_grad) for p in sets]
    value = measure(*(p._replace(points=x, sigma=leaf) for p, x in zip(sets, points, strict=True)))
    moving = [(p.points, x) for p, x in zip(sets, points, strict=True) if x.requires_grad]
    by_width, *by_points = torch.autograd.grad(
        value.sum(), [leaf, *(x for _, x in moving)], materialize_grads=True
    )
    by_width = torch.stack(all_gather(by_width.contiguous())).sum(0)
    value = value.detach()
    for (tensor, fixed), slope in zip(
        [(width, leaf), *moving], [by_width, *by_points], strict=True
    ):
        value = value + (slope * (tensor - fixed.detach())).sum((-2, -1))
    return value


def _rows_of_potential(p: Parzen, own: slice) -> Tensor:
    """The log of this rank's share of the mean kernel over all pairs."""
    rows, pairs = p.points[..., own, :], p.points.shape[-2] ** 2
    others = torch.cat([p.points[..., : own.start, :], p.points[..., own.stop :, :]], -2).detach()
    # Pairs within the rank are a symmetric sum: half the work, and an exact diagonal.
    within = _log_share(rows, None, p.sigma, pairs)
    if not rows.shape[-2] or not others.shape[-2]:
        return within
    # A sample is also a column in the other ranks' sums, where its gradient would be the same.
    return torch.logaddexp(within, _log_share(scale_gradient(rows, 2), others, p.sigma, pairs))


def _log_share(rows: Tensor, columns: Tensor | None, sigma: Width, pairs: int) -> Tensor:
    """The log of the kernel's sum over these rows and columns, divided by `pairs`."""
    count = rows.shape[-2] * (rows if columns is None else columns).shape[-2]
    if count:
        return log_mean_kernel(rows, columns, sigma) + math.log(count / pairs)
    # DDP waits for a gradient of every parameter, so an empty sum stays tied to them.
    return (rows * sigma).sum((-2, -1)) - math.inf


@outside_compiled_graphs
def _log_totals(log_shares: Sequence[Tensor]) -> Sequence[Tensor]:
    """The log of each sum over all ranks, with the gradient of this rank's share."""
    own = first_order_only(torch.stack(list(log_shares)))
    totals = torch.stack(all_gather(own.detach())).logsumexp(0)
    return (totals + _gradient_of_share(own, totals)).unbind()


def _gradient_of_share(log_share: Tensor, log_total: Tensor) -> Tensor:
    """Zero, with the gradient that `log_total` gets from one share, scaled for DDP's average."""
    share = (log_share - log_total).exp()
    return (share - share.detach()) * world_size()
