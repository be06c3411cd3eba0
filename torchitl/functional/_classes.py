"""Class labels as a variable."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.devices import can_read, widest_float
from torchitl._core.inputs import batch_shape, check_device, check_tensor, with_batch
from torchitl.functional._parzen import Parzen
from torchitl.kernels.operations.hsic import CLASS_DISTANCE


class Classes(NamedTuple):
    """A discrete variable, with the sums of a `Parzen` whose kernel is 1 within a class."""

    points: Tensor  # (..., N, 1): each class's place on that axis
    ranks: Tensor  # (..., N): the classes numbered from 0
    weights: Tensor | None
    sigma: float = 1.0

    @classmethod
    def of(cls, labels: Tensor, x: Parzen) -> "Classes":
        """From labels that have the batch axes of x."""
        if labels.ndim == 1 and not labels.is_floating_point() and can_read(labels):
            ranks = labels.long().unique(return_inverse=True)[1]  # in a third of the operations
            return cls(ranks.to(x.points.dtype).mul_(CLASS_DISTANCE)[:, None], ranks, x.weights)
        labels = labels.detach().contiguous()
        labels = labels if labels.is_floating_point() else labels.long()
        ordered, order = labels.sort()
        starts = (ordered != torch.cat([ordered[..., :1], ordered[..., :-1]], -1)).cumsum(-1)
        ranks = torch.zeros_like(starts).scatter(-1, order, starts)
        nan_if_bad = (labels * 0).to(x.points.dtype)
        return cls(nan_if_bad.add(ranks, alpha=CLASS_DISTANCE)[..., None], ranks, x.weights)

    def joined_with(self, x: Parzen) -> Parzen:
        sigma = unit = x.sigma
        if isinstance(sigma, Tensor):
            unit = sigma[..., :1].detach()
            sigma = sigma if sigma.shape[-1] == 1 else torch.cat([sigma, unit], -1)
        axis = self.points * unit
        return x._replace(points=torch.cat([x.points, axis], -1), sigma=sigma)

    def log_field(self) -> Tensor:
        """The log of the total weight of each sample's class."""
        ranks, dtype = self.ranks, self.points.dtype
        if self.weights is None:
            counts = torch.zeros_like(ranks).scatter_add(-1, ranks, torch.ones_like(ranks))
            totals = counts.to(dtype) / ranks.shape[-1]
        else:
            wide = self.weights.to(widest_float(ranks.device))
            totals = torch.zeros_like(wide).scatter_add(-1, ranks, wide).to(dtype)
        # A class of nothing but padding must not give 0 · log 0.
        return totals.gather(-1, ranks).clamp(min=math.sqrt(torch.finfo(dtype).tiny)).log()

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
    if labels.shape == x.points.shape[:-1]:
        return x, Classes.of(labels, x)
    batch = batch_shape({"x": x.points.shape[:-2], "y": labels.shape[:-1]})
    x = x.expanded(batch)
    return x, Classes.of(with_batch(labels, batch, 1), x)
