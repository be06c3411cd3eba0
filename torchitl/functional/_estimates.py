"""From the samples, weights and width that users pass in to Parzen estimates."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchitl._core.inputs import as_floats, as_points, batch_shape, check_device, result_dtype
from torchitl._core.weights import as_weights
from torchitl.functional._parzen import Parzen
from torchitl.functional._sigma import Sigma, resolve_sigma


def one_set(
    x: Tensor,
    sigma: Sigma,
    weights: Tensor | None = None,
    name: str = "x",
    sigma_name: str = "sigma",
) -> Parzen:
    """The estimate from one set."""
    points = as_points(name, x)
    if weights is None and _needs_no_conversion(x, sigma):
        return Parzen(points, None, sigma, x.dtype)  # type: ignore[arg-type]
    return _estimates({name: points}, sigma, [("weights", weights)], None, sigma_name)[0]


def two_sets(
    x: Tensor,
    y: Tensor,
    sigma: Sigma,
    weights_x: Tensor | None = None,
    weights_y: Tensor | None = None,
) -> list[Parzen]:
    """The estimates from two sets in one space."""
    return in_one_space(
        {"x": x, "y": y}, sigma, [("weights_x", weights_x), ("weights_y", weights_y)]
    )


def set_and_queries(
    x: Tensor, sigma: Sigma, weights: Tensor | None, at: Tensor | None
) -> tuple[Parzen, Tensor | None]:
    """The estimate from one set, and the points at which it is wanted. A rule sees only x."""
    if at is None:
        return one_set(x, sigma, weights), None
    at = at.reshape(1) if isinstance(at, Tensor) and at.ndim == 0 else at
    estimate, queries = in_one_space({"x": x, "at": at}, sigma, [("weights", weights)], pool=1)
    return estimate, queries.points


def in_one_space(
    samples: dict[str, Tensor],
    sigma: Sigma,
    weights: Sequence[tuple[str, Tensor | None]] = (),
    pool: int | None = None,
    sigma_name: str = "sigma",
) -> list[Parzen]:
    """The estimates from two named sets, with one width and equal batch axes.

    The weights of the first sets come with their names. A rule sees the first `pool` sets, or both.
    """
    (name, x), (other_name, y) = samples.items()
    first, second = as_points(name, x), as_points(other_name, y)
    check_device(other_name, y, name, x)
    if first.shape[-1] != second.shape[-1]:
        raise ValueError(
            f"{name} and {other_name} must have the same number of dimensions d, got shapes "
            f"{tuple(x.shape)} and {tuple(y.shape)}"
        )
    alike = x.dtype == y.dtype and first.shape[:-2] == second.shape[:-2]
    if alike and _needs_no_conversion(x, sigma) and all(own is None for _, own in weights):
        return [Parzen(points, None, sigma, x.dtype) for points in (first, second)]  # type: ignore[arg-type]
    return _estimates({name: first, other_name: second}, sigma, weights, pool, sigma_name)


def _needs_no_conversion(x: Tensor, sigma: Sigma) -> bool:
    """The usual call, on which a few microseconds count."""
    return (
        type(sigma) is float
        and 0 < sigma < math.inf
        and x.dtype in (torch.float32, torch.float64)
        and not torch.compiler.is_compiling()
    )


def _estimates(
    samples: dict[str, Tensor],
    sigma: Sigma,
    weights: Sequence[tuple[str, Tensor | None]],
    pool: int | None,
    sigma_name: str,
) -> list[Parzen]:
    dtype = result_dtype(*samples.values())
    # The width is not known yet, as a rule needs the sets in their final form.
    sets = [Parzen(points, None, math.nan, dtype) for points in as_floats(*samples.values())]
    shapes = {name: points.shape[:-2] for name, points in samples.items()}
    for index, (name, own) in enumerate(weights):
        if own is not None:
            shares = as_weights(name, own, sets[index].points)
            if shares.dtype != sets[index].points.dtype:
                sets = [each.worked_in(shares.dtype) for each in sets]
            sets[index], shapes[name] = sets[index]._replace(weights=shares), own.shape[:-1]
    batch = batch_shape(shapes)
    sets = [each.expanded(batch) for each in sets] if batch else sets
    seen = sets[:pool]
    points, own_weights = [p.points for p in seen], [p.weights for p in seen]
    width = resolve_sigma(sigma_name, sigma, points, own_weights, differentiate=True)
    sets = [Parzen(each.points, each.weights, width, dtype) for each in sets]
    if isinstance(width, Tensor) and width.shape[:-2] != batch:
        batch = batch_shape(shapes | {sigma_name: width.shape[:-2]})
        return [each.expanded(batch) for each in sets]
    return sets
