"""The geometry of matrix products, from `|t|² = |x|² + |y|² - 2xy` on centred, scaled points z.

Products lose digits far from the centre, and where ties make a moment a small difference of large
terms. Both show in a number that is read back. Then float64 takes over from float32, and
differences from float64.
"""

from typing import Self

import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl._core.devices import (
    can_synchronise,
    device_kind,
    products_are_rounded,
    widest_float,
    without_autocast,
)
from torchitl.kernels.pairs import Pairs
from torchitl.kernels.torch.differences import Differences

# By the dtypes of the product and of the result: the largest |z|² at which exponents are exact,
_MAX_NORM = {
    (torch.float32, torch.float32): 8.0,
    (torch.float64, torch.float32): 1e8,
    (torch.float64, torch.float64): 1e4,
}
# and the least share of its terms that a first moment must keep.
_MIN_SHARE = {
    (torch.float32, torch.float32): 0.05,
    (torch.float64, torch.float32): 1e-9,
    (torch.float64, torch.float64): 1e-4,
}


class Products:
    """See `Geometry`."""

    def __init__(self, pairs: Pairs, dtype: torch.dtype) -> None:
        self.pairs, self.dtypes = pairs, (dtype, pairs.x.dtype)
        x, y = pairs.x.to(dtype), (pairs.x if pairs.y is None else pairs.y).to(dtype)
        centre, width = y.mean(-2, keepdim=True), 2 * pairs.sigma
        self.y = _extended((y - centre).div_(width))
        self.x = self.y if pairs.y is None else _extended((x - centre).div_(width))
        self.elements_per_row = y.numel() // y.shape[-1]

    @classmethod
    def if_it_pays(cls, pairs: Pairs) -> Self | None:
        """None if the job is small, or so spread out that products would be inexact."""
        x, y, kind = pairs.x, pairs.x if pairs.y is None else pairs.y, device_kind(pairs.x)
        if (
            x.shape[-1] < thresholds.MATMUL_MIN_DIMENSIONS[kind]
            or x.numel() * y.shape[-2] < max(1, thresholds.MATMUL_MIN_ELEMENTS[kind])
            or not can_synchronise(x)
        ):
            return None
        for dtype in _precisions(x):
            products = cls(pairs, dtype)
            sets = [products.x] if pairs.y is None else [products.x, products.y]
            if all(each[..., -1].max().item() <= _MAX_NORM[products.dtypes] for each in sets):
                return products
        return None

    def exponents(self, rows: slice) -> Tensor:
        x, y = self.x[..., rows, :], self.y
        with without_autocast(x):
            exponents = torch.cat([x[..., :-2] * -2, x[..., -1:], x[..., -2:-1]], -1).neg_() @ y.mT
        if self.pairs.y is None:
            exponents.diagonal(rows.start, -2, -1).zero_()
        return exponents

    def moments(
        self, terms: Tensor, rows: slice, order: int, transposed: bool = False
    ) -> list[Tensor]:
        if order == 0:
            return []
        working, dtype = self.dtypes
        if working not in _precisions(self.pairs.x):  # TF32 was allowed since the forward pass
            return self._more_exact_moments(terms, rows, order, transposed)
        factors = terms.to(working)
        if self.pairs.y is None:  # a point pulls itself with 0, and the rounding of that may be all
            factors.diagonal(rows.start, -2, -1).zero_()
        own, others = self.x[..., rows, :], self.y
        if transposed:
            factors, own, others = factors.mT, others, own
        with without_autocast(own):
            sums = factors @ others
        z, pull, mass = own[..., :-2], sums[..., :-2], sums[..., -2:-1]
        opposite = torch.addcmul(pull, mass, z, value=-1)
        sizes = torch.linalg.vector_norm(torch.stack([opposite, pull]), dim=(-2, -1))
        kept, whole = sizes.view(2, -1).tolist()
        if any(a < _MIN_SHARE[self.dtypes] * b for a, b in zip(kept, whole, strict=True)):
            return self._more_exact_moments(terms, rows, order, transposed)
        first = opposite.neg_()
        if order == 1:
            return [first.to(dtype)]
        second = (first - pull).mul_(z)
        if isinstance(self.pairs.sigma, Tensor) and self.pairs.sigma.shape[-1] > 1:
            with without_autocast(own):
                second += factors @ others[..., :-2].square()
        else:
            second = second.sum(-1, keepdim=True).add_(sums[..., -1:])
        return [first.to(dtype), second.to(dtype)]

    def _more_exact_moments(
        self, terms: Tensor, rows: slice, order: int, transposed: bool
    ) -> list[Tensor]:
        wide = widest_float(terms.device)
        if self.dtypes[0] != wide:
            return Products(self.pairs, wide).moments(terms, rows, order, transposed)
        exact = Differences(self.pairs, in_logs=False)
        step = max(1, thresholds.TILE_ELEMENTS[device_kind(terms)] // exact.elements_per_row)
        found: list[list[Tensor]] = []
        for top, some in zip(
            range(rows.start, rows.stop, step), terms.split(step, -2), strict=True
        ):
            part = exact.moments(some, slice(top, top + some.shape[-2]), order, transposed)
            found = [list(map(torch.add, *found, part))] if transposed and found else [*found, part]
        return [torch.cat(each, -2) for each in zip(*found, strict=True)]


def _extended(z: Tensor) -> Tensor:
    """z, 1 and |z|², so that one product gives the exponents, and one more all moments."""
    norms = (z * z).sum(-1, keepdim=True)
    return torch.cat([z, torch.ones_like(norms), norms], -1)


def _precisions(x: Tensor) -> list[torch.dtype]:
    """The dtypes in which products may be taken, the quickest first."""
    found = [torch.float32] if x.dtype == torch.float32 and not products_are_rounded() else []
    return [*found, torch.float64] if widest_float(x.device) == torch.float64 else found
