"""The public Parzen measures as operations, so that a back end can take a whole call at once.

On a small batch the checks, the rule and the formula's few steps cost more than the sums do. Each
class holds the arguments of a family of functions as the user gave them, and then the function's
name. `is_plain` says whether they are in the usual form, which needs no broadcasting and has no
mistake that shapes and types could show.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchitl._core.inputs import broadcasts_to, result_dtype
from torchitl.kernels.operations.rule_width import QUICK_RULES

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_LABELS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_NUMBERS = (float, int)

AnyWidth = float | Tensor | str


class OfOneSet(NamedTuple):
    x: Tensor
    sigma: AnyWidth
    weights: Tensor | None = None
    leave_one_out: bool = False
    alpha: float = 2
    name: str = ""

    def is_plain(self) -> bool:
        x, sigma, weights, leave_one_out, alpha, _ = self
        return leave_one_out is False and _is_set(x, sigma, weights) and _is_order(alpha)

    def empty_result(self) -> Tensor:
        return _per_set(self.x)


class AtPoints(NamedTuple):
    x: Tensor
    sigma: AnyWidth
    at: Tensor | None = None
    weights: Tensor | None = None
    name: str = ""

    def is_plain(self) -> bool:
        x, sigma, at, weights, name = self
        if at is None:
            return name != "parzen_log_density" and _is_set(x, sigma, weights)
        return _is_set(x, sigma, weights) and _shares_space(at, x)

    def result_shape(self) -> tuple[int, ...]:
        rows = self.x if self.at is None else self.at
        return rows.shape if self.name == "information_forces" else _per_sample(rows)

    def empty_result(self) -> Tensor:
        rows = self.x if self.at is None else self.at
        return rows.new_empty(self.result_shape(), dtype=result_dtype(self.x, rows))


class OfTwoSets(NamedTuple):
    x: Tensor
    y: Tensor
    sigma: AnyWidth
    weights_x: Tensor | None = None
    weights_y: Tensor | None = None
    scales: tuple[float, ...] = (1,)
    unbiased: bool = False
    alpha: float = 2
    name: str = ""

    def is_plain(self) -> bool:
        x, y, sigma, weights_x, weights_y, scales, unbiased, alpha, _ = self
        return (
            _is_set(x, sigma, weights_x)
            and _shares_space(y, x)
            and (weights_y is None or _are_weights(weights_y, y))
            and type(unbiased) is bool
            and _is_order(alpha)
            and _are_scales(scales)
        )

    def empty_result(self) -> Tensor:
        return _per_set(self.x, self.y)


class OfPartners(NamedTuple):
    x: Tensor
    y: Tensor
    sigma: AnyWidth
    centered: bool = False
    weights: Tensor | None = None
    name: str = ""

    def is_plain(self) -> bool:
        x, y, sigma, centered, weights, _ = self
        is_plain = _is_set(x, sigma, weights) and _shares_space(y, x)
        return is_plain and x.shape == y.shape and type(centered) is bool

    def empty_result(self) -> Tensor:
        return _per_set(self.x, self.y)


class OfTwoVariables(NamedTuple):
    x: Tensor
    y: Tensor
    sigma: AnyWidth
    sigma_y: AnyWidth | None = None
    weights: Tensor | None = None
    unbiased: bool = False
    discrete_y: bool = False
    alpha: float = 2
    name: str = ""

    def is_plain(self) -> bool:
        x, y, sigma, sigma_y, weights, unbiased, discrete_y, alpha, _ = self
        if not (_is_set(x, sigma, weights) and type(unbiased) is bool and _is_order(alpha)):
            return False
        if discrete_y is True:
            return sigma_y is None and _is_tensor(y, _LABELS, x) and y.shape == _per_sample(x)
        return discrete_y is False and _goes_with(y, x, sigma if sigma_y is None else sigma_y)

    def empty_result(self) -> Tensor:
        return _per_set(self.x, self.y)


class OfMatrices(NamedTuple):
    x: Tensor
    y: Tensor
    sigma: AnyWidth | None = None
    sigma_y: AnyWidth | None = None
    weights: Tensor | None = None
    unbiased: bool = False
    alpha: float = 1
    name: str = ""

    def is_plain(self) -> bool:
        x, y, sigma, sigma_y, weights, unbiased, alpha, _ = self
        return (
            _is_set(x, sigma, weights)
            and _goes_with(y, x, sigma if sigma_y is None else sigma_y)
            and type(unbiased) is bool
            and _is_order(alpha)
            and alpha < 2  # whole orders need no eigenvalues
        )

    def empty_result(self) -> Tensor:
        return _per_set(self.x, self.y)


class OfConditionals(NamedTuple):
    x: Tensor
    y: Tensor
    u: Tensor
    v: Tensor
    sigma: AnyWidth
    sigma_y: AnyWidth | None = None
    name: str = ""

    def is_plain(self) -> bool:
        x, y, u, v, sigma, sigma_y, _ = self
        of_outcomes = sigma if sigma_y is None else sigma_y
        return (
            _is_set(x, sigma, None)
            and _shares_space(u, x)
            and _goes_with(y, x, of_outcomes)
            and _goes_with(v, u, of_outcomes)
            and _shares_space(v, y)
        )

    def empty_result(self) -> Tensor:
        return _per_set(*self[:4])


class OfGroups(NamedTuple):
    x: Tensor
    assignments: Tensor
    sigma: AnyWidth
    name: str = ""

    def is_plain(self) -> bool:
        x, assignments, sigma, _ = self
        is_plain = _is_set(x, sigma, None) and _is_tensor(assignments, _FLOATS + _LABELS, x)
        return is_plain and assignments.shape[:-1] == _per_sample(x) and assignments.shape[-1] > 1

    def empty_result(self) -> Tensor:
        return _per_set(self.x)


def _per_set(x: Tensor, *others: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-2], dtype=result_dtype(x, *others))


def _per_sample(x: Tensor) -> tuple[int, ...]:
    return x.shape[:-1] if x.ndim > 1 else x.shape


def _is_tensor(value: Any, dtypes: tuple[torch.dtype, ...], beside: Tensor) -> bool:
    return isinstance(value, Tensor) and value.dtype in dtypes and value.device == beside.device


def _is_set(x: Any, sigma: Any, weights: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and x.dtype in _FLOATS
        and x.ndim > 0
        and x.numel() > 0
        and _is_width(sigma, x)
        and (weights is None or _are_weights(weights, x))
    )


def _is_width(sigma: Any, x: Tensor) -> bool:
    if type(sigma) in _NUMBERS:
        return 0 < sigma < math.inf
    if type(sigma) is str:
        return sigma in QUICK_RULES
    if not _is_tensor(sigma, _FLOATS, x):
        return False
    shape, axes = sigma.shape, sigma.ndim
    if axes and not broadcasts_to(shape[-1], x.shape[-1] if x.ndim > 1 else 1):
        return False
    return axes < 2 or (shape[-2] == 1 and (axes == 2 or shape[:-2] == x.shape[:-2]))


def _are_weights(weights: Any, x: Tensor) -> bool:
    return _is_tensor(weights, _FLOATS + _LABELS, x) and weights.shape == _per_sample(x)


def _shares_space(y: Any, x: Tensor) -> bool:
    """Whether y is another set with the batch axes and the dimensions of x."""
    if not _is_tensor(y, _FLOATS, x):
        return False
    own, other = y.shape, x.shape
    if len(own) != len(other) or not y.numel():
        return False
    return len(own) == 1 or (own[-1] == other[-1] and (len(own) == 2 or own[:-2] == other[:-2]))


def _goes_with(y: Any, x: Tensor, sigma: Any) -> bool:
    """Whether y is another variable, observed with x."""
    return _is_set(y, sigma, None) and y.device == x.device and _per_sample(y) == _per_sample(x)


def _is_order(alpha: Any) -> bool:
    return type(alpha) in _NUMBERS and 0 <= alpha < math.inf


def _are_scales(scales: Any) -> bool:
    if type(scales) is not tuple or not scales:
        return False
    for scale in scales:  # noqa: SIM110  # a generator takes three times as long
        if not (type(scale) in _NUMBERS and 0 < scale < math.inf):
            return False
    return True
