"""The default width in half the launches that autograd would take. See `operations.rms_width`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.devices import without_autocast
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.operations.rms_width import (
    LEAST_WIDTH,
    REACH,
    RELATIVE_FLOOR,
    REWEIGHTINGS,
    RmsWidth,
    inliers,
)


class _Round(NamedTuple):
    weights: Tensor  # (..., N, 1)
    gaps: Tensor  # (..., N, d): from the mean
    squares: Tensor  # (..., N, 1)
    variance: Tensor  # (..., 1, 1)

    @classmethod
    def of(cls, points: Tensor, weights: Tensor) -> "_Round":
        gaps = points - weights.mT @ points
        squares = torch.linalg.vector_norm(gaps, dim=-1, keepdim=True).square_()
        return cls(weights, gaps, squares, weights.mT @ squares)


def width(samples: RmsWidth, wanted: Wanted) -> Result | None:
    """See `FastForm`."""
    if "weights" in wanted:
        return None
    points, (own, tied) = samples.points, inliers(samples)
    wide, weights = points.to(own.dtype), own[..., None]
    offsets, log_own = (
        wide - wide.take_along_dim(weights.argmax(-2, keepdim=True), -2),
        weights.log(),
    )
    with without_autocast(wide):
        rounds, divisors, exponents = [_Round.of(offsets, weights)], [], []
        least = 2 * LEAST_WIDTH[points.dtype] ** 2
        floor = rounds[0].variance.mul(-REACH * RELATIVE_FLOOR).sub_(REACH * least)  # times -REACH
        # With an infinite divisor, every round repeats the first.
        least_divisor = floor.masked_fill(tied[..., None], -math.inf)
        for _ in range(REWEIGHTINGS):
            divisors.append(least_divisor.sub(rounds[-1].variance, alpha=REACH))
            exponents.append(rounds[-1].squares / divisors[-1])
            logits = exponents[-1] + log_own
            rounds.append(_Round.of(offsets, logits.mT.softmax(-1).mT))
    twice = (2 * rounds[-1].variance).sub_(floor, alpha=2 / REACH).sqrt_()

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        # Half the gradient of the last variance. Each round hands the one before its gradients by
        # each square, by the variance over REACH, and by the mean over -2.
        later = rounds[-1]
        gradient, by_weight = later.gaps.mul_(later.weights), later.squares - later.variance
        with without_autocast(wide):
            for index in reversed(range(REWEIGHTINGS)):
                weights, gaps, squares, variance = rounds[index]
                by_square = by_weight.mul_(rounds[index + 1].weights).div_(divisors[index])
                by_variance, by_mean = by_square.mT @ exponents[index], by_square.mT @ gaps
                if index:
                    by_weight = (gaps @ by_mean.mT).mul_(-2)
                    by_weight.addcmul_(by_variance, squares - variance, value=REACH)
                else:  # the floor follows the first variance
                    by_variance += RELATIVE_FLOOR / REACH
                gradient.addcmul_(by_square.addcmul_(by_variance, weights, value=REACH), gaps)
                gradient.addcmul_(weights, by_mean, value=-1)
        result = points.new_empty(points.shape)
        return {"points": torch.mul(gradient, grad[..., None, None] / twice, out=result)}

    return torch.mul(twice[..., 0, 0], 0.5, out=points.new_empty(points.shape[:-2])), pullback
