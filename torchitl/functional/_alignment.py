"""Centred kernel alignment from its three HSIC values, and those values for the linear kernel."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchitl.functional._means import weighted_mean
from torchitl.kernels.operations.hsic import coefficients, weighted_unbiased

# A variable's HSIC with itself is a difference of terms of about 1. Below this it is rounding.
_LEAST_HSIC = {torch.float32: 1e-6, torch.float64: 1e-13}

_PAIRS = ((0, 1), (0, 0), (1, 1))


def alignment(hsic: Callable[[int, int], Tensor]) -> Tensor:
    """From the HSIC of variables 0 and 1, and of each with itself. It is 0 if one is constant."""
    cross, of_x, of_y = (hsic(*pair) for pair in _PAIRS)
    is_constant = torch.minimum(of_x, of_y) <= _LEAST_HSIC[cross.dtype]
    return cross * (of_x * of_y).masked_fill(is_constant, 1).rsqrt() * ~is_constant


def linear_alignment(
    centred: Sequence[Tensor], weights: Tensor | None = None, *, unbiased: bool
) -> Tensor:
    """Of two sets of centred features, (..., N, d)."""
    features = [_with_unit_variance(each, weights) for each in centred]
    if not unbiased:
        return alignment(_mean_products(features, weights))
    squares = [each.square().sum(-1) for each in features]
    if weights is None:
        return unbiased_alignment(features, squares, features[0].shape[-2])

    def hsic(i: int, j: int) -> Tensor:
        # The features are centred, so each row of a kernel sums to 0 with its diagonal.
        f, g, own = -weights * squares[i], -weights * squares[j], squares[i] * squares[j]
        h = _row_sums(features[i], features[j], weights) - weights * own
        repeated = _row_sums(features[i], features[j], weights**2) - weights**2 * own
        return weighted_unbiased(weights, f, g, h, (weights**2 * repeated).sum(-1))

    return alignment(hsic)


def unbiased_alignment(centred: Sequence[Tensor], squares: Sequence[Tensor], count: int) -> Tensor:
    """From `count` centred samples and their squared norms, (..., R, d) and (..., R).

    It needs only inner products of columns, so any R rows with the same products will do.
    """
    variances = [each.square().sum((-2, -1)) / count for each in centred]
    products, (a, b, c) = _mean_products(centred, None), coefficients(count, unbiased=True)

    def hsic(i: int, j: int) -> Tensor:
        diagonal, size = (squares[i] * squares[j]).sum(-1), variances[i] * variances[j]
        joint = (products(i, j) * centred[i].shape[-2] ** 2 - diagonal) / count
        return (a * joint + b * size - 2 * c * diagonal / count**2) / _positive(size)

    return alignment(hsic)


def _mean_products(
    features: Sequence[Tensor], weights: Tensor | None
) -> Callable[[int, int], Tensor]:
    """`mean K ∘ L` for the linear kernels, through the N x N or the d x d matrices."""
    count, (m, n) = features[0].shape[-2], (each.shape[-1] for each in features)
    if count * (m + n) < m * m + m * n + n * n:
        grams, rows = [each @ each.mT for each in features], _as_row(weights)
        return lambda i, j: weighted_mean(weighted_mean(grams[i] * grams[j], rows), weights)
    scaled = [
        each.mT / count if weights is None else each.mT * _as_row(weights) for each in features
    ]
    return lambda i, j: (scaled[i] @ features[j]).square().sum((-2, -1))


def _row_sums(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """`Σ_j w_j K_ij L_ij`, (..., N), likewise through the smaller matrices."""
    if x.shape[-2] ** 2 < x.shape[-1] * y.shape[-1]:
        return ((x @ x.mT) * (y @ y.mT) * weights[..., None, :]).sum(-1)
    return (x @ (x.mT * weights[..., None, :] @ y) * y).sum(-1)


def _with_unit_variance(centred: Tensor, weights: Tensor | None) -> Tensor:
    """In two steps, as squares may overflow. CKA ignores the scale, so it needs no gradient."""
    fixed = centred.detach()
    size = _positive(weighted_mean(fixed.abs().amax(-1), weights))[..., None, None]
    variance = weighted_mean((fixed / size).square().sum(-1), weights)
    return centred / (size * _positive(variance).sqrt()[..., None, None])


def _positive(size: Tensor) -> Tensor:
    return size.masked_fill(size == 0, 1)


def _as_row(weights: Tensor | None) -> Tensor | None:
    return None if weights is None else weights[..., None, :]
