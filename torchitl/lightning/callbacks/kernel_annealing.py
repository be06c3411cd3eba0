"""A bandwidth that shrinks over the run."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from torchitl._core.inputs import as_positive
from torchitl.lightning._packages import LightningModule, Trainer
from torchitl.lightning.callbacks._arguments import (
    NamedByModules,
    as_count,
    check_choice,
    find_loss,
    find_module,
    is_compiled,
)
from torchitl.lightning.callbacks._handover import Handover
from torchitl.nn.base import KernelLoss

_NO_LENGTH = "KernelAnnealing cannot tell how long the run is; give it steps="


class KernelAnnealing(NamedByModules):
    """Shrinks the loss's bandwidth from `start` at the first step to `end` at the last.

        σ = start · (end / start)^t,   with t from 0 to 1

    A wide kernel reaches every error and smooths away local minima, and a narrow one then ignores
    the outliers. This sets the loss's `sigma`, in the units of its samples, in place of whatever
    number or rule it had. It logs `kernel_sigma`. The loss's values at different widths cannot be
    compared, so choose checkpoints by another score.

    Args:
        start: σ at the first step.
        end: σ at the last step.
        steps: Reach `end` after this many optimizer steps, and stay there. By default the run's
            length follows from the Trainer's `max_epochs` and `max_steps`.
        loss: The loss, or its name in `named_modules()`. By default, the only torchitl loss.

    Example:
        >>> KernelAnnealing(4.0, 0.25).sigma_at(0.5)
        1.0
    """

    _kind = "KernelAnnealing"
    _stored: float | None = None  # from the checkpoint that this call of the Trainer was given

    def __init__(
        self,
        start: float,
        end: float,
        *,
        steps: int | None = None,
        loss: str | nn.Module | None = None,
    ) -> None:
        check_choice("loss", loss)
        self.start, self.end = as_positive("start", start), as_positive("end", end)
        self.steps = None if steps is None else as_count("steps", steps)
        self.loss = loss
        self._sigma: float | None = None  # where training stands
        self._handover = Handover()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_handover": Handover(), **state})  # a pickle of 0.1.0 has none

    def sigma_at(self, progress: float) -> float:
        """σ at a share of the run, from 0 to 1."""
        return self.end if progress >= 1 else self.start * (self.end / self.start) ** progress

    def state_dict(self) -> dict[str, Any]:
        sigma = self._sigma or self._stored
        return {} if sigma is None else {"sigma": sigma}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stored = state_dict["sigma"]

    def setup(self, trainer: Trainer, pl_module: nn.Module, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self._handover.clear()
            self._sigma = self._sigma if trainer.global_step else None
        self._stored = self._handover.read()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.steps is None and trainer.max_steps == -1 and trainer.max_epochs in (None, -1):
            raise ValueError(f"{_NO_LENGTH}, or the Trainer max_epochs or max_steps")
        loss = self._find_loss(pl_module)
        # Weight averaging works on a copy of the model, and would average a tensor σ too.
        name = find_module(pl_module, loss, "the loss")[0]
        averages = [getattr(each, "_average_model", None) for each in trainer.callbacks]  # type: ignore[attr-defined]
        copies = [each.module for each in averages if isinstance(each, AveragedModel)]
        self._losses = [loss, *(each.get_submodule(name) for each in copies)]
        if is_compiled(pl_module) and not isinstance(loss.sigma, Tensor):
            # A number that changes would be compiled anew at each step. It is no buffer, as the
            # model's buffers must stay those of its copies.
            dtype = torch.float64 if pl_module.dtype == torch.float64 else torch.float32
            loss.sigma = torch.ones((), dtype=dtype, device=pl_module.device)
        self._anneal(self._stored or self._sigma or self.start)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loss, self._losses = self._losses[0], []
        if "sigma" not in loss._buffers:
            loss.sigma = self._sigma  # type: ignore[assignment]
        self._handover.write(trainer, self._sigma)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        sigma = self.sigma_at(self._progress(trainer, batch_idx))
        if trainer.global_step and self._sigma is not None:
            # A run that goes on with a higher limit must not turn back.
            sigma = statistics.median([sigma, self._sigma, self.end])
        self._anneal(sigma)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        name = "/".join(["kernel_sigma", *(self._names or [])])
        pl_module.log(name, self._sigma or self.start, sync_dist=True)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.on_test_start(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stored is not None:  # a checkpoint is scored at the width that it was saved with
            _set_sigma(self._find_loss(pl_module), self._stored)

    def _choices(self) -> list[str | nn.Module | None]:
        return [self.loss]

    def _find_loss(self, pl_module: LightningModule) -> nn.Module:
        loss = find_loss(pl_module, self.loss, (KernelLoss,), "KernelAnnealing")
        if not hasattr(loss, "sigma"):
            raise ValueError(
                f"KernelAnnealing needs a loss with a sigma, and {type(loss).__name__} has none"
            )
        if isinstance(loss.sigma, nn.Parameter):
            raise ValueError(
                f"KernelAnnealing would overwrite the sigma that this {type(loss).__name__} "
                "learns; give the loss a number for sigma, or leave the callback out"
            )
        return loss

    def _anneal(self, sigma: float) -> None:
        self._sigma = sigma
        for loss in self._losses:
            _set_sigma(loss, sigma)

    def _progress(self, trainer: Trainer, batch_idx: int) -> float:
        """By the Trainer's own counters, which a resumed run restores."""
        if self.steps is not None:
            return _share(trainer.global_step, self.steps)
        by_steps = (
            0.0 if trainer.max_steps == -1 else _share(trainer.global_step, trainer.max_steps)
        )
        if trainer.max_epochs is None or trainer.max_epochs == -1:
            return by_steps
        done, total = trainer.current_epoch, trainer.max_epochs
        if trainer.num_training_batches != math.inf:  # a stream anneals once an epoch
            per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            done = done * per_epoch + batch_idx // trainer.accumulate_grad_batches
            total *= per_epoch
        elif trainer.max_steps != -1:
            return by_steps
        elif total == 1:
            raise ValueError(f"{_NO_LENGTH}, as the loader of its only epoch has no length")
        return max(by_steps, _share(done, total))


def _set_sigma(loss: nn.Module, sigma: float) -> None:
    if isinstance(loss.sigma, Tensor):
        dtype = torch.promote_types(loss.sigma.dtype, torch.float32)
        loss.sigma = torch.full_like(loss.sigma, sigma, dtype=dtype)
    else:
        loss.sigma = sigma  # type: ignore[assignment]


def _share(done: int, total: int) -> float:
    """0 at the first of `total` steps and 1 at the last."""
    return done / max(total - 1, 1)
