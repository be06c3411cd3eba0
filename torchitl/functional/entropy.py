"""Entropies of the Parzen density."""

from torch import Tensor

from torchitl._core.inputs import as_alpha, check_flag
from torchitl.functional._at_once import at_once
from torchitl.functional._estimates import one_set
from torchitl.functional._sigma import Sigma
from torchitl.kernels.means import log_power_mean
from torchitl.kernels.operations.measures import entropy_at_once
from torchitl.kernels.operations.public import OfOneSet


@at_once(OfOneSet)
def quadratic_entropy(
    x: Tensor, sigma: Sigma, *, weights: Tensor | None = None, leave_one_out: bool = False
) -> Tensor:
    """Rényi's entropy of order 2, in nats.

        H2 = -log mean_ij G(x_i - x_j; 2σ²)

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        sigma: The window's standard deviation: a number, a tensor, a rule's name or a callable.
        weights: (..., N), not negative. They are normalised, and 0 marks padding.
        leave_one_out: Take the mean over i ≠ j only, which removes the bias of a small N.

    Returns:
        (...), one value per set.

    Example:
        >>> quadratic_entropy(torch.tensor([0.0, 0.5, 3.0]), 1.0)
        tensor(1.7564)
    """
    plain = weights is None and leave_one_out is False
    p = one_set(x, sigma, weights)
    value = entropy_at_once(p.points, p.sigma) if plain else None
    return p.result(
        -p.log_normaliser() - p.log_potential(leave_one_out) if value is None else value
    )


@at_once(OfOneSet)
def renyi_entropy(
    x: Tensor,
    sigma: Sigma,
    *,
    alpha: float,
    weights: Tensor | None = None,
    leave_one_out: bool = False,
) -> Tensor:
    """Rényi's entropy of any order, in nats, from the `potential_field` f.

        H = log mean f(x_i)^(α - 1) / (1 - α)

    `alpha` is from 0 to inf: 1 is Shannon's entropy, and 2 is `quadratic_entropy`, which also
    describes the other arguments and the shapes.

    Example:
        >>> renyi_entropy(torch.tensor([0.0, 0.5, 3.0]), 1.0, alpha=1)
        tensor(1.7794)
    """
    power = as_alpha(alpha) - 1
    if power == 1:
        return quadratic_entropy(x, sigma, weights=weights, leave_one_out=leave_one_out)
    check_flag("leave_one_out", leave_one_out)
    p = one_set(x, sigma, weights)
    field, shares = p.log_field_of_others() if leave_one_out else (p.log_field(), p.weights)
    return p.result(-p.log_normaliser() - log_power_mean(field, power=power, weights=shares))
