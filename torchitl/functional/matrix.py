"""Matrix-based entropy and information of samples (Sánchez Giraldo, Rao and Principe)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchitl._core.inputs import as_alpha, check_list
from torchitl.functional._at_once import at_once
from torchitl.functional._estimates import one_set
from torchitl.functional._joint import aligned, joint, two_variables
from torchitl.functional._parzen import Parzen
from torchitl.functional._sigma import Sigma
from torchitl.kernels import log_mean_kernel_near_one
from torchitl.kernels.operations.matrix_entropies import entropies_at_once, matrix_entropies
from torchitl.kernels.operations.public import OfMatrices, OfOneSet


def matrix_entropy(x: Tensor, sigma: Sigma, *, alpha: float) -> Tensor:
    """The Rényi entropy of the eigenvalues λ of a normalised kernel matrix, from 0 to log N.

        S(x) = log Σ λ^α / (1 - α),   for K / tr K,   K_ij = exp(-|x_i - x_j|² / 2σ²)

    Order 2 is a kernel sum, with no matrix and no limit on N. Other orders take cubic time, and
    up to 2^26 matrix elements, which is one set of 8192 samples. Whole orders up to 8 need no
    eigenvalues, and are the quickest of those.

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        sigma: The kernel's standard deviation: a number, a tensor, a rule's name or a callable.
        alpha: The order, from 0 to inf. 1 is the von Neumann entropy.

    Returns:
        (...), one value per set, in nats.

    Example:
        >>> matrix_entropy(torch.tensor([0.0, 0.5, 3.0]), 1.0, alpha=1)
        tensor(0.7847)
    """
    alpha = as_alpha(alpha)
    if alpha == 2:
        return _matrix_entropy_of_order_two(x, sigma)
    return _entropies([one_set(x, sigma)], (1,), alpha)


@at_once(OfMatrices)
def matrix_joint_entropy(
    x: Tensor, y: Tensor, sigma: Sigma, *, alpha: float, sigma_y: Sigma | None = None
) -> Tensor:
    """The `matrix_entropy` of the elementwise product of two variables' kernel matrices.

        S(x, y) = S(K ∘ L)

    The arguments and shapes are those of `matrix_mutual_information`.

    Example:
        >>> x, y = torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0])
        >>> matrix_joint_entropy(x, y, 1.0, alpha=1)
        tensor(0.9977)
    """
    return _entropies(two_variables(x, y, sigma, sigma_y), (1, 0, 0), as_alpha(alpha))


@at_once(OfMatrices)
def matrix_conditional_entropy(
    x: Tensor, y: Tensor, sigma: Sigma, *, alpha: float, sigma_y: Sigma | None = None
) -> Tensor:
    """The `matrix_entropy` of x given y.

        S(x | y) = S(x, y) - S(y)

    The arguments and shapes are those of `matrix_mutual_information`.

    Example:
        >>> x, y = torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0])
        >>> matrix_conditional_entropy(x, y, 1.0, alpha=1)
        tensor(0.1704)
    """
    return _entropies(two_variables(x, y, sigma, sigma_y), (1, 0, -1), as_alpha(alpha))


@at_once(OfMatrices)
def matrix_mutual_information(
    x: Tensor, y: Tensor, sigma: Sigma, *, alpha: float, sigma_y: Sigma | None = None
) -> Tensor:
    """The mutual information that goes with `matrix_entropy`.

        I = S(x) + S(y) - S(x, y)

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        y: The samples that go with them, in any dimension.
        sigma: The kernel's standard deviation. A rule is applied to each variable by itself.
        alpha: The order, from 0 to inf.
        sigma_y: y's own standard deviation, if it differs.

    Returns:
        (...), one value per set, in nats.

    Example:
        >>> x, y = torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0])
        >>> matrix_mutual_information(x, y, 1.0, alpha=1)
        tensor(0.6143)
    """
    return _entropies(two_variables(x, y, sigma, sigma_y), (-1, 1, 1), as_alpha(alpha))


def matrix_total_correlation(
    variables: Sequence[Tensor], sigma: Sigma | Sequence[Sigma], *, alpha: float
) -> Tensor:
    """The dependence among any number of variables.

        T = Σ_k S(x_k) - S(x_1, ..., x_K)

    Args:
        variables: A list of samples, each (N,), (N, d) or (..., N, d). For the columns of one
            tensor, pass `x.split(1, -1)`.
        sigma: One standard deviation or rule for all variables, or a list with one for each.
        alpha: The order, from 0 to inf.

    Returns:
        (...), one value per set, in nats.

    Example:
        >>> x, y = torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0])
        >>> matrix_total_correlation([x, y], 1.0, alpha=1)
        tensor(0.6143)
    """
    check_list("variables", variables)
    sigmas: Any = sigma if isinstance(sigma, (list, tuple)) else [sigma] * len(variables)
    if len(sigmas) != len(variables):
        raise ValueError(f"sigma has {len(sigmas)} entries for {len(variables)} variables")
    if len(variables) == 2 and sigmas[1] is not None:
        return _total_correlation_of_two(
            variables[0], variables[1], sigmas[0], sigma_y=sigmas[1], alpha=alpha
        )
    return _total_correlation(variables, sigmas, alpha)


@at_once(OfMatrices)
def _total_correlation_of_two(
    x: Tensor, y: Tensor, sigma: Sigma, *, alpha: float, sigma_y: Sigma
) -> Tensor:
    return _total_correlation([x, y], [sigma, sigma_y], alpha)


def _total_correlation(
    variables: Sequence[Tensor], sigmas: Sequence[Sigma], alpha: float
) -> Tensor:
    estimates = {
        f"variables[{index}]": one_set(samples, own, name=f"variables[{index}]")
        for index, (samples, own) in enumerate(zip(variables, sigmas, strict=True))
    }
    return _entropies(aligned(estimates), (-1, *[1] * len(variables)), as_alpha(alpha))


@at_once(OfOneSet)
def _matrix_entropy_of_order_two(x: Tensor, sigma: Sigma) -> Tensor:
    return _entropies([one_set(x, sigma)], (1,), 2)


def _entropies(variables: Sequence[Parzen], signs: tuple[int, ...], alpha: float) -> Tensor:
    """See `matrix_entropies`."""
    first = variables[0]
    if alpha != 2:
        job = [(p.points, p.sigma) for p in variables], signs, alpha, first.dtype
        value = entropies_at_once(*job)
        return matrix_entropies(*job) if value is None else value

    def log_sum_of_squares(p: Parzen) -> Tensor:
        """Σλ² is the mean of K², which is a kernel of half the variance."""
        return log_mean_kernel_near_one(p.points, p.sigma / 2)

    value = log_sum_of_squares(joint(variables))
    value = -value if signs[0] > 0 else value
    for p, sign in zip(variables, signs[1:], strict=False):
        if sign:
            value = value - log_sum_of_squares(p) if sign > 0 else value + log_sum_of_squares(p)
    return first.result(value)
