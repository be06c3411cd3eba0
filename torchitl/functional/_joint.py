"""Several variables that were observed together. A product of Gaussian kernels is one kernel on
concatenated coordinates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._inputs import batch_shape, check_device, check_tensor, result_dtype, with_batch
from torchitl.functional._parzen import Parzen, expanded, parzen
from torchitl.functional._sigma import Sigma
from torchitl.kernels.devices import widest_float

# Classes are laid this many σ apart on an extra axis, where the kernel between them is e^-256.
_CLASS_DISTANCE = 32


def second_sigma(sigma: Sigma, sigma_y: Sigma | None) -> tuple[Sigma, str]:
    """y's width, and the name of the argument that it came from."""
    return (sigma, "sigma") if sigma_y is None else (sigma_y, "sigma_y")


def two_variables(
    x: Tensor, y: Tensor, sigma: Sigma, sigma_y: Sigma | None, weights: Tensor | None = None
) -> list[Parzen]:
    sigma_y, name = second_sigma(sigma, sigma_y)
    p, q = parzen(x, sigma, weights), parzen(y, sigma_y, weights, "y", name)
    alike = (p.points.shape[:-1], p.points.dtype, p.dtype, x.device) == (
        q.points.shape[:-1],
        q.points.dtype,
        q.dtype,
        y.device,
    )
    return [p, q] if alike else aligned({"x": p, "y": q})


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
    return [expanded(in_dtype(each, working, dtype), batch) for each in estimates.values()]


def in_dtype(estimate: Parzen, working: torch.dtype, dtype: torch.dtype) -> Parzen:
    points, weights, sigma, _ = estimate
    if points.dtype == working:
        return Parzen(points, weights, sigma, dtype)
    return Parzen(
        points.to(working),
        None if weights is None else weights.to(working),
        sigma.to(working) if isinstance(sigma, Tensor) else sigma,
        dtype,
    )


def joint(estimates: Sequence[Parzen]) -> Parzen:
    """The estimate of aligned variables taken together."""
    first = estimates[0]
    points = torch.cat([each.points for each in estimates], -1)
    if all(isinstance(each.sigma, float) and each.sigma == first.sigma for each in estimates):
        return first._replace(points=points)
    widths = [torch.ones_like(each.points[..., :1, :]) * each.sigma for each in estimates]
    return first._replace(points=points, sigma=torch.cat(widths, -1))


class Classes(NamedTuple):
    """A discrete variable, with the sums of a `Parzen` whose kernel is 1 within a class."""

    ranks: Tensor  # (..., N): the classes numbered from 0, as floats
    shares: Tensor  # (..., N): the total weight of each sample's class

    @classmethod
    def of(cls, labels: Tensor, x: Parzen) -> "Classes":
        """From labels that have the batch axes of x."""
        labels = labels.detach().contiguous()
        labels = labels if labels.is_floating_point() else labels.long()
        ordered, order = labels.sort()
        starts = (ordered != torch.cat([ordered[..., :1], ordered[..., :-1]], -1)).cumsum(-1)
        ranks = torch.zeros_like(starts).scatter(-1, order, starts)
        dtype = x.points.dtype
        if x.weights is None:
            counts = torch.zeros_like(ranks).scatter_add(-1, ranks, torch.ones_like(ranks))
            totals = counts.to(dtype) / labels.shape[-1]
        else:
            wide = x.weights.to(widest_float(labels.device))
            totals = torch.zeros_like(wide).scatter_add(-1, ranks, wide).to(dtype)
        poison = (labels * 0).to(dtype)
        return cls(ranks.to(dtype) + poison, totals.gather(-1, ranks))

    def joined_with(self, x: Parzen) -> Parzen:
        sigma = unit = x.sigma
        if isinstance(sigma, Tensor):
            unit = sigma[..., :1].detach()
            sigma = sigma if sigma.shape[-1] == 1 else torch.cat([sigma, unit], -1)
        axis = self.ranks[..., None] * (_CLASS_DISTANCE * unit)
        return x._replace(points=torch.cat([x.points, axis], -1), sigma=sigma)

    def log_field(self) -> Tensor:
        # A class of nothing but padding must not give 0 · log 0.
        return self.shares.clamp(min=math.sqrt(torch.finfo(self.shares.dtype).tiny)).log()

    def log_normaliser(self) -> float:
        return 0.0


def with_classes(x: Parzen, labels: Tensor) -> tuple[Parzen, Classes]:
    """x and its labels, (..., N) or (..., N, 1), with equal batch axes."""
    check_tensor("y", labels)
    check_device("y", labels, "x", x.points)
    count = x.points.shape[-2]
    if labels.ndim > 1 and labels.shape[-2:] == (count, 1):
        labels = labels.squeeze(-1)
    if labels.shape[-1:] != (count,):
        raise ValueError(
            f"with discrete_y, y must hold one class label per sample, shaped (..., {count}), "
            f"got {tuple(labels.shape)}"
        )
    batch = batch_shape({"x": x.points.shape[:-2], "y": labels.shape[:-1]})
    x = expanded(x, batch)
    return x, Classes.of(with_batch(labels, batch, 1), x)
