"""What MEELoss and each callback add to a Lightning epoch, for a 2 x 64 MLP at batch 256.

There is no progress bar or logger. With batches that are ready in memory the baseline is as fast
as Lightning gets; an ordinary DataLoader, which collates each batch, is shown beside it.
"""

import logging
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytorch_lightning as pl
import torch
from timing import machine, print_header, print_row
from torch import Tensor, nn
from torch.utils.data import DataLoader

import torchitl
from torchitl.lightning import (
    BiasCorrection,
    ForceMonitor,
    InformationPlane,
    KernelAnnealing,
    MEERegressor,
)
from torchitl.lightning.toy import MLP, NoisyRegression

BATCH_SIZE, STEPS, STEPS_PER_TURN, EPOCHS = 256, 200, 25, 8
CALLBACKS = {
    "BiasCorrection, shuffled": lambda: BiasCorrection(shuffled=True),
    "BiasCorrection, unshuffled": BiasCorrection,
    "KernelAnnealing": lambda: KernelAnnealing(1.0, 0.2),
    "ForceMonitor": ForceMonitor,
    "InformationPlane, 2 layers": lambda: InformationPlane(["model.1", "model.3"]),
}


class Clock(pl.Callback):
    """Times whole epochs, every hook included, of runs that take turns of a few steps each.

    A machine's speed drifts by more than the differences that are measured here.
    """

    def __init__(self, turn: threading.Lock, round_over: threading.Barrier) -> None:
        self.turn, self.round_over = turn, round_over
        self.marks: list[float] = []

    def on_train_batch_start(self, trainer: pl.Trainer, *_: object) -> None:
        if trainer.global_step % STEPS_PER_TURN == 0:
            self.turn.release()
            try:
                self.round_over.wait(timeout=120)
            finally:
                self.turn.acquire()

    def on_train_epoch_start(self, *_: object) -> None:
        self.marks.append(time.thread_time())


def epoch_seconds(
    loader: DataLoader, loss: Callable[[], nn.Module], callbacks: list[Callable], clock: Clock
) -> Tensor:
    """Of each epoch but the first, which holds the set-up."""
    with clock.turn:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        trainer = pl.Trainer(
            accelerator="cpu",
            max_epochs=EPOCHS + 2,
            callbacks=[clock, *(make() for make in callbacks)],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(MEERegressor(MLP(), loss()), loader)
    return torch.tensor(clock.marks[1:], dtype=torch.float64).diff()


def main() -> None:
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    torch.set_num_threads(1)
    data = NoisyRegression(samples=BATCH_SIZE * STEPS, batch_size=BATCH_SIZE)
    collated = data.train_dataloader()
    ready = DataLoader(list(collated), batch_size=None)
    runs = {"nn.MSELoss": (ready, nn.MSELoss, []), "MEELoss": (ready, torchitl.MEELoss, [])}
    baselines = {"MEELoss": "nn.MSELoss", "MEELoss, DataLoader": "nn.MSELoss, DataLoader"}
    for name, make in CALLBACKS.items():
        runs[f"MEELoss + {name}"] = ready, torchitl.MEELoss, [make]
        baselines[f"MEELoss + {name}"] = "MEELoss"
    runs["nn.MSELoss, DataLoader"] = collated, nn.MSELoss, []
    runs["MEELoss, DataLoader"] = collated, torchitl.MEELoss, []
    runs["MEELoss + BiasCorrection, DataLoader"] = collated, torchitl.MEELoss, [BiasCorrection]
    baselines["MEELoss + BiasCorrection, DataLoader"] = "MEELoss, DataLoader"

    turn, round_over = threading.Lock(), threading.Barrier(len(runs))
    with ThreadPoolExecutor(len(runs)) as pool:
        started = {
            name: pool.submit(epoch_seconds, *run, Clock(turn, round_over))
            for name, run in runs.items()
        }
    times = {name: future.result() for name, future in started.items()}

    print(f"{machine()}; CPU time, the median of {EPOCHS} epochs of {STEPS} steps")
    print_header("run", "ms per epoch", "compared with", "ratio", "target")
    for name, seconds in times.items():
        cells = ["", "", ""]
        if baseline := baselines.get(name):
            cells = [baseline, f"{(seconds / times[baseline]).median():.2f}", "1.10"]
        print_row([name, f"{1e3 * seconds.median():.0f}", *cells])


if __name__ == "__main__":
    main()
