"""From any form of `sigma` to a number or a tensor."""

import math
import numbers
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from torchitl._core.autograd import needs_gradient
from torchitl._core.devices import can_read
from torchitl._core.inputs import as_positive, check_tensor
from torchitl.bandwidth import RULES
from torchitl.kernels import Width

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


def resolve_sigma(
    name: str, sigma: Sigma, sets: Sequence[Tensor], weights: Sequence[Tensor | None]
) -> Width:
    """A float, or a tensor (..., 1, 1) or (..., 1, d). A rule sees the pooled sets."""
    sigma = checked_sigma(name, sigma)
    if isinstance(sigma, str):
        sigma = RULES[sigma]
    from_rule = callable(sigma)
    if callable(sigma):
        sigma = _apply_rule(sigma, *_pooled(sets, weights))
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


def _pooled(
    sets: Sequence[Tensor], weights: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor | None]:
    if len(sets) == 1:
        return sets[0].detach(), weights[0]
    points = torch.cat([each.detach() for each in sets], -2)
    if all(each is None for each in weights):
        return points, None
    filled = [
        each.new_ones(each.shape[:-1]) if own is None else own
        for each, own in zip(sets, weights, strict=True)
    ]
    return points, torch.cat(filled, -1)


def _apply_rule(rule: Rule, points: Tensor, weights: Tensor | None) -> Tensor | float:
    if weights is None:
        return rule(points)
    if rule in RULES.values():
        return rule(points, weights=weights)  # type: ignore[call-arg]
    # The user's rule knows nothing of padding, so each set is shown to it without.
    widths = [
        torch.as_tensor(rule(each[kept]), dtype=points.dtype, device=points.device).reshape(1, -1)
        for each, kept in zip(
            points.reshape(-1, *points.shape[-2:]),
            weights.reshape(-1, weights.shape[-1]) != 0,
            strict=True,
        )
    ]
    return torch.stack(widths).reshape(*points.shape[:-2], 1, -1)


def _as_tensor_width(name: str, sigma: Tensor, points: Tensor, from_rule: bool) -> Tensor:
    check_tensor(name, sigma)
    dimensions = points.shape[-1]
    width = sigma if sigma.ndim >= 2 else sigma.reshape(1, -1)
    if width.shape[-2] != 1 or width.shape[-1] not in (1, dimensions):
        raise ValueError(
            f"{name} must broadcast against (..., 1, {dimensions}), got shape {tuple(sigma.shape)}"
        )
    width = width.to(points.device, points.dtype)
    if can_read(width):
        values = width.numpy(force=True)
        if np.count_nonzero((values > 0) & (values < math.inf)) == values.size:
            return width
        # A rule gives NaN or inf for such samples, and those must reach the result.
        if not from_rule or (values <= 0).any():
            raise ValueError(f"{name} must be positive and finite, got {sigma.detach()}")
    return width.where((width > 0) & (width < math.inf), math.nan)
