"""Divergences between the Parzen densities of two sets."""

from torch import Tensor

from torchitl.functional._parzen import parzens
from torchitl.functional._sigma import Sigma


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
    p, q = parzens({"x": x, "y": y}, sigma, {"weights_x": weights_x, "weights_y": weights_y})
    return p.result((p.log_potential() + q.log_potential()).sub(p.log_cross_potential(q), alpha=2))
