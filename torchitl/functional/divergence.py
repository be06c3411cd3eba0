"""Divergences between the Parzen densities of two sets."""

import math

from torch import Tensor

from torchitl._inputs import as_weights, batch_shape, check_tensor, result_dtype, with_batch
from torchitl.functional._joint import aligned, check_same_count, in_dtype, joint, second_sigma
from torchitl.functional._means import as_alpha, log_power_mean, sum_of_others
from torchitl.functional._parzen import Parzen, expanded, parzen, parzens, times_exp
from torchitl.functional._sigma import Sigma
from torchitl.kernels.devices import can_read


def cs_divergence(
    x: Tensor,
    y: Tensor,
    sigma: Sigma,
    *,
    weights_x: Tensor | None = None,
    weights_y: Tensor | None = None,
) -> Tensor:
    """The Cauchy-Schwarz divergence, in nats. Its gradient draws even distant sets together.

        D = log V(x, x) + log V(y, y) - 2 log V(x, y)

    Some papers define it as half of this.

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        y: Samples, (M,), (M, d) or (..., M, d).
        sigma: The window's standard deviation. A rule sees both sets together.
        weights_x: (..., N), not negative.
        weights_y: (..., M), not negative.

    Returns:
        (...), one value per pair of sets.

    Example:
        >>> cs_divergence(torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0]), 1.0)
        tensor(0.0988)
    """
    p, q = parzens({"x": x, "y": y}, sigma, [("weights_x", weights_x), ("weights_y", weights_y)])
    return p.result((p.log_potential() + q.log_potential()).sub(p.log_cross_potential(q), alpha=2))


def euclidean_divergence(
    x: Tensor,
    y: Tensor,
    sigma: Sigma,
    *,
    weights_x: Tensor | None = None,
    weights_y: Tensor | None = None,
) -> Tensor:
    """The integrated squared difference of two densities: the biased MMD² with a normalised kernel.

        D = V(x, x) + V(y, y) - 2 V(x, y)

    The arguments and shapes are those of `cs_divergence`. Unlike that measure it has the units of
    a density, and leaves the range of floats in hundreds of dimensions.

    Example:
        >>> euclidean_divergence(torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0]), 1.0)
        tensor(0.0208)
    """
    p, q = parzens({"x": x, "y": y}, sigma, [("weights_x", weights_x), ("weights_y", weights_y)])
    within = p.log_potential().exp() + q.log_potential().exp()
    return p.result(
        times_exp(within.sub(p.log_cross_potential(q).exp(), alpha=2), p.log_normaliser())
    )


def renyi_divergence(
    x: Tensor,
    y: Tensor,
    sigma: Sigma,
    *,
    alpha: float,
    weights_x: Tensor | None = None,
    weights_y: Tensor | None = None,
) -> Tensor:
    """Rényi's divergence of x's density from y's, in nats. As an estimate, it can be negative.

        D = log mean (f_x(x_i) / f_y(x_i))^(α - 1) / (α - 1)

    f is the `potential_field`. `alpha` is from 0 to inf, and 1 is the Kullback-Leibler
    divergence. The other arguments and the shapes are those of `cs_divergence`.

    Example:
        >>> x, y = torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0])
        >>> renyi_divergence(x, y, 1.0, alpha=2)
        tensor(-0.0407)
    """
    power = as_alpha(alpha) - 1
    p, q = parzens({"x": x, "y": y}, sigma, [("weights_x", weights_x), ("weights_y", weights_y)])
    return p.result(log_power_mean(p.log_field() - q.log_field(p.points), p.weights, power))


def conditional_cs_divergence(
    x: Tensor, y: Tensor, u: Tensor, v: Tensor, sigma: Sigma, *, sigma_y: Sigma | None = None
) -> Tensor:
    """The Cauchy-Schwarz divergence between p(y | x) and q(v | u), in nats (Yu et al.).

        D = T(x, y; x, y) + T(u, v; u, v) - T(x, y; u, v) - T(u, v; x, y)
        T(a, b; c, d) = log Σ_j Σ_i k(a_j, c_i) k(b_j, d_i) / (Σ_i k(a_j, a_i) Σ_i k(a_j, c_i))

    Args:
        x: The conditions of the first set, (N,), (N, d) or (..., N, d).
        y: Their N outcomes, in any dimension.
        u: The M conditions of the second set, in the space of x.
        v: Their M outcomes, in the space of y.
        sigma: The window's standard deviation. A rule sees x with u, and y with v.
        sigma_y: That of the outcomes, if it differs.

    Returns:
        (...), one value per pair of sets.

    Example:
        >>> x, y = torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0])
        >>> conditional_cs_divergence(x, y, x, torch.tensor([0.0, 2.0, 0.0]), 1.0)
        tensor(0.5753)
    """
    outcome_sigma, name = second_sigma(sigma, sigma_y)
    estimates = parzens({"x": x, "u": u}, sigma) + parzens(
        {"y": y, "v": v}, outcome_sigma, sigma_name=name
    )
    p_x, p_u, p_y, p_v = aligned(dict(zip("xuyv", estimates, strict=True)), paired=False)
    check_same_count({"x": p_x, "y": p_y})
    check_same_count({"u": p_u, "v": p_v})
    first, second = (p_x, joint([p_x, p_y])), (p_u, joint([p_u, p_v]))
    return p_x.result(_own_less_cross(*first, *second) + _own_less_cross(*second, *first))


def _own_less_cross(
    condition: Parzen, both: Parzen, other_condition: Parzen, other_both: Parzen
) -> Tensor:
    """T(a, b; a, b) - T(a, b; c, d)."""
    field = condition.log_field()
    own = both.log_field() - 2 * field
    cross = other_both.log_field(both.points) - other_condition.log_field(condition.points) - field
    return own.logsumexp(-1) - cross.logsumexp(-1)


def group_cs_divergence(x: Tensor, assignments: Tensor, sigma: Sigma) -> Tensor:
    """The Cauchy-Schwarz divergence among K groups of one set, which clustering maximises.

        D = -2 log mean_{a≠b} V_ab / √(V_aa V_bb)

    V_ab is the cross information potential of x with itself, under the weights of groups a and b.
    For two groups this is their `cs_divergence`. A group without any weight is left out. It costs
    K kernel sums.

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        assignments: (..., N, K), not negative: a softmax's output, or one-hot labels.
        sigma: The window's standard deviation.

    Returns:
        (...), one value per set, in nats.

    Example:
        >>> group_cs_divergence(torch.tensor([0.0, 2.0]), torch.eye(2), 1.0)
        tensor(2.0000)
    """
    p = parzen(x, sigma)
    check_tensor("assignments", assignments)
    count = p.points.shape[-2]
    if assignments.ndim < 2 or assignments.shape[-2] != count or assignments.shape[-1] < 2:
        raise ValueError(
            f"assignments must be shaped (..., {count}, K) with K of 2 or more, "
            f"got {tuple(assignments.shape)}"
        )
    groups = assignments.shape[-1]
    batch = batch_shape({"x": p.points.shape[:-2], "assignments": assignments.shape[:-2]})
    members = assignments.mT.to(result_dtype(assignments, p.points))
    empty = (members == 0).all(-1, keepdim=True)
    if can_read(empty) and (empty.sum(-2) > groups - 2).any():
        raise ValueError("assignments must put weight on at least 2 groups in each set")
    weights = as_weights("assignments", members.masked_fill(empty, 1), p.points)
    p = in_dtype(p, weights.dtype, p.dtype)
    empty = with_batch(empty, batch, 2).movedim(-2, 0)
    weights = with_batch(weights, batch, 2).movedim(-2, 0)
    fields = expanded(p._replace(weights=weights), (groups, *batch)).log_field()
    log_norms = log_power_mean(fields, weights, 1)[..., None] / 2
    # For each group b, all other groups' normalised weights meet b's field at once.
    others = sum_of_others(
        (weights / log_norms.exp()).masked_fill(empty, 0).movedim(0, -1)
    ).movedim(-1, 0)
    overlaps = log_power_mean(fields - log_norms, others, 1)
    filled = (~empty[..., 0]).sum(0).to(overlaps.dtype)
    overlap = overlaps.masked_fill(empty[..., 0], -math.inf).logsumexp(0)
    return p.result(2 * ((filled * (filled - 1)).log() - overlap))
