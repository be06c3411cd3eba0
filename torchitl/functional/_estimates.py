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
    """The estimates from two sets in one space. Each keeps its own batch axes."""
    weights = [("weights_x", weights_x), ("weights_y", weights_y)]
    return in_one_space({"x": x, "y": y}, sigma, weights, own_batches=True)


def set_and_queries(
    x: Tensor, sigma: Sigma, weights: Tensor | None, at: Tensor | None
) -> tuple[Parzen, Tensor | None]:
    """The estimate from one set, and the points at which it is wanted. A rule sees only x."""
    if at is None:
        return one_set(x, sigma, weights), None
    at = at.reshape(1) if isinstance(at, Tensor) and at.ndim == 0 else at
    estimate, queries = in_one_space(
        {"x": x, "at": at}, sigma, [("weights", weights)], pool=1, own_batches=True
    )
    return estimate, queries.points


def in_one_space(
    samples: dict[str, Tensor],
    sigma: Sigma,
    weights: Sequence[tuple[str, Tensor | None]] = (),
    pool: int | None = None,
    sigma_name: str = "sigma",
    own_batches: bool = False,
) -> list[Parzen]:
    """The estimates from two named sets, with one width and equal batch axes.

    The weights of the first sets come with their names. A rule sees the first `pool` sets, or both.
    With `own_batches`, a set that a whole batch shares keeps a batch axis of 1.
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
    for _, own in weights:
        alike = alike and own is None
    if alike and _needs_no_conversion(x, sigma):
        return [Parzen(points, None, sigma, x.dtype) for points in (first, second)]  # type: ignore[arg-type]
    sets = {name: first, other_name: second}
    return _estimates(sets, sigma, weights, pool, sigma_name, own_batches)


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
    own_batches: bool = False,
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
    seen = sets[:pool]
    if batch:
        seen_batch = _own_batch(seen, batch) if own_batches else batch
        seen = [each.expanded(seen_batch) for each in seen]
    points, own_weights = [p.points for p in seen], [p.weights for p in seen]
    width = resolve_sigma(sigma_name, sigma, points, own_weights, differentiate=True)
    if isinstance(width, Tensor) and width.shape[:-2] != batch:
        batch = batch_shape(shapes | {sigma_name: width.shape[:-2]})
    sets = [Parzen(each.points, each.weights, width, dtype) for each in sets]
    if not batch:
        return sets
    if own_batches and 0 not in batch:
        first, second = (_own_batch([each], batch) for each in sets)
        if first != second:  # the sums expand the width for each set
            return [
                each.expanded(own)._replace(sigma=width)
                for each, own in zip(sets, (first, second), strict=True)
            ]
    return [each.expanded(batch) for each in sets]


def _own_batch(sets: Sequence[Parzen], batch: tuple[int, ...]) -> tuple[int, ...]:
    """The batch axes of these sets alone, with 1 for those of the whole batch that they lack."""
    shapes: list[Sequence[int]] = [[1] * len(batch)]
    for points, weights, sigma, _ in sets:
        shapes.append(points.shape[:-2])
        shapes += [] if weights is None else [weights.shape[:-1]]
        shapes += [sigma.shape[:-2]] if isinstance(sigma, Tensor) else []
    return batch_shape({str(index): shape for index, shape in enumerate(shapes)})
