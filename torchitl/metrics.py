"""torchmetrics classes whose value is that of all samples of the epoch, on all ranks.

These measures are no sums over samples, so a mean of batch values would be another number. Each
metric therefore keeps its samples until `reset`. They are (n,), (n, d), or (..., d), in which all
leading axes are samples. Keywords that are not listed go to `torchmetrics.Metric`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from torchitl import functional
from torchitl._core.inputs import check_tensor, paired
from torchitl.distributed.exchange import gather_objects
from torchitl.functional._means import as_alpha
from torchitl.functional._sigma import Sigma, checked_sigma

__all__ = ["CSDivergence", "ErrorEntropy", "MutualInformation", "RenyiEntropy"]

_MOST_PIECES = 16


class _SampleMetric(Metric):
    """Keeps one list of (n, d) batches for each name in `_variables`."""

    is_differentiable = False
    full_state_update = False
    _variables: tuple[str, ...]
    _measure: Callable[..., Tensor]  # of all samples of each variable

    def __init__(self, sigma: Sigma, **kwargs: Any) -> None:
        super().__init__(**{"dist_sync_fn": _gather_samples, **kwargs})
        self.sigma = checked_sigma("sigma", sigma)
        for name in self._variables:
            self.add_state(name, default=[], dist_reduce_fx="cat")

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Add a batch, and return its own value."""
        for name in self._variables:
            # torchmetrics copies the state piece by piece at each call.
            if len(getattr(self, name)) > _MOST_PIECES:
                setattr(self, name, [dim_zero_cat(getattr(self, name))])
        return super().forward(*args, **kwargs)

    @torch.no_grad()
    def compute(self) -> Tensor:
        """The value of all samples so far, or NaN if there are none."""
        states = [getattr(self, name) for name in self._variables]
        if not all(len(state) for state in states):
            return torch.tensor(torch.nan, device=self.device)
        return self._measure(*map(dim_zero_cat, states))

    def _keep(self, **batches: Tensor) -> None:
        """Check all of them, and then add all of them."""
        rows = {name: _rows(name, batch) for name, batch in batches.items()}
        for name, new in rows.items():
            kept = getattr(self, name)
            if kept and kept[0].shape[1] != new.shape[1]:
                raise ValueError(
                    f"{name} has {new.shape[1]} dimensions, and had {kept[0].shape[1]} before"
                )
        for name, new in rows.items():
            if len(new):
                getattr(self, name).append(new.detach().clone())  # the caller may reuse its tensor


class ErrorEntropy(_SampleMetric):
    """The `renyi_entropy` of the errors, jointly over the last axis; by default of order 2.

        H2 = -log mean_ij G(e_i - e_j; 2σ²),   e = target - preds

    Shape:
        preds and target have the same shape, and the result is a scalar.

    Example:
        >>> metric = ErrorEntropy(1.0)
        >>> metric.update(torch.zeros(2), torch.tensor([0.0, 0.5]))
        >>> metric.update(torch.zeros(1), torch.tensor([3.0]))
        >>> metric.compute()
        tensor(1.7564)
    """

    higher_is_better = False
    _variables = ("errors",)

    def __init__(self, sigma: Sigma = "silverman", *, alpha: float = 2.0, **kwargs: Any) -> None:
        super().__init__(sigma, **kwargs)
        self.alpha = as_alpha(alpha)

    def update(self, preds: Tensor, target: Tensor) -> None:
        if len(_rows("preds", preds)) or len(_rows("target", target)):  # a batch may be empty
            preds, target = paired(preds=preds, target=target)
            self._keep(errors=target - preds)

    def _measure(self, errors: Tensor) -> Tensor:
        return functional.renyi_entropy(errors, self.sigma, alpha=self.alpha)


class RenyiEntropy(_SampleMetric):
    """The `renyi_entropy` of the samples, from their `potential_field` f.

        H = log mean f(x_i)^(α - 1) / (1 - α)

    Shape:
        x is (n,) or (..., d), and the result is a scalar.

    Example:
        >>> RenyiEntropy(1.0, alpha=1)(torch.tensor([0.0, 0.5, 3.0]))
        tensor(1.7794)
    """

    _variables = ("x",)

    def __init__(self, sigma: Sigma = "median", *, alpha: float = 2.0, **kwargs: Any) -> None:
        super().__init__(sigma, **kwargs)
        self.alpha = as_alpha(alpha)

    def update(self, x: Tensor) -> None:
        self._keep(x=x)

    def _measure(self, x: Tensor) -> Tensor:
        return functional.renyi_entropy(x, self.sigma, alpha=self.alpha)


class CSDivergence(_SampleMetric):
    """The `cs_divergence` between two sets of samples.

        D = log V(x, x) + log V(y, y) - 2 log V(x, y)

    Shape:
        x and y are (n,) and (m,), or (..., d) with the same d. The result is a scalar.

    Example:
        >>> CSDivergence(1.0)(torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0]))
        tensor(0.0988)
    """

    higher_is_better = False
    _variables = ("x", "y")

    def __init__(self, sigma: Sigma = "median", **kwargs: Any) -> None:
        super().__init__(sigma, **kwargs)

    def update(self, x: Tensor, y: Tensor) -> None:
        self._keep(x=x, y=y)

    def _measure(self, x: Tensor, y: Tensor) -> Tensor:
        return functional.cs_divergence(x, y, self.sigma)


class MutualInformation(_SampleMetric):
    """The `cs_mutual_information` of two variables, or of samples and class labels.

        I = log(J M / C²)

    Shape:
        x and y are (n,) or (..., d), each with its own d, and labels have one value per sample.
        The result is a scalar.

    Example:
        >>> metric = MutualInformation(1.0, discrete_y=True)
        >>> metric(torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0, 0, 1]))
        tensor(0.3559)
    """

    higher_is_better = True
    _variables = ("x", "y")

    def __init__(
        self,
        sigma: Sigma = "median",
        *,
        sigma_y: Sigma | None = None,
        discrete_y: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(sigma, **kwargs)
        self.sigma_y = None if sigma_y is None else checked_sigma("sigma_y", sigma_y)
        self.discrete_y = discrete_y

    def update(self, x: Tensor, y: Tensor) -> None:
        rows_x, rows_y = _rows("x", x), _rows("y", y)
        if self.discrete_y or (x.ndim > 1 and y.shape == x.shape[:-1]):
            rows_y = y.reshape(-1, 1)
        if len(rows_x) != len(rows_y):
            raise ValueError(
                "x and y must have the same number of samples, "
                f"got shapes {tuple(x.shape)} and {tuple(y.shape)}"
            )
        self._keep(x=rows_x, y=rows_y)

    def _measure(self, x: Tensor, y: Tensor) -> Tensor:
        return functional.cs_mutual_information(
            x, y, self.sigma, sigma_y=self.sigma_y, discrete_y=self.discrete_y
        )


def _rows(name: str, samples: Tensor) -> Tensor:
    check_tensor(name, samples)
    return samples.reshape(-1, 1) if samples.ndim < 2 else samples.flatten(0, -2)


def _gather_samples(samples: Tensor, group: Any = None) -> list[Tensor]:
    """Unlike torchmetrics' own, it allows for a rank that saw no batch, and so knows no shape."""
    ranks = gather_objects(samples.cpu(), group)
    return [each.to(samples.device) for each in ranks if len(each)] or [samples]
