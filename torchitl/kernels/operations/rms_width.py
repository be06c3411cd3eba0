"""The default width: a root mean square distance in which outliers count for nothing.

Each round takes a weighted mean m and variance v, and gives the next round its weights:

    m = Σ w_i x_i,    v = Σ w_i |x_i - m|² + floor,    next w_i ∝ a_i exp(-|x_i - m|² / 3v)

The first round uses the samples' own weights a, and the last gives σ² = v / 2. As 2v is the mean
squared distance of two samples, a typical pair then has the kernel value 1/e.

A round removes only the largest outliers. So first, those far beyond the bulk of the samples get
the weight 0, whatever their sizes. Where most samples are equal, as in sparse data, the others are
no outliers but all that there is to measure. None is then removed, and the first round gives σ.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.devices import widest_float, without_autocast
from torchitl.kernels.engine import Operation

# Two reweightings bear heavy tails as the median does.
REWEIGHTINGS = 2
# With this reach, σ of normal data is half its median distance, in one dimension as in many.
REACH = 3.0
# Equal samples are "most" from this part of the weight on, when half of all pairs tie.
MOSTLY_TIED = 0.5**0.5
# The bulk is the ball around a typical sample that holds this part of the weight.
BULK = 0.9
# An outlier lies more than this many of that ball's radii from its centre.
FAR = 10.0
# A quantile's level is lowered by this, so that rounding does not decide between two samples.
LEVEL_MARGIN = 1e-6
# v stays above this part of the first v, so that no outlier lies infinitely many widths away.
RELATIVE_FLOOR = 1e-24
# The width of a set of equal samples. Points and gradients can still be divided by it.
LEAST_WIDTH = {torch.float32: 2.0**-63, torch.float64: 2.0**-200}


class RmsWidth(NamedTuple):
    points: Tensor  # (..., N, d)
    weights: Tensor | None  # (..., N), summing to 1


def rms_width(points: Tensor, weights: Tensor | None) -> Tensor:
    """σ for each set, (..., 1, 1)."""
    return _rms_width(RmsWidth(points, weights)).view(*points.shape[:-2], 1, 1)


def inliers(samples: RmsWidth) -> tuple[Tensor, Tensor]:
    """The (..., N) weights without far outliers, and whether most samples are equal, (..., 1)."""
    points, own = samples
    wide = points.detach().to(widest_float(points.device))
    own = torch.ones_like(wide[..., 0]) / wide.shape[-2] if own is None else own.to(wide.dtype)
    fixed = own.detach()
    mean = (wide * fixed[..., None]).sum(-2, keepdim=True)
    # Outliers move the mean, but the sample at the median distance from it is none of them.
    typical = _index_of_quantile(torch.linalg.vector_norm(wide - mean, dim=-1), fixed, 0.5)
    distances = torch.linalg.vector_norm(wide - wide.take_along_dim(typical[..., None], -2), dim=-1)
    tied = (fixed * (distances == 0)).sum(-1, keepdim=True) > MOSTLY_TIED
    radius = distances.gather(-1, _index_of_quantile(distances, fixed, BULK))
    own = own * (tied | (distances <= FAR * radius))
    return own / own.sum(-1, keepdim=True), tied


def _index_of_quantile(values: Tensor, weights: Tensor, level: float) -> Tensor:
    order = values.argsort(-1)
    below = weights.gather(-1, order).cumsum(-1) < level - LEVEL_MARGIN
    return order.gather(-1, below.sum(-1, keepdim=True))


def _reference(samples: RmsWidth) -> Tensor:
    points, (own, tied) = samples.points, inliers(samples)
    # In float64 no square of a float32 overflows, and TF32 rounds no product.
    wide, own = points.to(own.dtype), own[..., None, :]
    # Measured from one of them, equal samples have a variance of exactly 0.
    offsets = wide - wide.detach().take_along_dim(own.argmax(-1, keepdim=True), -2)
    with without_autocast(wide):
        squares, plain = _squares_and_variance(offsets, own)
        variance, floor = plain, plain * RELATIVE_FLOOR + 2 * LEAST_WIDTH[points.dtype] ** 2
        for _ in range(REWEIGHTINGS):
            kept = own * (squares / ((variance + floor) * -REACH)).exp()
            squares, variance = _squares_and_variance(offsets, kept / kept.sum(-1, keepdim=True))
    variance = plain.where(tied[..., None], variance) + floor
    return (variance / 2).sqrt().to(points.dtype).squeeze((-2, -1))


def _squares_and_variance(points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The squared distances from the mean, and their mean. Weights and squares are (..., 1, N)."""
    squares = (points - weights @ points).square().sum(-1)[..., None, :]
    return squares, weights @ squares.mT


_rms_width = Operation(
    RmsWidth,
    reference=_reference,
    result=lambda samples: samples.points.new_empty(samples.points.shape[:-2]),
    per_set=lambda samples: True,
)
