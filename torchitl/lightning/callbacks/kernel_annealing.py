"""A bandwidth that shrinks over the run."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor, nn

from torchitl._core.inputs import as_positive
from torchitl.lightning._packages import Callback, LightningModule, Trainer
from torchitl.lightning.callbacks._arguments import as_count, check_choice, find_loss, is_compiled
from torchitl.nn.base import KernelLoss


class KernelAnnealing(Callback):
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
        self._sigma: float | None = None

    def sigma_at(self, progress: float) -> float:
        """σ at a share of the run, from 0 to 1."""
        return self.end if progress >= 1 else self.start * (self.end / self.start) ** progress

    @property
    def state_key(self) -> str:
        return f"KernelAnnealing{[self.loss] if isinstance(self.loss, str) else ''}"

    def state_dict(self) -> dict[str, Any]:
        return {} if self._sigma is None else {"sigma": self._sigma}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._sigma = state_dict["sigma"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit" or trainer.global_step == 0:
            self._sigma = None  # until a checkpoint says otherwise

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.steps is None and trainer.max_steps == -1 and trainer.max_epochs in (None, -1):
            raise ValueError(
                "KernelAnnealing cannot tell how long the run is; "
                "give it steps=, or the Trainer max_epochs or max_steps"
            )
        loss = self._loss = self._find_loss(pl_module)
        if is_compiled(pl_module) and not isinstance(loss.sigma, Tensor):
            # A number that changes would be compiled anew at each step.
            del loss.sigma
            dtype = torch.float64 if pl_module.dtype == torch.float64 else torch.float32
            sigma = torch.ones((), dtype=dtype, device=pl_module.device)
            loss.register_buffer("sigma", sigma, persistent=False)
        self._set(self.start if self._sigma is None else self._sigma)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        sigma = self.sigma_at(self._progress(trainer, batch_idx))
        if trainer.global_step and self._sigma is not None:
            # A run that goes on with a higher limit must not turn back.
            sigma = statistics.median([sigma, self._sigma, self.end])
        self._set(sigma)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        name = f"kernel_sigma/{self.loss}" if isinstance(self.loss, str) else "kernel_sigma"
        pl_module.log(name, self._sigma or self.start, sync_dist=True)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.on_test_start(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._sigma is not None:  # a checkpoint is scored at the width that it was saved with
            self._loss = self._find_loss(pl_module)
            self._set(self._sigma)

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

    def _set(self, sigma: float) -> None:
        self._sigma = sigma
        if isinstance(self._loss.sigma, Tensor):
            dtype = torch.promote_types(self._loss.sigma.dtype, torch.float32)
            self._loss.sigma = torch.full_like(self._loss.sigma, sigma, dtype=dtype)
        else:
            self._loss.sigma = sigma  # type: ignore[assignment]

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
        return max(by_steps, _share(done, total))


def _share(done: int, total: int) -> float:
    """0 at the first of `total` steps and 1 at the last."""
    return done / max(total - 1, 1)
