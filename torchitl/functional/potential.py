"""Information potentials, their field and its forces."""

import math

from torch import Tensor

from torchitl._core.inputs import check_tensor, exceeds
from torchitl.functional._at_once import at_once
from torchitl.functional._estimates import one_set, set_and_queries, two_sets
from torchitl.functional._parzen import normalised, per_sample
from torchitl.functional._sigma import Sigma
from torchitl.kernels import kernel_pull
from torchitl.kernels.operations.pairwise_forces import PairwiseForces, forces_of_pairs
from torchitl.kernels.operations.public import AtPoints, OfOneSet, OfTwoSets

MAX_PAIRWISE_ELEMENTS = 2**28


@at_once(OfOneSet)
def information_potential(
    x: Tensor, sigma: Sigma, *, weights: Tensor | None = None, leave_one_out: bool = False
) -> Tensor:
    """The integral of the squared Parzen density.

        V(x, x) = mean_ij G(x_i - x_j; 2σ²)

    In dozens of dimensions V underflows, which is an error; `quadratic_entropy` does not.

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        sigma: The window's standard deviation: a number, a tensor, a rule's name or a callable.
        weights: (..., N), not negative. They are normalised, and 0 marks padding.
        leave_one_out: Take the mean over i ≠ j only, which removes the bias of a small N.

    Returns:
        (...), one value per set.

    Example:
        >>> information_potential(torch.tensor([0.0, 0.5, 3.0]), 1.0)
        tensor(0.1727)
    """
    p = one_set(x, sigma, weights)
    unit = p.log_density_unit(instead="quadratic_entropy, which is minus its logarithm")
    return p.result(normalised(p.log_potential(leave_one_out), unit))


@at_once(OfTwoSets)
def cross_information_potential(
    x: Tensor,
    y: Tensor,
    sigma: Sigma,
    *,
    weights_x: Tensor | None = None,
    weights_y: Tensor | None = None,
) -> Tensor:
    """The integral of the product of two Parzen densities.

        V(x, y) = mean_ij G(x_i - y_j; 2σ²)

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        y: Samples, (M,), (M, d) or (..., M, d).
        sigma: The window's standard deviation. A rule sees both sets together.
        weights_x: (..., N), not negative.
        weights_y: (..., M), not negative.

    Returns:
        (...), one value per pair of sets.

    Example:
        >>> x, y = torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0])
        >>> cross_information_potential(x, y, 1.0)
        tensor(0.1833)
    """
    p, q = two_sets(x, y, sigma, weights_x, weights_y)
    unit = p.log_density_unit(instead="cs_divergence or mmd")
    return p.result(normalised(p.log_cross_potential(q), unit))


@at_once(AtPoints)
def potential_field(
    x: Tensor, sigma: Sigma, *, at: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """The potential that the samples create. It is low at a sample that stands alone.

        f(a) = mean_j G(a - x_j; 2σ²)

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        sigma: The window's standard deviation. A rule sees x only.
        at: Where to evaluate it, (M,), (M, d) or (..., M, d). By default, at the samples.
        weights: (..., N), not negative.

    Returns:
        (..., N), or (..., M) with `at`.

    Example:
        >>> potential_field(torch.tensor([0.0, 0.5, 3.0]), 1.0)
        tensor([0.1923, 0.2021, 0.1237])
    """
    p, queries = set_and_queries(x, sigma, weights, at)
    unit = p.log_density_unit(instead="parzen_log_density")
    return p.result(normalised(p.log_field(queries), per_sample(unit)))


@at_once(AtPoints)
def parzen_log_density(
    x: Tensor, sigma: Sigma, *, at: Tensor, weights: Tensor | None = None
) -> Tensor:
    """The logarithm of the Parzen density. It stays finite however far away `at` lies.

        log p(a) = log mean_j G(a - x_j; σ²)

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        sigma: The window's standard deviation. A rule sees x only.
        at: Where to evaluate it, (M,), (M, d) or (..., M, d).
        weights: (..., N), not negative.

    Returns:
        (..., M).

    Example:
        >>> parzen_log_density(torch.tensor([0.0, 0.5, 3.0]), 1.0, at=torch.tensor([1.0]))
        tensor([-1.5324])
    """
    check_tensor("at", at)
    p, queries = set_and_queries(x, sigma, weights, at)
    p = p._replace(sigma=p.sigma / math.sqrt(2))  # a pair kernel has twice its window's variance
    return p.result(p.log_field(queries) + per_sample(p.log_normaliser()))


@at_once(AtPoints)
def information_forces(
    x: Tensor, sigma: Sigma, *, at: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """The gradient of the potential field: the pull of all samples on each.

        F_i = f'(x_i),   so that   ∂V/∂x_i = 2 F_i / N

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        sigma: The window's standard deviation. A rule sees x only.
        at: Where to evaluate it, (M,), (M, d) or (..., M, d). By default, at the samples.
        weights: (..., N), not negative.

    Returns:
        A tensor shaped like x, or like `at`.

    Example:
        >>> information_forces(torch.tensor([0.0, 0.5, 3.0]), 1.0)
        tensor([ 0.0369,  0.0026, -0.0395])
    """
    p, queries = set_and_queries(x, sigma, weights, at)
    rows, columns = (p.points, None) if queries is None else (queries, p.points)
    unit = p.log_density_unit(instead="the gradient of parzen_log_density")
    forces = p.result(kernel_pull(rows, columns, p.sigma, p.weights, unit))
    return forces.squeeze(-1) if (x if at is None else at).ndim <= 1 else forces


def pairwise_forces(x: Tensor, sigma: Sigma) -> Tensor:
    """The pull of each sample j on each sample i. Its mean over j is `information_forces`.

        F_ij = G(x_i - x_j; 2σ²) (x_j - x_i) / 2σ²

    Args:
        x: Samples, (N,), (N, d) or (..., N, d). The result may have up to 2^28 elements.
        sigma: The window's standard deviation.

    Returns:
        (..., N, N, d), with d = 1 for (N,) samples.

    Example:
        >>> pairwise_forces(torch.tensor([0.0, 1.0]), 1.0).squeeze(-1)
        tensor([[ 0.0000,  0.1098],
                [-0.1098,  0.0000]])
    """
    p = one_set(x, sigma)
    elements = p.points.numel() * p.points.shape[-2]
    if exceeds(elements, MAX_PAIRWISE_ELEMENTS):
        raise ValueError(
            f"x of shape {tuple(x.shape)} has {elements} pairwise force components, and the limit "
            f"is {MAX_PAIRWISE_ELEMENTS}; information_forces gives their means in linear memory"
        )
    unit = p.log_density_unit(instead="the gradient of quadratic_entropy")
    return p.result(forces_of_pairs(PairwiseForces(p.points, p.sigma, unit)))
