"""Mutual informations: divergences of the joint Parzen density from the product of its margins."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torchitl._core.inputs import as_alpha
from torchitl.functional._at_once import at_once
from torchitl.functional._classes import Classes
from torchitl.functional._joint import joint, paired_variables
from torchitl.functional._parzen import Parzen, in_range, times_exp
from torchitl.functional._sigma import Sigma
from torchitl.kernels import log_joint_fields
from torchitl.kernels.means import log_power_mean, weighted_mean
from torchitl.kernels.operations.measures import information_at_once
from torchitl.kernels.operations.public import OfTwoVariables


@at_once(OfTwoVariables)
def cs_mutual_information(
    x: Tensor,
    y: Tensor,
    sigma: Sigma,
    *,
    sigma_y: Sigma | None = None,
    discrete_y: bool = False,
    weights: Tensor | None = None,
) -> Tensor:
    """The Cauchy-Schwarz quadratic mutual information, in nats.

        I = log(J M / C²)

    J is the information potential of the pairs (x_i, y_i), M = V(x, x) V(y, y), and
    C = mean f_x(x_i) f_y(y_i), with f the `potential_field`.

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        y: The samples that go with them, in any dimension.
        sigma: The window's standard deviation. A rule is applied to each variable by itself.
        sigma_y: y's own, if it differs.
        discrete_y: y holds class labels, (..., N). Their number does not affect the memory.
        weights: (..., N), not negative.

    Returns:
        (...), one value per set.

    Example:
        >>> x = torch.tensor([0.0, 0.5, 3.0])
        >>> cs_mutual_information(x, torch.tensor([0.0, 1.0, 2.0]), 1.0)
        tensor(0.1287)
        >>> cs_mutual_information(x, torch.tensor([0, 0, 1]), 1.0, discrete_y=True)
        tensor(0.3559)
    """
    pair = _Pair(*paired_variables(x, y, sigma, sigma_y, weights, discrete_y=discrete_y))
    if weights is None:
        value = information_at_once(pair.x.points, pair.y.points, pair.x.sigma, pair.y.sigma)
        if value is not None:
            return pair.x.result(value)
    together, apart, cross = pair.potentials()
    return pair.x.result((together * apart / (cross * cross)).log())


@at_once(OfTwoVariables)
def euclidean_mutual_information(
    x: Tensor,
    y: Tensor,
    sigma: Sigma,
    *,
    sigma_y: Sigma | None = None,
    discrete_y: bool = False,
    weights: Tensor | None = None,
) -> Tensor:
    """The Euclidean quadratic mutual information: the biased HSIC with normalised kernels.

        I = J + M - 2C

    The terms, arguments and shapes are those of `cs_mutual_information`. Unlike that measure it
    has the units of a density, and underflows in dozens of dimensions, which is an error.
    `hsic` does not.

    Example:
        >>> x, y = torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0])
        >>> euclidean_mutual_information(x, y, 1.0)
        tensor(0.0052)
    """
    pair = _Pair(*paired_variables(x, y, sigma, sigma_y, weights, discrete_y=discrete_y))
    normaliser = in_range(
        pair.x.log_normaliser() + pair.y.log_normaliser(),
        pair.x.dtype,
        instead="hsic, which is the same without that factor",
    )
    together, apart, cross = pair.potentials()
    return pair.x.result(times_exp((together + apart).sub(cross, alpha=2), normaliser))


@at_once(OfTwoVariables)
def renyi_mutual_information(
    x: Tensor,
    y: Tensor,
    sigma: Sigma,
    *,
    alpha: float,
    sigma_y: Sigma | None = None,
    discrete_y: bool = False,
    weights: Tensor | None = None,
) -> Tensor:
    """Rényi's mutual information of any order, in nats. Order 1 is Shannon's.

        I = log mean (f_xy(x_i, y_i) / f_x(x_i) f_y(y_i))^(α - 1) / (α - 1)

    `alpha` is from 0 to inf. The other arguments and the shapes are those of
    `cs_mutual_information`.

    Example:
        >>> x, y = torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0])
        >>> renyi_mutual_information(x, y, 1.0, alpha=1)
        tensor(0.1564)
    """
    power = as_alpha(alpha) - 1
    pair = _Pair(*paired_variables(x, y, sigma, sigma_y, weights, discrete_y=discrete_y))
    of_x, of_y, of_both = pair.log_fields()
    return pair.x.result(log_power_mean(of_both - of_x - of_y, power=power, weights=pair.x.weights))


class _Pair(NamedTuple):
    x: Parzen
    y: Parzen | Classes

    def log_fields(self) -> Sequence[Tensor]:
        """Of x, of y and of both."""
        shared = self._shared_log_fields()
        if shared is None:
            return self.x.log_field(), self.y.log_field(), self._both().log_field()
        return shared.unbind(-2)

    def potentials(self) -> tuple[Tensor, Tensor, Tensor]:
        """J, M and C, without their normaliser. Each holds its diagonal, so none underflows."""
        shared, weights = self._shared_log_fields(), self.x.weights
        if shared is None:
            of_x, of_y = self.x.log_field().exp(), self.y.log_field().exp()
            together = self._both().log_potential().exp()
        else:
            of_x, of_y, of_both = shared.exp().unbind(-2)
            together = weighted_mean(of_both, weights)
        apart = weighted_mean(of_x, weights) * weighted_mean(of_y, weights)
        return together, apart, weighted_mean(of_x * of_y, weights)

    def _shared_log_fields(self) -> Tensor | None:
        x, y = self
        return log_joint_fields(x.points, y.points, x.sigma, y.sigma, x.weights)

    def _both(self) -> Parzen:
        x, y = self
        return y.joined_with(x) if isinstance(y, Classes) else joint([x, y])
