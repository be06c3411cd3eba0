"""Entropies of the Parzen density."""

from torch import Tensor

from torchitl.functional._parzen import parzen
from torchitl.functional._sigma import Sigma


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
    p = parzen(x, sigma, weights)
    return p.result(-p.log_normaliser() - p.log_potential(leave_one_out))
