"""From any form of `sigma` to a number or a tensor."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from torchitl._core.autograd import needs_gradient
from torchitl._core.devices import can_read, to_numpy
from torchitl._core.inputs import as_positive, broadcasts_to, check_tensor
from torchitl._core.private import is_tracing, is_transformed
from torchitl.bandwidth import RULES, robust_rms
from torchitl.kernels import Width
from torchitl.kernels.engine import Operation
from torchitl.kernels.operations.rms_width import rms_width
from torchitl.kernels.operations.rule_width import QUICK_RULES, RuleWidth
from torchitl.kernels.operations.shared_width import SharedWidth, held_far_from_target

Rule = Callable[[Tensor], Tensor | float]
Sigma = float | Tensor | str | Rule


def checked_sigma(name: str, sigma: Sigma) -> Sigma:
    """Refuse what can be refused without samples. A number becomes a float."""
    if isinstance(sigma, str):
        if sigma not in RULES:
            raise ValueError(f"{name} must be one of the rules {list(RULES)}, got {sigma!r}")
    elif isinstance(sigma, Tensor):
        check_tensor(name, sigma)
    elif isinstance(sigma, (float, numbers.Real)):
        return as_positive(name, sigma)
    elif not callable(sigma):
        raise TypeError(
            f"{name} must be a number, a tensor, a rule's name or a callable, "
            f"got {type(sigma).__name__}"
        )
    return sigma


def named_rule(sigma: Sigma) -> Rule | None:
    """The rule of `torchitl.bandwidth` that `sigma` is or names, if any."""
    if isinstance(sigma, str):
        return RULES.get(sigma)
    return sigma if callable(sigma) and sigma in RULES.values() else None


def held_fixed(sigma: Sigma) -> Sigma:
    """`sigma` for a loss on errors, whose gradient must shrink them although the width follows."""
    rule = named_rule(sigma)
    return sigma if rule is None else functools.partial(rule)  # as a user's callable, detached


def resolve_sigma(
    name: str,
    sigma: Sigma,
    sets: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    *,
    differentiate: bool = False,
) -> Width:
    """A float, or a tensor (..., 1, 1) or (..., 1, d). A rule sees the pooled sets.

    With `differentiate`, the width of a named rule has a gradient by the samples.
    """
    sigma = checked_sigma(name, sigma)
    rule = named_rule(sigma)
    if rule is not None:
        sets = sets if differentiate else [each.detach() for each in sets]
        if rule.__name__ in QUICK_RULES:
            y, weights_y = (sets[1], weights[1]) if len(sets) > 1 else (None, None)
            width = _quick_width(RuleWidth(sets[0], y, rule.__name__, weights[0], weights_y))
        else:
            width = _differentiable_width(rule, sets, weights)
        return width.item() if is_fixed_number(width) else width
    from_rule = callable(sigma)
    if callable(sigma):
        sigma = _width_from_callable(sigma, *_pooled(sets, weights))
    if isinstance(sigma, Tensor):
        if not is_fixed_number(sigma):
            return _as_tensor_width(name, sigma, sets[0], from_rule)
        sigma = float(sigma.item())  # which spares every later step some tensor operations
    if from_rule and isinstance(sigma, float) and not math.isfinite(sigma):
        return float(sigma)
    number = as_positive(name, sigma)
    # As a tensor, a width that is annealed needs no new graph for each value.
    return sets[0].new_ones((1, 1)) * number if torch.compiler.is_compiling() else number


def is_fixed_number(sigma: Tensor) -> bool:
    single = sigma.numel() == 1 and sigma.ndim <= 2 and sigma.is_floating_point()
    return single and can_read(sigma) and not needs_gradient([sigma])


def _differentiable_width(
    rule: Rule, sets: Sequence[Tensor], weights: Sequence[Tensor | None]
) -> Tensor:
    """Were the width a constant, a scale-free measure's gradient would still say "shrink"."""
    if rule is robust_rms:
        width = rms_width(*_mixture(sets, weights))
        return _held_far_from_target(width, width, sets, weights)
    points, present = _pooled(sets, weights)
    width = rule(points, weights=present).to(points.dtype)  # type: ignore[call-arg, union-attr]
    if not (needs_gradient(sets) or is_transformed() or is_tracing()):  # a graph may get one later
        return width
    # Order statistics and searches have no useful gradient, so they borrow that of `rms_width`.
    shares = None if present is None else present.to(points.dtype) / present.sum(-1, keepdim=True)
    if width.shape[-1] == 1:
        pooled = smooth = rms_width(points, shares)
    else:
        columns = points.mT[..., None]
        shares = None if shares is None else shares[..., None, :].expand(columns.shape[:-1])
        smooth = rms_width(columns, shares).squeeze(-1).mT
        pooled = torch.linalg.vector_norm(smooth, dim=-1, keepdim=True)
    return _held_far_from_target(width * (smooth / smooth.detach()), pooled, sets, weights)


def _width_by_name(arguments: RuleWidth) -> Tensor:
    x, y, rule, weights_x, weights_y = arguments
    sets, weights = ([x], [weights_x]) if y is None else ([x, y], [weights_x, weights_y])
    return _differentiable_width(RULES[rule], sets, weights)


_quick_width = Operation(
    RuleWidth,
    reference=_width_by_name,
    result=RuleWidth.empty_result,
    per_set=lambda each: each.weights_x is None and each.weights_y is None,
)


def _held_far_from_target(
    width: Tensor, pooled: Tensor, sets: Sequence[Tensor], weights: Sequence[Tensor | None]
) -> Tensor:
    if len(sets) == 1:
        return width
    (x, y), (weights_x, weights_y) = sets, weights
    return held_far_from_target(SharedWidth(width, pooled, x, y, weights_x, weights_y))


def _mixture(
    sets: Sequence[Tensor], weights: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor | None]:
    """The sets as one, in which each has the same total weight: a small set is no outlier."""
    if len(sets) == 1:
        return sets[0], weights[0]
    points = torch.cat(list(sets), -2)
    if all(own is None for own in weights) and sets[0].shape == sets[1].shape:
        return points, None
    shares = [
        each.new_ones(each.shape[:-1]) / each.shape[-2] if own is None else own
        for each, own in zip(sets, weights, strict=True)
    ]
    return points, torch.cat(shares, -1) / len(sets)


def _pooled(
    sets: Sequence[Tensor], weights: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor | None]:
    """The sets as one, and which of its samples are no padding."""
    points, shares = _mixture(sets, weights)
    return points, None if shares is None or all(own is None for own in weights) else shares.ne(0)


def _width_from_callable(rule: Rule, points: Tensor, present: Tensor | None) -> Tensor | float:
    points = points.detach()
    if present is None:
        return rule(points)
    # The user's rule knows nothing of padding, so each set is shown to it without.
    widths = [
        torch.as_tensor(rule(each[kept]), dtype=points.dtype, device=points.device).reshape(1, -1)
        for each, kept in zip(
            points.reshape(-1, *points.shape[-2:]),
            present.reshape(-1, present.shape[-1]),
            strict=True,
        )
    ]
    return torch.stack(widths).reshape(*points.shape[:-2], 1, -1)


def _as_tensor_width(name: str, sigma: Tensor, points: Tensor, from_rule: bool) -> Tensor:
    check_tensor(name, sigma)
    dimensions = points.shape[-1]
    width = sigma if sigma.ndim >= 2 else sigma.reshape(1, -1)
    if width.shape[-2] != 1 or not broadcasts_to(width.shape[-1], dimensions):
        raise ValueError(
            f"{name} must broadcast against (..., 1, {dimensions}), got shape {tuple(sigma.shape)}"
        )
    width = width.to(points.device, points.dtype)
    if can_read(width):
        values = to_numpy(width)
        if np.count_nonzero((values > 0) & (values < math.inf)) == values.size:
            return width
        # A rule gives NaN or inf for such samples, and those must reach the result.
        if not from_rule or (values <= 0).any():
            raise ValueError(f"{name} must be positive and finite, got {sigma.detach()}")
    return width.where((width > 0) & (width < math.inf), math.nan)
