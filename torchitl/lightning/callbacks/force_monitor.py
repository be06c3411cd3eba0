"""Watching the training errors as particles that attract each other."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchitl import functional
from torchitl._core.order import sort_values
from torchitl.functional._sigma import Sigma, checked_sigma, resolve_sigma
from torchitl.functional.error import kernel_widths, per_output
from torchitl.kernels import log_kernel_field
from torchitl.lightning._packages import LightningModule, Trainer
from torchitl.lightning.callbacks._arguments import (
    as_count,
    find_loss,
    find_module,
    others_like,
    plain_name,
)
from torchitl.lightning.callbacks._figures import FigureSchedule
from torchitl.lightning.callbacks._listening import ERROR_LOSSES, Call, ErrorCallback
from torchitl.lightning.callbacks._samples import Recent, from_all_ranks, newest_of_ranks, thinned
from torchitl.nn import CorrentropyLoss, ErrorEntropyLoss, MEELoss

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTH_OF_UNIT_PEAK = 1 / (2 * math.sqrt(math.pi))
_REACH = 3.0  # standard deviations of the kernel, where it is down to 1%
_SCORES = ("entropy", "potential", "bandwidth", "force_mean", "force_max", "out_of_reach")


class ForceMonitor(ErrorCallback):
    """Logs what the loss's kernel makes of each epoch's latest training errors e.

        forces/entropy        H2 = -log V
        forces/potential      V = mean_ij G(e_i - e_j; 2σ²)
        forces/bandwidth      σ
        forces/force_mean     mean |F_i|, of the `information_forces`
        forces/force_max      max |F_i|
        forces/out_of_reach   the share of errors that the kernel no longer ties to the bulk
        forces/not_finite     the share of all the epoch's errors that are NaN or infinite

    An error is out of reach beyond a gap of three kernel widths, 3√2 σ, from the densest part of
    the errors, even if it has company there; for `CorrentropyLoss`, beyond 3σ from 0. Several
    outputs are taken as the loss takes them: jointly, or one by one and averaged. TensorBoard also
    gets a figure of the first output's field and forces. An error that is not finite is out of
    reach, and has no part in the other values.

    Args:
        loss: The module that is called as `loss(prediction, target)`, or its name. By default,
            the only torchitl loss on errors.
        sigma: By default the loss's own, or Silverman's for a loss that has none.
        max_samples: How many errors to keep, from all ranks together.
        figure_every_n_epochs: By default there is one figure, when training ends.
        prefix: Of the logged names. Monitors that share one add their loss's name to it.

    Example:
        >>> ForceMonitor("criterion", max_samples=512).max_samples
        512
    """

    def __init__(
        self,
        loss: str | nn.Module | None = None,
        *,
        sigma: Sigma | None = None,
        max_samples: int = 2048,
        figure_every_n_epochs: int | None = None,
        prefix: str = "forces",
    ) -> None:
        super().__init__(loss)
        self.sigma = None if sigma is None else checked_sigma("sigma", sigma)
        self.max_samples, self.prefix = as_count("max_samples", max_samples), prefix
        self._figures = FigureSchedule(f"{prefix}/field", figure_every_n_epochs)
        self._pictured: tuple[Tensor, Tensor] | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._recent, self._pictured = Recent(self.max_samples), None
        self._cleanups.append(self._recent.clear)
        self._not_finite: Any = 0  # counts of this epoch's errors
        self._present: Any = 0
        self._name = self._own_prefix(trainer, pl_module)
        self._figures.tag = f"{self._name}/field"

    @torch.no_grad()
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batches = [self._rows(call) for (call,) in self._recent.batches]
        self._recent.clear()
        counts = torch.tensor([int(self._not_finite), int(self._present)])
        own = (torch.cat(batches).cpu(), max(map(len, batches)), counts) if batches else None
        self._not_finite = self._present = 0
        ranks = from_all_ranks(trainer, own)
        if not ranks:
            return
        # The ranks may have ended on sequences of different lengths.
        alike = [each for each in ranks if each[0].shape[1] == ranks[0][0].shape[1]]
        rows, batch_sizes, _ = zip(*alike, strict=True)
        samples = newest_of_ranks(list(rows), self.max_samples).to(pl_module.device)
        is_global = getattr(self._loss, "global_batch", False)
        errors, weights = samples.unbind(-1)
        scores = self._scores(errors, weights, sum(batch_sizes) if is_global else max(batch_sizes))
        not_finite, count = torch.stack([each[2] for each in ranks]).sum(0)
        scores["not_finite"] = float(not_finite / count.clamp(min=1))
        for name, score in scores.items():
            pl_module.log(f"{self._name}/{name}", score, sync_dist=True)
        self._figures.on_epoch_end(trainer, self._draw)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._figures.on_train_end(trainer, self._draw)

    def _hear(self, calls: list[Call]) -> None:
        for call in calls:
            errors, weights = call.errors, call.weights
            outputs, count = self._per_output(errors).shape
            # The outputs may be the steps of sequences, whose length changes between batches.
            if self._recent.batches and outputs != self._outputs:
                self._recent.clear()
            self._outputs: int = outputs
            self._recent.add(call, count=count)
            present = errors if weights is None else errors.where(weights != 0, 0)
            self._not_finite += (present - present).count_nonzero()  # quicker than `isfinite`
            self._present += errors.numel() if weights is None else weights.count_nonzero()

    def _per_output(self, values: Tensor) -> Tensor:
        return per_output(values, self._loss.output_dim if isinstance(self._loss, MEELoss) else -1)

    def _rows(self, call: Call) -> Tensor:
        """(N, K, 2), of errors and weights."""
        both = map(self._per_output, (call.errors, call.all_weights()))
        return torch.stack([thinned(each.T, self.max_samples) for each in both], -1)

    def _own_prefix(self, trainer: Trainer, pl_module: LightningModule) -> str:
        """Lightning would average what two monitors log under one name."""
        rivals = [
            other
            for other in others_like(trainer, self, ForceMonitor)
            if other.prefix == self.prefix
        ]
        if not rivals:
            return self.prefix
        for other in rivals:
            if find_loss(pl_module, other.loss, ERROR_LOSSES, "ForceMonitor") is self._loss:
                raise ValueError("two ForceMonitors on one loss need a prefix= each")
        return f"{self.prefix}/{plain_name(find_module(pl_module, self._loss, 'loss')[0])}"

    def _scores(self, errors: Tensor, given: Tensor, batch_size: int) -> dict[str, float]:
        """Of errors and their weights, shaped (N, K)."""
        is_joint, is_finite = isinstance(self._loss, ErrorEntropyLoss), errors.isfinite()
        weights = given * (is_finite.all(1, keepdim=True) if is_joint else is_finite)
        errors, has_weight = errors.where(weights > 0, 0), weights.any(0)
        if not has_weight.any():
            return dict.fromkeys(_SCORES, math.nan) | {
                "out_of_reach": 1 if given.any() else math.nan
            }
        # A rule's width depends on the number of samples, so it sees as many as the loss does.
        start = -batch_size if weights[-batch_size:].any(0).equal(has_weight) else 0
        widths = self._widths(errors[start:], weights[start:])[has_weight]
        total, errors, weights = given.sum(), errors[:, has_weight], weights[:, has_weight]
        self._pictured = errors[weights[:, 0] > 0, 0].cpu(), widths[0].cpu()

        sets = errors[None] if is_joint else errors.T[..., None]
        sigma = widths[None, None] if is_joint else widths[:, None, None]
        shares = (weights / weights.sum(0)).T[: len(sets)]
        entropy = functional.quadratic_entropy(sets, sigma, weights=shares)
        # In these units the kernel's peak is 1, so many joint outputs cannot make it an error.
        unit = sigma / _WIDTH_OF_UNIT_PEAK
        forces = functional.information_forces(sets / unit, _WIDTH_OF_UNIT_PEAK, weights=shares)
        forces = (forces / unit).norm(dim=-1) / unit.prod(-1)
        if isinstance(self._loss, CorrentropyLoss):
            lost = errors.abs() > _REACH * widths
        else:
            lost = _cut_off(sets, sigma, shares > 0).T
        means = [
            each.mean() for each in (entropy, (-entropy).exp(), widths, (shares * forces).sum(1))
        ]
        out_of_reach = (total - (weights * ~lost).sum()).clamp(min=0) / total
        scores = torch.stack([*means, forces[shares > 0].max(), out_of_reach])
        return dict(zip(_SCORES, scores.tolist(), strict=True))

    def _widths(self, errors: Tensor, weights: Tensor) -> Tensor:
        """Each output's σ, (K,)."""
        loss, is_even = self._loss, bool((weights == weights[0, 0]).all())
        sigma = getattr(loss, "sigma", None) if self.sigma is None else self.sigma
        if isinstance(loss, MEELoss):
            width = kernel_widths(errors.T, None if is_even else weights.T, sigma, loss.width)
        elif isinstance(loss, CorrentropyLoss) and sigma is None:
            width = loss.default_sigma(errors, None if is_even else weights)
        else:
            shares = None if is_even else weights.sum(1) / weights.sum()
            width = resolve_sigma(
                "sigma", "silverman" if sigma is None else sigma, [errors], [shares]
            )
            if isinstance(width, Tensor):  # there may be one for each set of a batch
                width = width.flatten(0, -2).mean(0)
        widths = torch.as_tensor(width, dtype=errors.dtype, device=errors.device)
        return widths.detach().flatten().expand(errors.shape[1])

    def _draw(self, ax: "Axes") -> None:
        from torchitl import plot

        if self._pictured is not None:
            plot.potential_field(*self._pictured, ax=ax).set_xlabel("training error")


def _cut_off(sets: Tensor, sigma: Tensor, is_present: Tensor) -> Tensor:
    """Which samples of (K, N, d) no chain of neighbours ties to the densest one, (K, N)."""
    count, reach = is_present.sum(1, keepdim=True), _REACH * math.sqrt(2)
    field = log_kernel_field(sets, None, sigma, is_present.to(sets) / count)
    # Each sample's kernel with itself is 1.
    neighbours = (field.exp() * count - 1).where(is_present, -1)
    densest = sets.take_along_dim(neighbours.argmax(1)[:, None, None], 1)
    offsets = (sets - densest) / sigma * is_present[..., None]
    distances = offsets.norm(dim=-1)
    # A gap between distances is a gap in space. On a line, each side has gaps of its own.
    is_left = offsets[..., 0] < 0
    sides = [distances * is_left, distances * ~is_left] if sets.shape[2] == 1 else [distances]
    lost = (neighbours < math.exp(-(_REACH**2) / 2)) & (distances > 0)
    for side in sides:
        ordered = sort_values(side)
        edge = ordered[:, :-1].where(ordered.diff() > reach, math.inf)
        lost |= side > torch.nn.functional.pad(edge, (0, 1), value=math.inf).amin(1, keepdim=True)
    return lost
