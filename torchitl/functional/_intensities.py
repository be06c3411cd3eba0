"""From the intensities of two images to their joint distribution.

Pixels lie along the last axis. `weights` sum to 1 along it, or are None where all count alike.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import fold

from torchitl._core.devices import widest_float
from torchitl.kernels.means import weighted_mean

# Where each round of compression sets in, in mean absolute deviations. The first only bounds hot
# pixels and padding, so that they cannot inflate the deviation that the second one measures.
_KNEES = (8.0, 2.0)

_WINDOW = 4  # nodes under a cubic B-spline
_PIXELS_PER_COPY = 1024


def compressed(pixels: Tensor, weights: Tensor | None) -> Tensor:
    """A smooth, increasing map into (0, 1) that no change of scale or offset affects.

    Scaling by the extremes instead would leave one hot pixel all the bins but one.
    """
    for knee in _KNEES:
        level = weighted_mean(pixels.detach(), weights)[..., None]
        pixels = pixels - level  # exact under a large offset, where the mean itself is rounded
        pixels = pixels - weighted_mean(pixels, weights)[..., None]
        deviation = weighted_mean(pixels.abs(), weights)[..., None]
        # Interpolation leaves rounding noise on a constant image, which must not be magnified.
        is_constant = deviation <= level.abs() * torch.finfo(pixels.dtype).eps
        scores = pixels / (deviation * knee).masked_fill(is_constant, math.inf)
        pixels = scores * (scores * scores + 1).rsqrt()
    return (pixels + 1) / 2


def clipped(pixels: Tensor, low: float, high: float) -> Tensor:
    """The linear map of a range onto [0, 1]. Infinite pixels become NaN."""
    return ((pixels - low) / (high - low)).clamp(0, 1) + pixels.detach() * 0


def joint_distribution(x: Tensor, y: Tensor, weights: Tensor | None, bins: int) -> Tensor:
    """The histogram of values in [0, 1] under a cubic B-spline window, (B, C, bins + 3, bins + 3).

    The window reaches one node past each end, so no mass is lost there.
    """
    bin_x, window_x = _window(x, bins)
    bin_y, window_y = _window(y, bins)
    if weights is not None:
        window_y = window_y * weights[..., None, :]
    masses = (window_x[..., :, None, :] * window_y[..., None, :, :]).flatten(-3, -2)
    per_cell = _sums_by_cell(masses, bin_x * bins + bin_y, bins * bins)
    # Each cell holds the 4 x 4 patch of nodes around it, and the patches overlap.
    nodes = bins + _WINDOW - 1
    joint = fold(per_cell.flatten(0, 1), nodes, _WINDOW).view(*masses.shape[:2], nodes, nodes)
    return joint / joint.sum((-2, -1), keepdim=True)


def _window(values: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Each value's bin, (..., N), and 6 times the spline at the nodes around it, (..., 4, N)."""
    position = values * bins
    start = position.detach().nan_to_num(0).clamp(0, bins - 1).floor()
    offset = position - start
    rest = 1 - offset
    rising, falling = offset**3, rest**3
    spline = [falling, 6 * rest + rising - 2 * falling, 6 * offset + falling - 2 * rising, rising]
    return start.long(), torch.stack(spline, -2)


def _sums_by_cell(masses: Tensor, cell: Tensor, cells: int) -> Tensor:
    """Add up (..., 16, N) masses into (..., 16, cells).

    Runs of pixels go to separate copies. In a single one, the cell of an image's background would
    stop growing in float32, and a GPU's threads would queue for it.
    """
    pixels, run = masses.shape[-1], max(_PIXELS_PER_COPY, cells)
    copies = (pixels + run - 1) // run
    index = cell + torch.arange(pixels, device=cell.device) // run * cells
    sums = masses.new_zeros(*masses.shape[:-1], copies * cells)
    sums = sums.scatter_add(-1, index[..., None, :].expand(masses.shape), masses)
    return sums.unflatten(-1, (copies, cells)).sum(-2).to(widest_float(masses.device))
