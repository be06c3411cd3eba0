"""Measures of the global batch for which each rank sums only its own rows."""

import math
from collections.abc import Sequence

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
from torchitl.functional._parzen import Parzen
from torchitl.functional._samples import one_set, two_sets
from torchitl.functional._sigma import Sigma
from torchitl.kernels import Width, log_mean_kernel


def quadratic_entropy(x: Tensor, sigma: Sigma) -> Tensor:
    """`functional.quadratic_entropy` of the global batch. Each rank sums only its own rows.

        H2 = -log Σ_ranks Σ_(i in rank) Σ_j G(x_i - x_j; 2σ²) / N²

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
        (...), the same on every rank. It has first derivatives only.

    Example:
        >>> cs_divergence(torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0]), 1.0)
        tensor(0.0988)
    """
    if world_size() == 1:
        return functional.cs_divergence(x, y, sigma)
    xs, ys = exchange({"x": x, "y": y}, {}, 1)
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
