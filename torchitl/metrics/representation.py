"""Metrics of a network's features, in memory that does not grow with the epoch.

They depend on the samples only through the inner products of their columns. So once the rows well
outnumber the columns, they are replaced by the R of their QR decomposition, which has the same
products. Batches and ranks then still combine by concatenation.
"""

from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from torchitl import functional
from torchitl._core.devices import widest_float, without_autocast
from torchitl._core.inputs import as_alpha, check_device, check_flag
from torchitl.functional._alignment import linear_alignment, unbiased_alignment
from torchitl.metrics._base import SampleMetric, as_rows

_SPARE_ROWS = 1024  # so that narrow features are not decomposed at every batch
_ROUNDING = 1000  # in units of the last place, of many decompositions


class _CompactMetric(SampleMetric):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Add a batch, and return its own value."""
        value = super().forward(*args, **kwargs)
        self._compact()
        return value

    def _keep(self, **batches: Tensor) -> None:
        super()._keep(**batches)
        self._compact()

    def _compact(self) -> None:
        states = [getattr(self, name) for name in self._variables]
        widths = [state[0].shape[1] for state in states if state]
        if sum(map(len, states[0])) <= 2 * sum(widths) + _SPARE_ROWS:
            return
        rows = torch.cat([_widened(dim_zero_cat(state)) for state in states], 1)
        factor = torch.linalg.qr(rows.cpu() if rows.is_mps else rows, mode="r").R.to(rows.device)
        for state, part in zip(states, factor.split(widths, 1), strict=True):
            state[:] = [part.contiguous()]


class EffectiveRank(_CompactMetric):
    """The `effective_rank` of all features of the epoch: a monitor for collapse.

        exp(-Σ λ log λ),   for the eigenvalues λ of xᵀx / tr xᵀx

    Shape:
        The features are (..., d), and the result is a scalar.

    Example:
        >>> metric = EffectiveRank()
        >>> metric.update(torch.tensor([[1.0, 0.0, 0.0]]))
        >>> metric.update(torch.tensor([[0.0, 1.0, 0.0]]))
        >>> metric.compute()
        tensor(2.)
    """

    higher_is_better = True
    _variables = ("features",)

    def __init__(self, *, alpha: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alpha = as_alpha(alpha)

    def update(self, features: Tensor) -> None:
        self._keep(features=features)

    def _measure(self, features: Tensor) -> Tensor:
        return functional.effective_rank(features, alpha=self.alpha).to(torch.get_default_dtype())


class CKA(_CompactMetric):
    """The linear `cka` of two sets of features, over all samples of the epoch.

        CKA = HSIC(x, y) / √(HSIC(x, x) HSIC(y, y))

    The unbiased form is NaN below 4 samples.

    Shape:
        x and y are (..., d), each with its own d, and the result is a scalar. Flatten feature maps
        with `x.flatten(1)`.

    Example:
        >>> x = torch.tensor([[0.0, 1.0], [0.5, 0.0], [3.0, 2.0], [4.0, 0.0]])
        >>> metric = CKA()
        >>> for batch in x.split(2):
        ...     metric.update(batch, batch[:, 1])
        >>> metric.compute()
        tensor(0.2429)
    """

    higher_is_better = True
    _variables = ("x", "y", "moments")  # the last has the columns 1, |x|² and |y|²

    def __init__(self, *, unbiased: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_flag("unbiased", unbiased)
        self.unbiased = unbiased

    @torch.no_grad()
    def update(self, x: Tensor, y: Tensor) -> None:
        rows_x, rows_y = as_rows("x", x), as_rows("y", y)
        check_device("y", y, "x", x)
        if len(rows_x) != len(rows_y):
            raise ValueError(
                f"x and y must have the same number of samples, got shapes {tuple(x.shape)} and "
                f"{tuple(y.shape)}; all axes but the last are samples, so flatten feature maps"
            )
        squares = [_widened(rows).square().sum(1) for rows in (rows_x, rows_y)]
        moments = torch.stack([torch.ones_like(squares[0]), *squares], 1)
        self._keep(x=rows_x, y=rows_y, moments=moments)

    def _measure(self, x: Tensor, y: Tensor, moments: Tensor) -> Tensor:
        ones, of_x, of_y = _widened(moments).unbind(1)
        count = float(ones.square().sum().round())  # NaN if a compacted feature was
        with without_autocast(ones):
            centred, squares = zip(_centred(x, of_x, ones), _centred(y, of_y, ones), strict=True)
            if not self.unbiased:
                value = linear_alignment(centred, unbiased=False)
            elif count >= 4:
                value = unbiased_alignment(centred, squares, int(count))
            else:
                value = ones.new_tensor(torch.nan)
        return value.to(torch.get_default_dtype())


def _centred(features: Tensor, squares: Tensor, ones: Tensor) -> tuple[Tensor, Tensor]:
    """The columns x - μ and |x - μ|², as combinations of the columns x, |x|² and 1."""
    features = _widened(features)
    mean = ones @ features / (ones @ ones)
    centred = features - ones[:, None] * mean
    squares = squares - 2 * (features @ mean) + (mean @ mean) * ones
    varies = centred.norm() > _ROUNDING * torch.finfo(features.dtype).eps * features.norm()
    return centred * varies, squares * varies


def _widened(rows: Tensor) -> Tensor:
    return rows.to(widest_float(rows.device))
