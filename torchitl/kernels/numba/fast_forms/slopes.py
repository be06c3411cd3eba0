"""Fast forms of slopes along a direction, whose pullbacks are second derivatives."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array, Job, as_array, as_widths
from torchitl.kernels.numba.two_pass.log_fields import LEAST_SUM
from torchitl.kernels.numba.two_pass.slope import Slopes
from torchitl.kernels.operations.log_sum import FieldSlope, TotalSlope
from torchitl.kernels.operations.mmd import MMDSlope, distinct_pairs
from torchitl.kernels.pairs import Width


def field_slope(arguments: FieldSlope, wanted: Wanted) -> Result | None:
    """It declines sums below `LEAST_SUM`."""
    field, along = arguments
    x, y, sigma, _, weights, _, leave_one_out = field
    if not _has_slopes(x, sigma, (*along, *wanted)):
        return None
    pairs, directions = _as_job(x, y, sigma, weights), _as_arrays(along, x)
    for size in range(x.itemsize, 9, 4):
        job = Slopes.of(pairs, directions, size)
        totals, sloped = job.sums().transpose(1, 0, 2)
        totals = totals + (0 if job.cross or leave_one_out else job.weights)
        if (totals >= LEAST_SUM[size]).all():
            break
    else:
        return None
    slopes = sloped / totals

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        g = as_array(grad, slopes.shape)
        found = job.gradients(g / totals, slopes, 1.0)
        return _as_tensors(found, field, wanted, g, slopes, job.sigma)

    return torch.from_numpy(slopes.reshape(x.shape[:-1])), pullback


def total_slope(arguments: TotalSlope, wanted: Wanted) -> Result | None:
    """It declines sums below `LEAST_SUM`. They and their slopes are known, which spares a pass."""
    total, along, value, gradients = arguments
    x, y, sigma, row_weights, column_weights, _, _ = total
    if not _has_slopes(x, sigma, wanted):
        return None
    sums = np.exp(value.numpy(force=True), dtype=np.float64).reshape(-1, 1)
    least = sums.min()
    if not least >= LEAST_SUM[8]:
        return None
    directions = _as_arrays(along, x)
    slopes = _slopes(directions, gradients)

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        pairs = _as_job(x, y, sigma, row_weights if y is None else column_weights)
        job = Slopes.of(pairs, directions, x.itemsize if least >= LEAST_SUM[4] else 8)
        g = grad.numpy().reshape(sums.shape)
        found = job.gradients(_shares(x, row_weights), slopes, g / sums)
        return _as_tensors(found, total, wanted, g, slopes, job.sigma)

    return torch.from_numpy(slopes.reshape(value.shape)), pullback


def mmd_slope(arguments: MMDSlope, wanted: Wanted) -> Result | None:
    """See `FastForm`."""
    mmd, along, value, gradients = arguments
    if not _has_slopes(mmd.x, mmd.sigma, wanted):
        return None
    directions = _as_arrays(along, mmd.x)
    slopes = _slopes(directions, gradients)

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        g, both = grad.numpy().reshape(slopes.shape), _as_job(*mmd[:3], mmd.weights_y)
        found: dict[str, Any] = {"x": 0, "y": 0, "sigma": 0}

        def add(pairs: Job, names: dict[str, str], shares: Any, factor: Any) -> None:
            own = {role: directions[name] for role, name in names.items() if name in directions}
            for scale in mmd.scales:
                if "sigma" in directions:
                    own["sigma"] = directions["sigma"] * scale
                job = Slopes.of(pairs._replace(sigma=both.sigma * scale), own, mmd.x.itemsize)
                parts = job.gradients(shares, 0.0, g * factor / len(mmd.scales))
                found["sigma"] += parts["sigma"] * scale
                for role, name in names.items():
                    found[name] += parts[role]

        add(both, {"x": "x", "y": "y"}, _shares(mmd.x, mmd.weights_x), -2.0)
        for name, points, weights in ("x", mmd.x, mmd.weights_x), ("y", mmd.y, mmd.weights_y):
            if name in wanted or "sigma" in wanted:
                mass = distinct_pairs(points, weights) if mmd.unbiased else 1.0
                pairs = _as_job(points, None, mmd.sigma, weights)
                add(pairs, {"x": name}, _shares(points, weights), 1 / as_widths(mass, len(g)))
        return _as_tensors(found, mmd, wanted, g, slopes, both.sigma)

    return torch.from_numpy(slopes.reshape(value.shape)), pullback


def _has_slopes(x: Tensor, sigma: Width, moving: Iterable[str]) -> bool:
    """There are none for a width per coordinate, or by weights."""
    is_stretched = not isinstance(sigma, float) and sigma.shape[-1] > 1
    return x.numel() > 0 and not is_stretched and {"x", "y", "sigma"}.issuperset(moving)


def _as_job(x: Tensor, y: Tensor | None, sigma: Width, weights: Tensor | None) -> Job:
    """For use within one backward pass."""
    shape = math.prod(x.shape[:-2]), -1, x.shape[-1]
    return Job(
        as_array(x, shape, keep=False),
        None if y is None else as_array(y, shape, keep=False),
        as_widths(sigma, shape[0]),
        None if weights is None else as_array(weights, shape[:2], keep=False),
    )


def _as_arrays(along: Mapping[str, Tensor], x: Tensor) -> dict[str, Array]:
    sets = math.prod(x.shape[:-2])
    return {name: as_array(each, (sets, -1), keep=False) for name, each in along.items()}


@np.errstate(all="ignore")  # NaN and inf pass silently, as in torch
def _slopes(directions: Mapping[str, Array], gradients: Mapping[str, Tensor]) -> Array:
    slopes: Any = 0.0
    for name, direction in directions.items():
        terms = direction * gradients[name].numpy(force=True).reshape(direction.shape)
        slopes += np.add.reduce(terms, 1, np.float64, keepdims=True)
    return slopes


def _shares(x: Tensor, weights: Tensor | None) -> Array | float:
    return 1 / x.shape[-2] if weights is None else as_array(weights, (-1, x.shape[-2]), keep=False)


def _as_tensors(
    found: dict[str, Array], arguments: Any, wanted: Wanted, g: Array, slopes: Array, sigma: Array
) -> dict[str, Tensor]:
    """It completes the gradient by σ."""
    if "sigma" in wanted:
        found["sigma"] -= 2 * np.einsum("si,si->s", g, slopes)[:, None] / sigma
    shapes = {name: getattr(arguments, name).shape for name in wanted}
    return {name: torch.from_numpy(found[name].reshape(shape)) for name, shape in shapes.items()}
