"""Several variables that were observed together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchitl._core.inputs import batch_shape, check_device, check_flag, result_dtype
from torchitl.functional._classes import Classes, with_classes
from torchitl.functional._estimates import one_set
from torchitl.functional._parzen import Parzen
from torchitl.functional._sigma import Sigma
from torchitl.kernels import concatenated


def second_sigma(sigma: Sigma, sigma_y: Sigma | None) -> tuple[Sigma, str]:
    """y's width, and the name of the argument that it came from."""
    return (sigma, "sigma") if sigma_y is None else (sigma_y, "sigma_y")


def two_variables(
    x: Tensor, y: Tensor, sigma: Sigma, sigma_y: Sigma | None, weights: Tensor | None = None
) -> list[Parzen]:
    sigma_y, name = second_sigma(sigma, sigma_y)
    p, q = one_set(x, sigma, weights), one_set(y, sigma_y, weights, "y", name)
    alike = (p.points.shape[:-1], p.points.dtype, p.dtype, x.device) == (
        q.points.shape[:-1],
        q.points.dtype,
        q.dtype,
        y.device,
    )
    return [p, q] if alike else aligned({"x": p, "y": q})


def paired_variables(
    x: Tensor,
    y: Tensor,
    sigma: Sigma,
    sigma_y: Sigma | None,
    weights: Tensor | None,
    *,
    discrete_y: bool,
) -> tuple[Parzen, Parzen | Classes]:
    """As `two_variables`, where y may be class labels."""
    check_flag("discrete_y", discrete_y)
    if not discrete_y:
        p, q = two_variables(x, y, sigma, sigma_y, weights)
        return p, q
    if sigma_y is not None:
        raise ValueError(f"class labels have no width, but got sigma_y={sigma_y!r} with discrete_y")
    return with_classes(one_set(x, sigma, weights), y)


def check_same_count(estimates: dict[str, Parzen]) -> None:
    counts = {name: each.points.shape[-2] for name, each in estimates.items()}
    first, *others = counts.values()
    if any(count != first for count in others):
        raise ValueError(f"paired variables must have the same number of samples, got {counts}")


def aligned(estimates: dict[str, Parzen], paired: bool = True) -> list[Parzen]:
    """The named estimates with one dtype and equal batch axes."""
    if paired:
        check_same_count(estimates)
    first_name, first = next(iter(estimates.items()))
    for name, each in estimates.items():
        check_device(name, each.points, first_name, first.points)
    batch = batch_shape({name: each.points.shape[:-2] for name, each in estimates.items()})
    working = result_dtype(*(each.points for each in estimates.values()))
    dtype = (
        torch.float64
        if any(each.dtype == torch.float64 for each in estimates.values())
        else torch.float32
    )
    return [
        each.worked_in(working).expanded(batch)._replace(dtype=dtype) for each in estimates.values()
    ]


def joint(estimates: Sequence[Parzen]) -> Parzen:
    """The estimate of aligned variables taken together."""
    if len(estimates) == 1:
        return estimates[0]
    points, sigma = concatenated([p.points for p in estimates], [p.sigma for p in estimates])
    return estimates[0]._replace(points=points, sigma=sigma)
