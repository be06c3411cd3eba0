"""Parzen estimates: checked samples with their weights and width, and the sums between them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.devices import can_read, widest_float
from torchitl._core.inputs import check_flag, with_batch
from torchitl.kernels import Width, log_kernel_field, log_mean_kernel
from torchitl.kernels.means import sum_of_others, weighted_mean
from torchitl.kernels.operations.measures import LOG_2_ROOT_PI

# Under it, the digits of a value or gradient that is small beside its normaliser would be lost.
_LEAST_LOG_NORMALISER = {
    dtype: math.log(torch.finfo(dtype).tiny / torch.finfo(dtype).eps)
    for dtype in (torch.float32, torch.float64)
}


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
            return -dimensions * (math.log(sigma) + LOG_2_ROOT_PI)
        if dimensions > 4:  # the sum of many logarithms is large, and may be an exponent
            sigma = sigma.to(widest_float(sigma.device))
        logs = sigma.log().sum((-2, -1))
        # Not as the `alpha` of one subtraction, which inductor ignores if it is a symbolic size.
        return logs * -(dimensions // sigma.shape[-1]) - dimensions * LOG_2_ROOT_PI

    def log_density_unit(self, instead: str) -> Tensor | float:
        """`log_normaliser` for a result that leaves the log domain. See `in_range`."""
        return in_range(self.log_normaliser(), self.dtype, instead)

    def log_potential(self, leave_one_out: bool = False) -> Tensor:
        """The log of the mean kernel over pairs of this set, (...)."""
        check_flag("leave_one_out", leave_one_out)
        if not leave_one_out:
            return log_mean_kernel(self.points, None, self.sigma, self.weights)
        others = self._weight_of_others()
        value = log_mean_kernel(self.points, None, self.sigma, self.weights, leave_one_out=True)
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
        """`log_field` without each sample's own term, and its weight among the pairs left."""
        others = self._weight_of_others()
        field = log_kernel_field(self.points, None, self.sigma, self.weights, leave_one_out=True)
        field = field - (others.log() if isinstance(others, Tensor) else math.log(others))
        if self.weights is None:
            return field, None
        pairs = self.weights * others
        return field, pairs / pairs.sum(-1, keepdim=True)

    def expanded(self, batch: tuple[int, ...]) -> "Parzen":
        """The same estimate with these batch axes."""
        points, weights, sigma, dtype = self
        return Parzen(
            with_batch(points, batch, 2),
            None if weights is None else with_batch(weights, batch, 1),
            with_batch(sigma, batch, 2) if isinstance(sigma, Tensor) else sigma,
            dtype,
        )

    def worked_in(self, working: torch.dtype) -> "Parzen":
        points, weights, sigma, dtype = self
        return Parzen(
            points.to(working),
            None if weights is None else weights.to(working),
            sigma.to(working) if isinstance(sigma, Tensor) else sigma,
            dtype,
        )

    def result(self, value: Tensor) -> Tensor:
        return value if value.dtype == self.dtype else value.to(self.dtype)

    def _weight_of_others(self) -> Tensor | float:
        count = self.points.shape[-2]
        if count < 2:
            raise ValueError(f"leave_one_out needs at least 2 samples, but x has {count}")
        if self.weights is not None:
            others = sum_of_others(self.weights)
            if can_read(others) and (others == 0).any():
                raise ValueError(
                    "leave_one_out needs at least 2 samples, but weights leave a set 1"
                )
            return others
        if torch.compiler.is_compiling():  # the logarithm of a number would fix the size
            return 1 - 1 / self.points.new_full((1,), count)
        return (count - 1) / count


def in_range(log_normaliser: Tensor | float, dtype: torch.dtype, instead: str) -> Tensor | float:
    """The log normaliser of a measure that has the units of a density.

    If the measure and its gradient would underflow, that is an error, or NaN where the value cannot
    be read. `instead` names the function to use.
    """
    least = _LEAST_LOG_NORMALISER[dtype]
    if isinstance(log_normaliser, Tensor):
        if not can_read(log_normaliser):
            return log_normaliser + torch.where(log_normaliser < least, math.nan, 0)
        underflows = bool((log_normaliser < least).any())
    else:
        underflows = log_normaliser < least
    if underflows:
        raise ValueError(
            f"this measure has the units of a density, which is below {math.exp(least):.0e} for so "
            f"wide a sigma in so many dimensions, and underflows in {dtype}; use {instead}"
        )
    return log_normaliser


def times_exp(value: Tensor, log_factor: Tensor | float) -> Tensor:
    """`value * exp(log_factor)`, where the factor alone may be out of float32's range."""
    if not isinstance(log_factor, Tensor):
        if abs(log_factor) < 80:
            return value * math.exp(log_factor)
        log_factor = value.new_full((), log_factor, dtype=widest_float(value.device))
    return value.to(widest_float(value.device)) * log_factor.exp()


def normalised(log_sum: Tensor, log_normaliser: Tensor | float) -> Tensor:
    """Leave the log domain. In float32 a large exponent's rounding would show in the result."""
    if isinstance(log_normaliser, Tensor) or abs(log_normaliser) > 16:
        log_sum = log_sum.to(widest_float(log_sum.device))
    return (log_sum + log_normaliser).exp()


def per_sample(value: Tensor | float) -> Tensor | float:
    """A value per set, such that it broadcasts against (..., N)."""
    return value[..., None] if isinstance(value, Tensor) else value
