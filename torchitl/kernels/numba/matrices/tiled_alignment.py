"""The CKA of many wide samples, from float64 matrix products of one tile of pairs at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from torchitl.kernels.numba.arrays import Array, Declined
from torchitl.kernels.numba.matrices.padded import add_product, zeros
from torchitl.kernels.numba.measures.space import Space
from torchitl.kernels.operations.hsic import LEAST_HSIC, coefficients

_TILE = 512
_PAIRS = ((0, 1), (0, 0), (1, 1))


def tiled_alignment(spaces: Sequence[Space], unbiased: bool, max_norm: float) -> Array:
    """The values of two unweighted variables. It leaves the gradients in their spaces."""
    values = np.empty(len(spaces[0].sigma))
    needs = [space.moves[0] or space.varies for space in spaces]
    for space, need in zip(spaces, needs, strict=True):
        space.sigma_from_points = False  # each coordinate's width gets its gradient here
        space.by_points = [np.empty_like(space.points[0]) if need else None]
    for s in range(len(values)):
        scaled = [_scaled(space.points[0][s], space.sigma[s], max_norm) for space in spaces]
        values[s], pulls = _alignment(scaled, needs, unbiased)
        for space, z, by_z in zip(spaces, scaled, pulls, strict=True):
            if by_z is not None:
                widths, stretch = space.sigma[s], (by_z * z).sum(0).numpy()
                space.by_points[0][s] = by_z.numpy() / (2 * widths)
                space.by_sigma[s] = -(stretch if len(widths) > 1 else stretch.sum()) / widths
    return values


def _scaled(points: Array, sigma: Array, max_norm: float) -> Tensor:
    """Centred, and in units of 2σ. It declines points so far out that products lose digits."""
    z = torch.from_numpy(points.astype(np.float64))
    z = z.sub_(z.mean(0)).div_(torch.from_numpy(2 * sigma))
    if not torch.linalg.vector_norm(z, dim=1).max() ** 2 <= max_norm:
        raise Declined
    return z


def _alignment(
    scaled: Sequence[Tensor], needs: Sequence[bool], unbiased: bool
) -> tuple[float, list[Tensor | None]]:
    """The value, and the gradients by the scaled points. See `coefficients` for the formula."""
    count, diagonal = len(scaled[0]), float(not unbiased)
    fields, products = scaled[0].new_full((2, count), diagonal), [diagonal * count] * 3
    for rows, columns, kernels in _tiles(scaled):
        for v, kernel in enumerate(kernels):
            fields[v, rows] += kernel.sum(1)
            fields[v, columns] += kernel.sum(0)
        for index, (u, v) in enumerate(_PAIRS):
            products[index] += 2 * torch.dot(kernels[u].view(-1), kernels[v].view(-1)).item()
    fields /= count
    (a, b, c), totals = coefficients(count, unbiased), fields.sum(1).tolist()
    cross, *own = (
        a * product / count + b * totals[u] * totals[v] - 2 * c * (fields[u] @ fields[v]).item()
        for product, (u, v) in zip(products, _PAIRS, strict=True)
    )
    if min(own) <= LEAST_HSIC[torch.float64]:
        raise Declined  # a constant variable
    scale = 1 / math.sqrt(own[0] * own[1])
    margins = fields.new_tensor(totals)[:, None] * (b / 2) - c * fields
    pulls = [_Pull(z) if need else None for z, need in zip(scaled, needs, strict=True)]
    for rows, columns, kernels in _tiles(scaled) if True in needs else ():
        for v, pull in enumerate(pulls):
            if pull is not None:
                # The gradient by a kernel is the other's, centred, less its own part of that.
                ratio = cross / own[v]
                margin = (margins[1 - v] - ratio * margins[v]) / a
                terms = torch.sub(kernels[1 - v], kernels[v], alpha=ratio)
                terms.add_(margin[rows, None]).add_(margin[columns]).mul_(kernels[v])
                pull.add(rows, columns, terms)
                pull.add(columns, rows, terms.T)
    gradients = [pull.total().mul_(4 * a * scale / count) if pull else None for pull in pulls]
    return min(max(cross * scale, -1.0), 1.0), gradients


class _Pull:
    """`Σ_i terms_ij (z_i - z_j)` for each j."""

    def __init__(self, z: Tensor) -> None:
        self._z, self._masses = z, z.new_zeros(len(z))
        self._runs = [_padded(run) for run in z.split(_TILE)]
        self._sums = [zeros(1, *run.shape) for run in z.split(_TILE)]

    def add(self, rows: slice, columns: slice, terms: Tensor) -> None:
        run, sums = self._runs[rows.start // _TILE], self._sums[columns.start // _TILE]
        add_product(_padded(terms), run, terms.shape[1], len(terms), sums)
        self._masses[columns] += terms.sum(0)

    def total(self) -> Tensor:
        runs = zip(self._sums, self._z.split(_TILE), strict=True)
        sums = torch.cat([_unpadded(each, *run.shape) for each, run in runs])
        return sums.addcmul_(self._z, self._masses[:, None], value=-1)


def _tiles(scaled: Sequence[Tensor]) -> Iterator[tuple[slice, slice, list[Tensor]]]:
    """Each variable's kernel for the pairs i < j, and 0 for the others."""
    norms = [torch.linalg.vector_norm(z, dim=1).square_().neg_() for z in scaled]
    factors = [[_padded(run.T) for run in z.split(_TILE)] for z in scaled]
    for first, second in itertools.combinations_with_replacement(range(len(factors[0])), 2):
        rows, columns = (slice(_TILE * index, _TILE * (index + 1)) for index in (first, second))
        kernels = []
        for z, own, runs in zip(scaled, norms, factors, strict=True):
            kernel = own[rows, None] + own[columns]
            products = zeros(1, *kernel.shape)
            add_product(runs[first], runs[second], len(kernel), z.shape[1], products)
            kernel.add_(_unpadded(products, *kernel.shape), alpha=2).exp_()
            kernels.append(kernel.triu_(1) if first == second else kernel)
        yield rows, columns, kernels


def _padded(matrix: Tensor) -> Array:
    result = zeros(1, *matrix.shape)
    _unpadded(result, *matrix.shape).copy_(matrix)
    return result


def _unpadded(stack: Array, *shape: int) -> Tensor:
    return torch.from_numpy(stack[0, : shape[0], : shape[1]])
