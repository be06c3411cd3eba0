"""Metrics of Parzen densities."""

from typing import Any

import torch
from torch import Tensor

from torchitl import functional
from torchitl._core.inputs import as_alpha, paired
from torchitl.functional._reduction import element_weights, sample_weights
from torchitl.functional._sigma import Sigma, checked_sigma
from torchitl.metrics._base import SampleMetric, as_rows


class _ParzenMetric(SampleMetric):
    def __init__(self, sigma: Sigma, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sigma = checked_sigma("sigma", sigma)


class ErrorEntropy(_ParzenMetric):
    """The `renyi_entropy` of the errors, jointly over the last axis; by default of order 2.

        H2 = -log mean_ij G(e_i - e_j; 2σ²),   e = target - preds

    Shape:
        preds and target have the same shape, and the result is a scalar. `weights` broadcast to
        that shape, and are equal along the last axis. A sample of weight 0 may be NaN.

    Example:
        >>> metric = ErrorEntropy(1.0)
        >>> metric.update(torch.zeros(2), torch.tensor([0.0, 0.5]))
        >>> metric.update(torch.zeros(1), torch.tensor([3.0]))
        >>> metric.compute()
        tensor(1.7564)
    """

    higher_is_better = False
    _variables = ("errors", "weights")

    def __init__(self, sigma: Sigma = "silverman", *, alpha: float = 2.0, **kwargs: Any) -> None:
        super().__init__(sigma, **kwargs)
        self.alpha = as_alpha(alpha)

    def update(self, preds: Tensor, target: Tensor, weights: Tensor | None = None) -> None:
        if not as_rows("preds", preds).shape[0] and not as_rows("target", target).shape[0]:
            return
        preds, target = paired(preds=preds, target=target)
        errors = as_rows("errors", target - preds)
        if weights is None:
            self._keep(errors=errors, weights=errors.new_ones((errors.shape[0], 1)))
            return
        weights = sample_weights(
            as_rows("weights", element_weights(weights, preds)),
            "be equal for all outputs of a sample, as ErrorEntropy takes their joint entropy",
        )
        self._keep(errors=errors[weights != 0], weights=weights[weights != 0])

    def _measure(self, errors: Tensor, weights: Tensor) -> Tensor:
        least, most = weights.aminmax()
        unequal = None if least.equal(most) else weights[:, 0]
        return functional.renyi_entropy(errors, self.sigma, alpha=self.alpha, weights=unequal)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "weights" not in state:
            self.add_state("weights", [], "cat", persistent=self._persistent["errors"])
            self._weigh_equally()

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        lacks_weights = f"{prefix}errors" in state_dict and f"{prefix}weights" not in state_dict
        super()._load_from_state_dict(state_dict, prefix, *args)
        if lacks_weights:
            self._weigh_equally()

    def _weigh_equally(self) -> None:
        """For samples that 0.1.0 stored, without weights."""
        self.weights = [torch.ones_like(piece[:, :1]) for piece in self.metric_state["errors"]]


class RenyiEntropy(_ParzenMetric):
    """The `renyi_entropy` of the samples, from their `potential_field` f.

        H = log mean f(x_i)^(α - 1) / (1 - α)

    Shape:
        x is (n,) or (..., d), and the result is a scalar.

    Example:
        >>> RenyiEntropy(1.0, alpha=1)(torch.tensor([0.0, 0.5, 3.0]))
        tensor(1.7794)
    """

    _variables = ("x",)

    def __init__(self, sigma: Sigma = "robust_rms", *, alpha: float = 2.0, **kwargs: Any) -> None:
        super().__init__(sigma, **kwargs)
        self.alpha = as_alpha(alpha)

    def update(self, x: Tensor) -> None:
        self._keep(x=x)

    def _measure(self, x: Tensor) -> Tensor:
        return functional.renyi_entropy(x, self.sigma, alpha=self.alpha)


class CSDivergence(_ParzenMetric):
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

    def __init__(self, sigma: Sigma = "robust_rms", **kwargs: Any) -> None:
        super().__init__(sigma, **kwargs)

    def update(self, x: Tensor, y: Tensor) -> None:
        self._keep(x=x, y=y)

    def _measure(self, x: Tensor, y: Tensor) -> Tensor:
        return functional.cs_divergence(x, y, self.sigma)


class MutualInformation(_ParzenMetric):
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
        sigma: Sigma = "robust_rms",
        *,
        sigma_y: Sigma | None = None,
        discrete_y: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(sigma, **kwargs)
        self.sigma_y = None if sigma_y is None else checked_sigma("sigma_y", sigma_y)
        self.discrete_y = discrete_y

    def update(self, x: Tensor, y: Tensor) -> None:
        rows_x, rows_y = as_rows("x", x), as_rows("y", y)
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
