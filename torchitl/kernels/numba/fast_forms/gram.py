"""Kernel matrices in float64, and the alignment of two of them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl._core.devices import numpy_view
from torchitl._core.jit import jit_reordered
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array, as_array, as_widths
from torchitl.kernels.operations.gram import MAX_NORM_FOR_PRODUCT, Gram
from torchitl.kernels.operations.hsic import CKA, LEAST_HSIC
from torchitl.kernels.pairs import Width

_MIN_DIMENSIONS_FOR_PRODUCT = 16
# Past these, the reference is quicker: it has threads, keeps no matrix, or works in float32.
_MAX_DIFFERENCES = 2**25
_MAX_PAIRS_TO_ALIGN = 2**17
_MAX_LINEAR_PRODUCTS = 2**23

# A (B, N, N) matrix, and its pullback to the points and to a width per coordinate.
_Kernel = tuple[Array, Callable[[Array], tuple[Array, Array | None]]]


def gram(arguments: Gram, wanted: Wanted) -> Result | None:
    """It declines large jobs."""
    x, sigma, result = arguments
    if not 0 < x.numel() * x.shape[-2] <= _MAX_DIFFERENCES:
        return None
    kernel, gradients = _gaussian(x, sigma, 2, MAX_NORM_FOR_PRODUCT[result])

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        slopes = as_array(grad.detach(), kernel.shape, keep=False)
        return _as_tensors(arguments, wanted, "x", "sigma", *gradients(slopes))

    return torch.from_numpy(kernel.reshape(*x.shape[:-1], -1)), pullback


def cka(arguments: CKA, wanted: Wanted) -> Result | None:
    """It declines weights, large jobs, and the linear kernel in float64."""
    x, y, sigma, sigma_y, weights, unbiased = arguments
    count = x.shape[-2]
    if weights is not None or not 0 < math.prod(x.shape[:-1]) * count <= _MAX_PAIRS_TO_ALIGN:
        return None
    if sigma is None and x.dtype == torch.float64:  # its squares may leave the range
        return None
    work = (x.numel() + y.numel()) * count
    if work > (_MAX_LINEAR_PRODUCTS if sigma is None else 2 * _MAX_DIFFERENCES):
        return None
    (of_x, through_x), (of_y, through_y) = (
        _linear(z) if width is None else _gaussian(z, width, 4, MAX_NORM_FOR_PRODUCT[z.dtype])
        for z, width in ((x, sigma), (y, sigma_y))
    )
    slopes, values = np.empty((2, *of_x.shape)), np.empty(len(of_x))
    _align(of_x, of_y, unbiased, LEAST_HSIC[torch.float64], values, slopes)

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        scale = numpy_view(grad.detach()).reshape(-1, 1, 1)
        for own, through, names in zip(
            slopes, (through_x, through_y), (("x", "sigma"), ("y", "sigma_y")), strict=True
        ):
            if names[0] in wanted or names[1] in wanted:
                found |= _as_tensors(arguments, wanted, *names, *through(own * scale))
        return found

    return torch.from_numpy(values.reshape(x.shape[:-2])).to(x.dtype), pullback


def _as_tensors(
    arguments: Any, wanted: Wanted, name: str, width: str, by_points: Array, by_widths: Array | None
) -> dict[str, Tensor]:
    shape = getattr(arguments, name).shape
    found = {name: torch.from_numpy(by_points.reshape(shape))}
    if by_widths is not None and width in wanted:
        each = torch.from_numpy(by_widths.reshape(*shape[:-2], 1, -1))
        found[width] = each.sum_to_size(getattr(arguments, width).shape)
    return found


def _linear(x: Tensor) -> _Kernel:
    """Of centred points, with a mean diagonal of 1. CKA ignores their place and scale."""
    points = as_array(x.detach(), (-1, *x.shape[-2:]), keep=False)
    z, ones = np.empty(points.shape), np.ones((len(points), x.shape[-1]))
    _centre(points, ones, z)
    kernel = _product(z, z.mT)
    with np.errstate(all="ignore"):
        size = kernel.diagonal(0, 1, 2).mean(-1)[:, None, None]
        size[size == 0] = 1
        return kernel / size, lambda slopes: (_product(slopes * (2 / size), z), None)


def _gaussian(x: Tensor, sigma: Width, spread: int, max_norm: float) -> _Kernel:
    """`exp(-|x_i - x_j|² / spread σ²)`, from a product if no point is far from the mean."""
    count, dimensions = x.shape[-2:]
    points = as_array(x.detach(), (-1, count, dimensions), keep=False)
    scales, factor = np.empty((len(points), dimensions)), -math.log2(math.e) / spread
    scales[:], z = 1 / as_widths(sigma, len(points)), np.empty(points.shape)
    by_product = (
        dimensions >= _MIN_DIMENSIONS_FOR_PRODUCT and _centre(points, scales, z) <= max_norm
    )
    if by_product:
        kernel = _product(z, z.mT)
        _products_to_exponents(kernel, factor)
    else:
        z, kernel = np.array(points.mT, np.float64, order="C"), np.zeros((len(z), count, count))
        _fill_exponents(z, scales, factor, kernel)
    torch.from_numpy(kernel).exp2_()

    def gradients(slopes: Array) -> tuple[Array, Array]:
        pulls = np.empty_like(kernel)
        _fill_pulls(kernel, slopes, 2 / spread, pulls)
        if by_product:
            by_points = _product(pulls, z)
            by_points *= scales[:, None]
            return by_points, -np.einsum("sik,sik->sk", by_points, z)
        by_points, by_widths = np.empty(z.mT.shape), np.zeros_like(scales)
        _fill_gradients(z, scales, pulls, by_points, by_widths)
        return by_points, by_widths

    return kernel, gradients


def _product(left: Array, right: Array) -> Array:
    """By torch, whose number of threads the user sets."""
    return torch.bmm(torch.from_numpy(left), torch.from_numpy(right)).numpy()


@jit_reordered
def _centre(points: Array, scales: Array, z: Array) -> float:
    """Fill z with the scaled points less their mean, and return its largest squared norm."""
    sets, count, dimensions = points.shape
    largest = 0.0
    for s in range(sets):
        mean = np.zeros(dimensions)
        for i in range(count):
            for k in range(dimensions):  # this leaves a constant feature at exactly 0
                z[s, i, k] = np.float64(points[s, i, k]) - np.float64(points[s, 0, k])
                mean[k] += z[s, i, k] / count
        for i in range(count):
            norm = 0.0
            for k in range(dimensions):
                z[s, i, k] = (z[s, i, k] - mean[k]) * scales[s, k]
                norm += z[s, i, k] ** 2
            largest = max(largest, norm)
    return largest


@jit_reordered
def _products_to_exponents(products: Array, factor: float) -> None:
    sets, count, _ = products.shape
    norms = np.empty(count)
    for s in range(sets):
        for i in range(count):
            norms[i] = products[s, i, i]
        for i in range(count):
            for j in range(count):
                products[s, i, j] = (norms[i] + norms[j] - 2 * products[s, i, j]) * factor


@jit_reordered
def _fill_exponents(columns: Array, scales: Array, factor: float, exponents: Array) -> None:
    sets, dimensions, count = columns.shape
    for s in range(sets):
        for i in range(count):
            row = exponents[s, i]
            for k in range(dimensions):
                column, own, scale = columns[s, k], columns[s, k, i], scales[s, k]
                for j in range(count):
                    t = (column[j] - own) * scale
                    row[j] += t * t * factor


@jit_reordered
def _fill_pulls(kernel: Array, slopes: Array, factor: float, pulls: Array) -> None:
    """Each row sums to 0, so its product with the points is `Σ_j pull_ij (z_j - z_i)`."""
    sets, count, _ = kernel.shape
    for s in range(sets):
        for i in range(count):
            total = 0.0
            for j in range(count):
                pull = (slopes[s, i, j] + slopes[s, j, i]) * kernel[s, i, j] * factor * (i != j)
                pulls[s, i, j], total = pull, total + pull
            pulls[s, i, i] = -total


@jit_reordered
def _fill_gradients(
    columns: Array, scales: Array, pulls: Array, by_points: Array, by_widths: Array
) -> None:
    sets, dimensions, count = columns.shape
    for s in range(sets):
        for i in range(count):
            for k in range(dimensions):
                column, own, scale = columns[s, k], columns[s, k, i], scales[s, k]
                first = second = 0.0
                for j in range(count):
                    t = (column[j] - own) * scale
                    pull = pulls[s, i, j] * t
                    first, second = first + pull, second + pull * t
                by_points[s, i, k] = first * scale
                by_widths[s, k] += second * scale / 2


@jit_reordered
def _align(
    of_x: Array, of_y: Array, unbiased: bool, least: float, values: Array, slopes: Array
) -> None:
    """Either HSIC is an inner product of centred matrices (Székely and Rizzo), so CKA is a cosine.

    Centring is a projection, which leaves the gradients by the centred matrices as they are.
    """
    count, own = of_x.shape[1], int(unbiased)
    means = np.empty(count)
    for s in range(len(of_x)):
        a, b = slopes[0, s], slopes[1, s]
        for kernel, centred in ((of_x[s], a), (of_y[s], b)):
            total = 0.0
            for i in range(count):
                row = -own * kernel[i, i]
                for j in range(count):
                    row += kernel[i, j]
                means[i], total = row / (count - 2 * own), total + row / (count - 2 * own)
            for i in range(count):
                for j in range(count):
                    centred[i, j] = kernel[i, j] - means[i] - means[j] + total / (count - own)
                centred[i, i] *= 1 - own
        cross = of_a = of_b = 0.0
        for i in range(count):
            for j in range(count):
                cross, of_a, of_b = (
                    cross + a[i, j] * b[i, j],
                    of_a + a[i, j] ** 2,
                    of_b + b[i, j] ** 2,
                )
        floor = least * count * (count - 3 * own)
        scale = onto_a = onto_b = 0.0
        if not (of_a <= floor or of_b <= floor):
            scale, onto_a, onto_b = 1 / math.sqrt(of_a * of_b), cross / of_a, cross / of_b
        cosine = cross * scale
        values[s] = math.copysign(1, cosine) if abs(cosine) > 1 else cosine
        for i in range(count):
            for j in range(count):
                u, v = a[i, j], b[i, j]
                a[i, j], b[i, j] = (v - onto_a * u) * scale, (u - onto_b * v) * scale
