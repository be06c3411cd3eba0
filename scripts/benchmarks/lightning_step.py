"""Losses timed inside the training steps of one Lightning run."""

import collections
import logging
import statistics
import warnings
from collections.abc import Callable, Mapping

import pytorch_lightning as pl
import timing
import torch
from torch import Tensor


def time_steps(losses: Mapping[str, Callable[[], Tensor]], parameter: Tensor) -> dict[str, float]:
    """Median seconds a whole step. The losses take turns, for at least three rounds."""
    turns = [name for _ in range(100) for name in losses for _ in range(2)]
    starts: list[float] = []

    class Model(pl.LightningModule):
        def training_step(self, name: str) -> Tensor:
            starts.append(timing.clock())
            self.trainer.should_stop = len(starts) > 6 * len(losses) and starts[-1] > starts[0] + 1
            return losses[name]()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD([parameter], lr=0)

    for loss in losses.values():
        loss().backward()
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        pl.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(Model(), iter(turns))
    times = collections.defaultdict(list)
    for name, start, end in list(zip(turns, starts, starts[1:], strict=False))[1::2]:
        times[name].append(end - start)
    return {name: statistics.median(values) for name, values in times.items()}
