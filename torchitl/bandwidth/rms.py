"""The width to train with: smooth, and differentiated with the measure."""

from torch import Tensor

from torchitl._core.inputs import as_floats, as_points, result_dtype
from torchitl.bandwidth._shared import with_weights
from torchitl.kernels.operations.rms_width import rms_width


def robust_rms(x: Tensor, *, weights: Tensor | None = None) -> Tensor:
    """Half the root mean square distance between samples, with outliers weighted down.

        σ² = v / 2,   v = Σ w_i |x_i - Σ w_j x_j|²

    The weights w start as the samples' own, or as 0 for those ten times further out than nine
    tenths of them. Twice, they become those times `exp(-r_i² / 3v)`, where r_i is the distance from
    the last mean. The result is near the `median` rule's, and up to a tenth of the samples may be
    outliers of any size. If half of all pairs tie, as in sparse data, no sample is weighted down.
    Unlike the other rules it has a gradient, and counts a sample of twice the weight as two.

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        weights: (..., N), not negative.

    Returns:
        (..., 1, 1), or a scalar for (N,) samples.

    Example:
        >>> robust_rms(torch.tensor([0.0, 0.5, 3.0]))
        tensor(0.7359)
    """
    points, shares = with_weights(as_floats(as_points("x", x))[0], weights)
    width = rms_width(points, shares).to(result_dtype(x))
    return width.reshape(()) if x.ndim == 1 and width.ndim == 2 else width
