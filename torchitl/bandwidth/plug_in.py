"""The width that fits the data's own roughness."""

from torch import Tensor

from torchitl.bandwidth._operator import apply_rule


def diffusion(x: Tensor, *, weights: Tensor | None = None) -> Tensor:
    """The improved Sheather-Jones width of Botev, Grotowski and Kroese, for each dimension.

        σ² = t,   where   t = (2 N √π ∫ p''²)^(-2/5)

    and the density's roughness is itself estimated with a width that follows from t. It assumes
    no shape, so it suits data with several peaks. Of several roots it takes the largest, as the
    others describe the rounding of the data. Where there is none, as with few samples or mostly
    ties, it is the one-dimensional `silverman` width. It waits for the device.

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        weights: (..., N). Samples of weight 0 are ignored.

    Returns:
        (..., 1, d), or a scalar for (N,) samples.

    Example:
        >>> diffusion(torch.special.ndtri(torch.linspace(0, 1, 10_002)[1:-1]))
        tensor(0.1...)
    """
    return apply_rule("torchitl.bandwidth._diffusion", x, weights, per_dimension=True)
