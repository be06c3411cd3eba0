"""Centred kernel alignment from its three HSIC values, and those values for the linear kernel."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchitl._core.devices import products_are_rounded, widest_float, without_autocast
from torchitl._core.order import robust_centre
from torchitl.kernels.engine import Operation
from torchitl.kernels.interface import map_tensors
from torchitl.kernels.means import weighted_mean
from torchitl.kernels.operations.hsic import (
    CKA,
    HSIC,
    LEAST_HSIC,
    coefficients,
    independence_criterion,
    weighted_unbiased,
)
from torchitl.kernels.operations.inner_products import inner_products

_PAIRS = ((0, 1), (0, 0), (1, 1))


def _reference(cka: CKA) -> Tensor:
    # The first three take differences of nearly equal terms, and then divide by one.
    wide = (
        cka.sigma is not None or cka.unbiased or cka.weights is not None or products_are_rounded()
    )
    dtype = widest_float(cka.x.device) if wide else cka.x.dtype
    given = map_tensors(lambda each: each.to(dtype), cka)
    points, widths, (weights, unbiased) = given[:2], given[2:4], given[4:]
    if cka.sigma is None:
        with without_autocast(points[0]):
            centred = [_centred(each, weights) for each in points]
            return linear_alignment(centred, weights, unbiased=unbiased).to(cka.x.dtype)

    def hsic(i: int, j: int) -> Tensor:
        arguments = HSIC(points[i], points[j], widths[i], widths[j], weights, unbiased)
        return independence_criterion(arguments)

    return alignment(hsic).to(cka.x.dtype)


kernel_alignment = Operation(
    CKA,
    reference=_reference,
    result=lambda cka: cka.x.new_empty(cka.x.shape[:-2]),
    per_set=lambda cka: True,
)


def alignment(hsic: Callable[[int, int], Tensor]) -> Tensor:
    """From the HSIC of variables 0 and 1, and of each with itself. It is 0 if one is constant."""
    cross, of_x, of_y = (hsic(*pair) for pair in _PAIRS)
    is_constant = torch.minimum(of_x, of_y) <= LEAST_HSIC[cross.dtype]
    cosine = cross * (of_x * of_y).masked_fill(is_constant, 1).rsqrt() * ~is_constant
    return cosine.clamp(-1, 1)  # rounding past 1 would make its angle NaN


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

    def sums_over_others(i: int, j: int, under: Tensor) -> list[Tensor]:
        """The weighted row sums of K, L and K ∘ L, without their diagonals."""
        x, y, row = features[i], features[j], under[..., None, :]
        sums = [(x * (row @ x)).sum(-1), (y * (row @ y)).sum(-1), _row_sums(x, y, under)]
        diagonals = [squares[i], squares[j], squares[i] * squares[j]]
        return [total - under * own for total, own in zip(sums, diagonals, strict=True)]

    def hsic(i: int, j: int) -> Tensor:
        return weighted_unbiased(
            weights, sums_over_others(i, j, weights), sums_over_others(i, j, weights**2)
        )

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
        grams, rows = [inner_products(each) for each in features], _as_row(weights)
        return lambda i, j: weighted_mean(weighted_mean(grams[i] * grams[j], rows), weights)

    def covariance(i: int, j: int) -> Tensor:
        columns = features[i].mT
        if weights is not None:
            return columns * weights[..., None, :] @ features[j]
        return (inner_products(columns) if i == j else columns @ features[j]) / count

    return lambda i, j: covariance(i, j).square().sum((-2, -1))


def _row_sums(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """`Σ_j w_j K_ij L_ij`, (..., N), likewise through the smaller matrices."""
    if x.shape[-2] ** 2 < x.shape[-1] * y.shape[-1]:
        return ((x @ x.mT) * (y @ y.mT) * weights[..., None, :]).sum(-1)
    return (x @ (x.mT * weights[..., None, :] @ y) * y).sum(-1)


def _centred(points: Tensor, weights: Tensor | None) -> Tensor:
    """A median goes first, which leaves a constant feature at exactly 0."""
    points = points - robust_centre(points)
    if weights is None:
        return points - points.mean(-2, keepdim=True)
    return points - weights[..., None, :] @ points


def _with_unit_variance(centred: Tensor, weights: Tensor | None) -> Tensor:
    """In two steps, as squares may overflow. CKA ignores the scale, so it needs no gradient."""
    fixed = centred.detach()
    size = _positive(weighted_mean(largest_magnitude(fixed), weights))[..., None, None]
    variance = weighted_mean((fixed / size).pow_(2).sum(-1), weights)
    return centred / (size * _positive(variance).sqrt()[..., None, None])


def largest_magnitude(values: Tensor) -> Tensor:
    """Along the last axis, without the copy that `abs` would make."""
    return torch.maximum(values.amax(-1), -values.amin(-1))


def _positive(size: Tensor) -> Tensor:
    return size.masked_fill(size == 0, 1)


def _as_row(weights: Tensor | None) -> Tensor | None:
    return None if weights is None else weights[..., None, :]
