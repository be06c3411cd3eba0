"""Sending figures to the loggers that take them."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from torchitl.lightning._packages import Trainer
from torchitl.lightning.callbacks._arguments import as_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class FigureSchedule:
    """A figure when training ends, and every few epochs if asked: one costs about 0.1 s."""

    def __init__(self, tag: str, every_n_epochs: int | None) -> None:
        self.tag, self.every = tag, every_n_epochs
        if every_n_epochs is not None:
            as_count("figure_every_n_epochs", every_n_epochs)

    def on_epoch_end(self, trainer: Trainer, draw: Callable[["Axes"], object]) -> None:
        if self._is_due_after(trainer.current_epoch + 1):
            self._send(trainer, draw)

    def on_train_end(self, trainer: Trainer, draw: Callable[["Axes"], object]) -> None:
        if not self._is_due_after(trainer.current_epoch):
            self._send(trainer, draw)

    def _is_due_after(self, epochs: int) -> bool:
        return self.every is not None and epochs % self.every == 0

    def _send(self, trainer: Trainer, draw: Callable[["Axes"], object]) -> None:
        if not trainer.is_global_zero:
            return
        experiments = (getattr(logger, "experiment", None) for logger in trainer.loggers)
        writers = [each for each in experiments if hasattr(type(each), "add_figure")]
        if not writers:
            return
        try:
            from matplotlib.figure import Figure
        except ImportError:
            message = f"the figure {self.tag} needs matplotlib: pip install 'torchitl[plot]'"
            warnings.warn(message, stacklevel=1)
            return
        figure = Figure(layout="constrained")
        draw(figure.subplots())
        for writer in writers:
            writer.add_figure(self.tag, figure, trainer.global_step)  # type: ignore[union-attr]
