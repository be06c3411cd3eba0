"""A regressor that builds its network to fit a table."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchitl.lightning._batches import loss_arguments
from torchitl.lightning.callbacks._samples import from_all_ranks
from torchitl.lightning.regressor import MEERegressor
from torchitl.lightning.table.columns import Unpack
from torchitl.lightning.table.data import TableDataModule
from torchitl.lightning.toy import MLP

_LAYOUT_KEY = "torchitl_table"


class _Untrained(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        raise RuntimeError("this TableRegressor is not trained; fit it, or give a checkpoint")


class TableRegressor(MEERegressor):
    """An MLP on the batches of a `TableDataModule`, trained with Adam on a cosine schedule.

    It predicts in the targets' own units, and logs `val_mae/<target>` and `val_rmse/<target>` in
    them. `val_error`, by which to choose a checkpoint, is the mean of the standardised targets'
    MAEs. The same are logged with `test_`.

    Args:
        hidden: The number of units in each hidden layer.
        loss: As for `MEERegressor`. It sees standardised targets.
        lr: Adam's first learning rate.
    """

    def __init__(
        self, hidden: Sequence[int] = (128, 128), loss: nn.Module | None = None, lr: float = 5e-3
    ) -> None:
        super().__init__(_Untrained(), loss, lr)
        if any(units < 1 for units in hidden):
            raise ValueError(f"hidden must hold positive numbers, got {hidden}")
        self.hidden = list(hidden)
        self.layout: dict[str, Any] = {}

    def build(self, layout: dict[str, Any]) -> None:
        """Make a new network for a `TableDataModule.layout`."""
        unpack = Unpack(layout["inputs"])
        network = MLP([unpack.width, *self.hidden, len(layout["targets"])])
        self.layout, self.model = layout, nn.Sequential(unpack, network).to(self.device)

    def configure_model(self) -> None:
        if self._trainer is None:  # as in `load_from_checkpoint`
            return
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, TableDataModule):
            raise TypeError(f"TableRegressor needs a TableDataModule, got {type(data).__name__}")
        if self.layout:
            data.use_layout(self.layout)
        elif self.trainer.state.fn == "fit":
            self.build(data.layout)

    def configure_optimizers(self) -> Any:
        optimizer, schedule = self.optimizer_and_schedule(self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def optimizer_and_schedule(self, steps: float) -> tuple[torch.optim.Optimizer, Any]:
        optimizer = torch.optim.Adam(self.parameters(), lr=self.lr, foreach=True)

        def factor(step: int) -> float:
            # Not `CosineAnnealingLR`, whose stored length would outlast a resume with more epochs.
            return (1 + math.cos(math.pi * min(step / steps, 1))) / 2 if steps > 0 else 1.0

        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, factor)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        prediction, target, weights = (each.cpu().double() for each in loss_arguments(self, batch))
        errors = (prediction - target).abs()
        sums = torch.stack([weights, weights * errors, weights * errors.square()]).sum(1)
        self._sums[0] = self._sums.get(0, 0) + sums

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """(N, targets), in float64 and on the CPU."""
        return self(batch[0]).cpu().double() * self._of_targets("scale") + self._of_targets(
            "centre"
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[_LAYOUT_KEY] = self.layout

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.build(checkpoint[_LAYOUT_KEY])

    def _of_targets(self, key: str) -> Tensor:
        return torch.tensor([each[key] for each in self.layout["targets"]], dtype=torch.float64)

    def _log_scores(self, stage: str) -> None:
        weight, absolute, square = torch.stack(from_all_ranks(self.trainer, self._sums.get(0))).sum(
            0
        )
        mae, rmse, scale = absolute / weight, (square / weight).sqrt(), self._of_targets("scale")
        self.log(f"{stage}_error", float(mae.nanmean()), prog_bar=True, sync_dist=True)
        for name, scores in (("mae", mae * scale), ("rmse", rmse * scale)):
            for column, score in zip(self.layout["targets"], scores.tolist(), strict=True):
                self.log(f"{stage}_{name}/{column['name']}", score, sync_dist=True)
