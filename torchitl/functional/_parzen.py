"""Parzen estimates: checked samples with their weights and width, and the sums between them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._inputs import (
    as_floats,
    as_points,
    as_weights,
    batch_shape,
    check_device,
    result_dtype,
    with_batch,
)
from torchitl.functional._means import sum_of_others, weighted_mean
from torchitl.functional._sigma import Sigma, resolve_sigma
from torchitl.kernels import Width, log_kernel_field, log_mean_kernel
from torchitl.kernels.devices import widest_float

_LOG_2_ROOT_PI = math.log(2 * math.sqrt(math.pi))


class Parzen(NamedTuple):
    """One set. Its sums leave out `log_normaliser`, which cancels in most measures."""

    points: Tensor  # (..., N, d)
    weights: Tensor | None  # (..., N), summing to 1
    sigma: Width
    dtype: torch.dtype  # of results; integer samples are worked in a wider one

    def log_normaliser(self) -> Tensor | float:
        """log G(0; 2σ²): a number, or (...)."""
        sigma, dimensions = self.sigma, self.points.shape[-1]
        if not isinstance(sigma, Tensor):
            return -dimensions * (math.log(sigma) + _LOG_2_ROOT_PI)
        if dimensions > 4:  # the sum of many logarithms is large, and may be an exponent
            sigma = sigma.to(widest_float(sigma.device))
        logs = sigma.log().sum((-2, -1))
        return torch.rsub(logs, -dimensions * _LOG_2_ROOT_PI, alpha=dimensions // sigma.shape[-1])

    def log_potential(self, leave_one_out: bool = False) -> Tensor:
        """The log of the mean kernel over pairs of this set, (...)."""
        if not leave_one_out:
            return log_mean_kernel(self.points, None, self.sigma, self.weights)
        others = self._share_of_others()
        value = log_mean_kernel(self.points, None, self.sigma, self.weights, None, True)
        if isinstance(others, float):
            return value - math.log(others)
        return value - weighted_mean(others, self.weights).log()

    def log_cross_potential(self, other: "Parzen") -> Tensor:
        """The log of the mean kernel between this set and another of the same width, (...)."""
        return log_mean_kernel(self.points, other.points, self.sigma, self.weights, other.weights)

    def log_field(self, at: Tensor | None = None) -> Tensor:
        """The log of the mean kernel at each sample, or at other points, (..., N)."""
        if at is None:
            return log_kernel_field(self.points, None, self.sigma, self.weights)
        return log_kernel_field(at, self.points, self.sigma, self.weights)

    def log_field_of_others(self) -> tuple[Tensor, Tensor | None]:
        """`log_field` without each sample's own term, and each sample's share of those pairs."""
        others = self._share_of_others()
        field = log_kernel_field(self.points, None, self.sigma, self.weights, leave_one_out=True)
        field = field - (others.log() if isinstance(others, Tensor) else math.log(others))
        if self.weights is None:
            return field, None
        pairs = self.weights * others
        return field, pairs / pairs.sum(-1, keepdim=True)

    def result(self, value: Tensor) -> Tensor:
        return value if value.dtype == self.dtype else value.to(self.dtype)

    def _share_of_others(self) -> Tensor | float:
        count = self.points.shape[-2]
        if count < 2:
            raise ValueError(f"leave_one_out needs at least 2 samples, but x has {count}")
        if self.weights is not None:
            return sum_of_others(self.weights)
        if torch.compiler.is_compiling():  # the logarithm of a number would fix the size
            return 1 - 1 / self.points.new_full((1,), count)
        return (count - 1) / count


def parzen(
    x: Tensor,
    sigma: Sigma,
    weights: Tensor | None = None,
    name: str = "x",
    sigma_name: str = "sigma",
) -> Parzen:
    """The estimate from one set."""
    if weights is None and type(sigma) is float and 0 < sigma < math.inf:
        points = as_points(name, x)
        if x.dtype in (torch.float32, torch.float64) and not torch.compiler.is_compiling():
            return Parzen(points, None, sigma, x.dtype)  # nothing to convert; microseconds count
    return parzens({name: x}, sigma, [("weights", weights)], sigma_name=sigma_name)[0]


def parzen_at(
    x: Tensor, sigma: Sigma, weights: Tensor | None, at: Tensor | None
) -> tuple[Parzen, Tensor | None]:
    """The estimate from one set, and the points at which it is wanted. A rule sees only x."""
    if at is None:
        return parzen(x, sigma, weights), None
    at = at.reshape(1) if isinstance(at, Tensor) and at.ndim == 0 else at
    estimate, queries = parzens({"x": x, "at": at}, sigma, [("weights", weights)], pool=1)
    return estimate, queries.points


def parzens(
    samples: dict[str, Tensor],
    sigma: Sigma,
    weights: Sequence[tuple[str, Tensor | None]] = (),
    pool: int | None = None,
    sigma_name: str = "sigma",
) -> list[Parzen]:
    """Estimates from sets in one space, with one width and equal batch axes.

    Samples and the weights of the first sets come with their arguments' names. A rule sees the
    first `pool` sets, or all.
    """
    names = list(samples)
    given = [as_points(name, points) for name, points in samples.items()]
    for name, points in zip(names[1:], given[1:], strict=True):
        check_device(name, points, names[0], given[0])
        if points.shape[-1] != given[0].shape[-1]:
            raise ValueError(
                f"{names[0]} and {name} must have the same number of dimensions d, got shapes "
                f"{tuple(samples[names[0]].shape)} and {tuple(samples[name].shape)}"
            )
    sets = as_floats(*given)
    shares: list[Tensor | None] = [None] * len(sets)
    for index, (name, own) in enumerate(weights):
        if own is not None:
            shares[index] = as_weights(name, own, sets[index])
    if any(own is not None and own.dtype != sets[0].dtype for own in shares):
        sets = [points.double() for points in sets]
        shares = [None if own is None else own.double() for own in shares]
    shapes = {name: points.shape[:-2] for name, points in zip(names, sets, strict=True)}
    shapes |= {name: own.shape[:-1] for name, own in weights if own is not None}
    batch = batch_shape(shapes)
    if batch:
        sets = [with_batch(points, batch, 2) for points in sets]
        shares = [None if own is None else with_batch(own, batch, 1) for own in shares]
    width = resolve_sigma(sigma_name, sigma, sets[:pool], shares[:pool])
    dtype = result_dtype(*given)
    estimates = [
        Parzen(points, own, width, dtype) for points, own in zip(sets, shares, strict=True)
    ]
    if isinstance(width, Tensor) and width.shape[:-2] != batch:
        batch = batch_shape(shapes | {sigma_name: width.shape[:-2]})
        return [expanded(estimate, batch) for estimate in estimates]
    return estimates


def expanded(estimate: Parzen, batch: tuple[int, ...]) -> Parzen:
    """The same estimate with these batch axes."""
    points, weights, sigma, dtype = estimate
    return Parzen(
        with_batch(points, batch, 2),
        None if weights is None else with_batch(weights, batch, 1),
        with_batch(sigma, batch, 2) if isinstance(sigma, Tensor) else sigma,
        dtype,
    )


def normalised(log_sum: Tensor, log_normaliser: Tensor | float) -> Tensor:
    """Leave the log domain. In float32 a large exponent's rounding would show in the result."""
    if isinstance(log_normaliser, Tensor) or abs(log_normaliser) > 16:
        log_sum = log_sum.to(widest_float(log_sum.device))
    return (log_sum + log_normaliser).exp()


def times_exp(value: Tensor, log_normaliser: Tensor | float) -> Tensor:
    """`value * exp(log_normaliser)`, where the factor alone may be out of float32's range."""
    if not isinstance(log_normaliser, Tensor):
        if abs(log_normaliser) < 80:
            return value * math.exp(log_normaliser)
        log_normaliser = value.new_full((), log_normaliser, dtype=widest_float(value.device))
    return value.to(widest_float(value.device)) * log_normaliser.exp()


def per_sample(value: Tensor | float) -> Tensor | float:
    """A value per set, such that it broadcasts against (..., N)."""
    return value[..., None] if isinstance(value, Tensor) else value
