"""Distances and moments from matrix products, for the torch back end in many dimensions."""

from typing import Self

import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl._core.devices import device_kind, is_worth_waiting, widest_float
from torchitl._core.order import robust_centre
from torchitl.kernels.pairs import Pairs

# With z the centred and scaled points, |t|² is off by about 1e-16 |z|². This bounds |z|², by the
# dtype of the result.
MAX_SQUARED_NORM = {torch.float32: 1e8, torch.float64: 1e4}
# Two points count as tied if |t|² is within the product's error, this share of their |z|².
_TIE = 1e-14


class MatrixProduct:
    """The geometry of `|x|² + |y|² - 2xy`. It works in float64, which autocast and TF32 spare."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x, y
        self.x_norms, self.y_norms = _squared_norms(x), _squared_norms(y).mT
        self.elements_per_row = self.y_norms.numel()

    @classmethod
    def if_it_pays(cls, pairs: Pairs) -> Self | None:
        """None if the job is small, or so spread out that the product would be inexact."""
        x, y = pairs.x, pairs.x if pairs.y is None else pairs.y
        if (
            x.shape[-1] < thresholds.MATMUL_MIN_DIMENSIONS
            or x.numel() * y.shape[-2] < thresholds.MATMUL_MIN_ELEMENTS[device_kind(x)]
            or widest_float(x.device) != torch.float64
            or not is_worth_waiting(x, y.shape[-2])
        ):
            return None
        centre = robust_centre(y)
        scaled = (x.double() - centre) / (2 * pairs.sigma)
        product = cls(
            scaled, scaled if pairs.y is None else (y.double() - centre) / (2 * pairs.sigma)
        )
        largest = torch.maximum(product.x_norms.max(), product.y_norms.max())
        return product if largest <= MAX_SQUARED_NORM[x.dtype] else None

    def squared_distances(self, rows: slice) -> Tensor:
        self.rows = self.x[..., rows, :]
        norms = self.x_norms[..., rows, :] + self.y_norms
        squared = torch.add(norms, self.rows @ self.y.mT, alpha=-2)
        self.tied = squared <= norms.mul_(_TIE)
        return squared.masked_fill_(self.tied, 0)

    def moments(self, terms: Tensor, order: int) -> list[Tensor]:
        if order == 0:
            return []
        # Tied points pull with exactly 0, and their rounding would swamp all others.
        terms = terms.masked_fill_(self.tied, 0)
        pull = terms @ self.y
        first = terms.sum(-1, keepdim=True) * self.rows - pull
        return [first] if order == 1 else [first, (first - pull) * self.rows + terms @ self.y**2]


def _squared_norms(points: Tensor) -> Tensor:
    return (points * points).sum(-1, keepdim=True)
