"""A LightningModule that fits any network to (x, y) or (x, y, weights) batches."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from torchitl._core.inputs import as_positive, paired
from torchitl.lightning._batches import loss_arguments
from torchitl.lightning._loss_record import rebuild_loss, record_loss
from torchitl.lightning._packages import PACKAGES, LightningModule
from torchitl.lightning.callbacks._samples import from_all_ranks
from torchitl.nn import MEELoss

_LOSS_KEY = "torchitl_loss"
_ELEMENTWISE = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss)


def _weighted(loss: nn.Module, prediction: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """For torch's own losses, which take no weights."""
    unreduced = copy.copy(loss)  # it shares the hooks, by which the callbacks see the weights
    unreduced.reduction = "none"  # type: ignore[assignment]
    unreduced.forward = lambda input, target, weights: type(loss).forward(unreduced, input, target)
    weights = weights.to(torch.promote_types(prediction.dtype, torch.float32))
    total = (weights * unreduced(prediction, target.where(weights != 0, 0), weights=weights)).sum()
    total = total.where((weights >= 0).all(), torch.nan)  # with no wait for the device
    if loss.reduction == "sum":
        return total
    return total / weights.sum().clamp(min=torch.finfo(weights.dtype).tiny)


def _module_arguments() -> list[str]:
    """The names under which the calling `__init__`, and those of subclasses, were given modules."""
    frame = inspect.currentframe()
    calls = PACKAGES[0].utilities.parsing.collect_init_args(frame, [], classes=(MEERegressor,))
    return [name for call in calls for name, value in call.items() if isinstance(value, nn.Module)]


class MEERegressor(LightningModule):
    """Trains `model` with Adam on `(x, y)` or `(x, y, weights)` batches, under either Trainer.

    It logs `train_loss`, `val_loss`, `val_mae` and `val_rmse` per epoch, and the same with `test_`.
    All are weighted, and a target of weight 0 is left out even if it is NaN.
    Reload it with `MEERegressor.load_from_checkpoint(path, model=...)`.

    Args:
        model: Any network. It is kept as `.model`.
        loss: A module called as `loss(prediction, y)`, with `weights=` if the batches have them.
            By default, `MEELoss()`. torch's MSE, L1, Huber and smooth L1 losses are weighted too.
        lr: Adam's learning rate.

    Shape:
        `model(x)` and y have the same shape, apart from axes of size 1. The weights are (N,), one
        per sample, or have the shape of y.

    Example:
        >>> regressor = MEERegressor(torch.nn.Linear(3, 1), lr=0.01)
        >>> regressor(torch.zeros(5, 3)).shape
        torch.Size([5, 1])
    """

    def __init__(self, model: nn.Module, loss: nn.Module | None = None, lr: float = 1e-3) -> None:
        super().__init__()
        self.model = model
        self.loss = MEELoss() if loss is None else loss
        for name, module in (("model", self.model), ("loss", self.loss)):
            if not isinstance(module, nn.Module):
                raise TypeError(f"{name} must be an nn.Module instance, got {module!r}")
        self.lr = lr = as_positive("lr", lr)
        self._loss_was_given = loss is not None
        self._unlogged: tuple[Tensor, int] | None = None
        self._sums: dict[int, Tensor] = {}  # by dataloader

        # Modules would be pickled into the checkpoint. A LightningCLI has plain data in their
        # place, which only its own package knows of.
        ignored = ["model", "loss", *_module_arguments()]
        for package in PACKAGES:
            package.LightningModule.save_hyperparameters(self, ignore=ignored)
            if "_instantiator" in self.hparams:
                package.LightningModule.save_hyperparameters(self)
                # `load_from_checkpoint` trusts only that of the package that is always installed.
                self.hparams["_instantiator"] = "pytorch_lightning.cli.instantiate_module"
                break

    def forward(self, x: Any) -> Tensor:
        return self.model(x)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        arguments = loss_arguments(self, batch)
        loss = self._scalar_loss(*arguments)
        self._unlogged = loss.detach(), len(arguments[1])
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Not in `training_step`, as `torch.compile` cannot trace `self.log`.
        if self._unlogged is not None:
            (loss, size), self._unlogged = self._unlogged, None
            self.log(
                "train_loss",
                loss,
                on_step=False,
                on_epoch=True,
                prog_bar=True,
                sync_dist=True,
                batch_size=size,
            )

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        prediction, target, *given = loss_arguments(self, batch)
        loss = self._scalar_loss(prediction, target, *given)
        errors = torch.sub(*paired(prediction=prediction, target=target))
        weights = given[0].to(errors.dtype) if given else torch.ones_like(errors)
        errors, total = errors.abs().where(weights != 0, 0), weights.sum()
        sums = torch.stack([total, total * loss, *((weights * errors**n).sum() for n in (1, 2))])
        self._sums[dataloader_idx] = self._sums.get(dataloader_idx, 0) + sums

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self(batch[0] if isinstance(batch, (tuple, list)) else batch)

    def on_validation_start(self) -> None:
        self._sums = {}

    def on_test_start(self) -> None:
        self._sums = {}

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_LOSS_KEY] = record_loss(self.loss)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # A Trainer that resumes was handed a finished module, and that one's loss stands.
        if not self._loss_was_given and self._trainer is None and _LOSS_KEY in checkpoint:
            self.loss = rebuild_loss(checkpoint[_LOSS_KEY])

    def _scalar_loss(
        self, prediction: Tensor, target: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        if weights is None:
            loss: Tensor = self.loss(prediction, target)
        elif isinstance(self.loss, _ELEMENTWISE):
            loss = _weighted(self.loss, prediction, target, weights)
        else:
            loss = self.loss(prediction, target, weights=weights)
        return loss.mean() if loss.ndim else loss

    def _log_scores(self, stage: str) -> None:
        """Scores of the whole epoch: the mean of the batches' RMSEs would be too low."""
        ranks = from_all_ranks(self.trainer, {key: sums.cpu() for key, sums in self._sums.items()})
        loaders = sorted({key for rank in ranks for key in rank})
        for loader in loaders:
            count, *sums = torch.stack([rank[loader] for rank in ranks if loader in rank]).sum(0)
            loss, mae, mse = (float(each / count) for each in sums)
            suffix = f"/dataloader_idx_{loader}" if len(loaders) > 1 else ""
            for name, score in (("loss", loss), ("mae", mae), ("rmse", mse**0.5)):
                self.log(
                    f"{stage}_{name}{suffix}",
                    score,
                    prog_bar=name == "mae",
                    sync_dist=True,
                    add_dataloader_idx=False,
                )
