"""The default width: a root mean square distance in which outliers count for nothing.

Each round takes a weighted mean m and variance v, and gives the next round its weights:

    m = Σ w_i x_i,    v = Σ w_i |x_i - m|² + floor,    next w_i ∝ a_i exp(-|x_i - m|² / 3v)

The first round uses the samples' own weights a, and the last gives σ² = v / 2. As 2v is the mean
squared distance of two samples, a typical pair then has the kernel value 1/e.

Where most samples are equal, as in sparse data, the others are no outliers but all that there is
to measure. The first round then gives σ.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.devices import widest_float, without_autocast
from torchitl.kernels.engine import Operation

# One reweighting removes only the largest outliers. Two bear heavy tails as the median does.
REWEIGHTINGS = 2
# With this reach, σ of normal data is half its median distance, in one dimension as in many.
REACH = 3.0
# Equal samples are "most" from this part of the weight on, when half of all pairs tie.
MOSTLY_TIED = 0.5**0.5
# v stays above this part of the first v, so that no outlier lies infinitely many widths away.
RELATIVE_FLOOR = 1e-24
# The width of a set of equal samples. Points and gradients can still be divided by it.
LEAST_WIDTH = {torch.float32: 2.0**-63, torch.float64: 2.0**-200}


class RmsWidth(NamedTuple):
    points: Tensor  # (..., N, d)
    weights: Tensor | None  # (..., N), summing to 1


def rms_width(points: Tensor, weights: Tensor | None) -> Tensor:
    """σ for each set, (..., 1, 1)."""
    return _rms_width(RmsWidth(points, weights))[..., None, None]


def _reference(samples: RmsWidth) -> Tensor:
    points, weights = samples
    # In float64 no square of a float32 overflows, and TF32 rounds no product.
    wide = points.to(widest_float(points.device))
    # Measured from one of them, equal samples have a variance of exactly 0.
    if weights is None:
        own, offsets = None, wide - wide[..., :1, :].detach()
    else:
        own = weights.to(wide.dtype)[..., None, :]
        offsets = wide - wide.detach().take_along_dim(own.argmax(-1, keepdim=True), -2)
    with without_autocast(wide):
        squares, variance = _squares_and_variance(offsets, own)
        floor = variance * RELATIVE_FLOOR + 2 * LEAST_WIDTH[points.dtype] ** 2
        plain, tied = variance, weight_of_ties(points, squares.detach(), own) > MOSTLY_TIED
        for _ in range(REWEIGHTINGS):
            exponents = squares / ((variance + floor) * -REACH)
            if own is None:
                kept = exponents.softmax(-1)
            else:
                kept = own * exponents.exp()
                kept = kept / kept.sum(-1, keepdim=True)
            squares, variance = _squares_and_variance(offsets, kept)
    return ((plain.where(tied, variance) + floor) / 2).sqrt().to(points.dtype).squeeze((-2, -1))


def _squares_and_variance(points: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """The squared distances from the mean, and their mean. Weights and squares are (..., 1, N)."""
    mean = points.mean(-2, keepdim=True) if weights is None else weights @ points
    squares = (points - mean).square().sum(-1)[..., None, :]
    return squares, squares.mean(-1, keepdim=True) if weights is None else weights @ squares.mT


def weight_of_ties(points: Tensor, squares: Tensor, weights: Tensor | None) -> Tensor:
    """Of the samples that equal the one at the median distance. Any majority includes that one."""
    order = squares.argsort(-1)
    if weights is None:
        middle = order.narrow(-1, order.shape[-1] // 2, 1)
    else:
        below = weights.detach().gather(-1, order).cumsum(-1) < 0.5
        middle = order.gather(-1, below.sum(-1, keepdim=True))
    equal = (points == points.detach().take_along_dim(middle, -2)).all(-1)[..., None, :]
    if weights is None:
        return equal.mean(-1, keepdim=True, dtype=squares.dtype)
    return (equal * weights.detach()).sum(-1, keepdim=True)


_rms_width = Operation(
    RmsWidth,
    reference=_reference,
    result=lambda samples: samples.points.new_empty(samples.points.shape[:-2]),
    per_set=lambda samples: True,
)
