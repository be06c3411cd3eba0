"""Divergences between the Parzen densities of two sets."""

from torch import Tensor

from torchitl._core.devices import can_read, widest_float, without_autocast
from torchitl._core.inputs import as_alpha, batch_shape, check_tensor, result_dtype, with_batch
from torchitl._core.weights import as_weights
from torchitl.functional._at_once import at_once
from torchitl.functional._conditional import conditional_divergence
from torchitl.functional._estimates import in_one_space, one_set, two_sets
from torchitl.functional._joint import aligned, check_same_count, second_sigma
from torchitl.functional._parzen import times_exp
from torchitl.functional._sigma import Sigma
from torchitl.kernels import log_channel_fields
from torchitl.kernels.means import log_power_mean
from torchitl.kernels.operations.broadcast import has_other_batch
from torchitl.kernels.operations.cauchy_schwarz import CSDivergence, cauchy_schwarz
from torchitl.kernels.operations.public import OfConditionals, OfGroups, OfTwoSets


@at_once(OfTwoSets)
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
    p, q = two_sets(x, y, sigma, weights_x, weights_y)
    compute = cauchy_schwarz.reference if has_other_batch(p.points, q.points) else cauchy_schwarz
    return p.result(compute(CSDivergence(p.points, q.points, p.sigma, p.weights, q.weights)))


@at_once(OfTwoSets)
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
    a density, and underflows in dozens of dimensions, which is an error. `mmd` does not.

    Example:
        >>> euclidean_divergence(torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0]), 1.0)
        tensor(0.0208)
    """
    p, q = two_sets(x, y, sigma, weights_x, weights_y)
    within = p.log_potential().exp() + q.log_potential().exp()
    unit = p.log_density_unit(instead="mmd, which is the same without that factor")
    return p.result(times_exp(within.sub(p.log_cross_potential(q).exp(), alpha=2), unit))


@at_once(OfTwoSets)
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
    p, q = two_sets(x, y, sigma, weights_x, weights_y)
    return p.result(
        log_power_mean(p.log_field() - q.log_field(p.points), power=power, weights=p.weights)
    )


@at_once(OfConditionals)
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
    estimates = in_one_space({"x": x, "u": u}, sigma) + in_one_space(
        {"y": y, "v": v}, outcome_sigma, sigma_name=name
    )
    p_x, p_u, p_y, p_v = aligned(dict(zip("xuyv", estimates, strict=True)), paired=False)
    check_same_count({"x": p_x, "y": p_y})
    check_same_count({"u": p_u, "v": p_v})
    return p_x.result(conditional_divergence(p_x, p_y, p_u, p_v))


@at_once(OfGroups)
def group_cs_divergence(x: Tensor, assignments: Tensor, sigma: Sigma) -> Tensor:
    """The Cauchy-Schwarz divergence among K groups of one set, which clustering maximises.

        D = -2 log mean_{a≠b} V_ab / √(V_aa V_bb)

    V_ab is the cross information potential of x with itself, under the weights of groups a and b.
    For two groups this is their `cs_divergence`. A group without any weight is left out.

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
    p = one_set(x, sigma)
    check_tensor("assignments", assignments)
    count = p.points.shape[-2]
    if assignments.ndim < 2 or assignments.shape[-2] != count or assignments.shape[-1] < 2:
        raise ValueError(
            f"assignments must be shaped (..., {count}, K) with K of 2 or more, "
            f"got {tuple(assignments.shape)}"
        )
    batch = batch_shape({"x": p.points.shape[:-2], "assignments": assignments.shape[:-2]})
    members, pairs = _groups(assignments.mT.to(result_dtype(assignments, p.points)))
    weights = with_batch(as_weights("assignments", members, p.points), batch, 2)
    p = p.worked_in(weights.dtype).expanded(batch)
    fields = log_channel_fields(p.points, None, p.sigma, weights)
    # V_aa holds its diagonal, so it cannot underflow.
    scales = (weights * fields.exp()).sum(-1, keepdim=True).rsqrt()
    # For each group b, all other groups' scaled weights meet b's field at once.
    with without_autocast(pairs):
        others = (pairs @ (weights * scales).to(pairs.dtype)).to(scales.dtype) * scales
    return p.result(-2 * log_power_mean(fields.flatten(-2), power=1, weights=others.flatten(-2)))


def _groups(members: Tensor) -> tuple[Tensor, Tensor]:
    """The (..., K, N) members, with any in place of an empty group, and each pair's weight in the
    mean, (..., K, K). That is in float64 where there is one, which TF32 spares."""
    filled = members.any(-1, keepdim=True)
    pairs = (filled & filled.mT).to(widest_float(members.device))
    pairs = pairs.triu(1) + pairs.tril(-1)
    count = pairs.sum((-2, -1), keepdim=True)
    if can_read(count):
        if not count.all():
            raise ValueError("assignments must put weight on at least 2 groups in each set")
        if filled.all():
            return members, pairs / count
    return members.where(filled, 1), pairs / count
