"""Centring the errors of a model whose loss cannot see an offset."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from torchitl.lightning._packages import PACKAGES, LightningModule, Trainer
from torchitl.lightning.callbacks._arguments import check_choice, find_module
from torchitl.lightning.callbacks._bias.centre import recent_centre
from torchitl.lightning.callbacks._bias.output_bias import OutputBias, OutputSearch
from torchitl.lightning.callbacks._bias.replay import Replay, Step, copied
from torchitl.lightning.callbacks._listening import Call, ErrorCallback
from torchitl.lightning.callbacks._samples import (
    Recent,
    from_all_ranks,
    newest_of_ranks,
    scattered,
    shuffles,
    thinned,
)

_LONGEST_WINDOW = 4096
_CARRIED = 128  # samples that outlive a correction, in case the next one comes a few samples later
_WEIGHT_AVERAGING = tuple(
    getattr(package.callbacks, name)
    for package in PACKAGES
    for name in ("WeightAveraging", "StochasticWeightAveraging")
)


class _Samples(NamedTuple):
    """For each sample, the bias that makes its error 0. Unlike errors, it outlasts a correction."""

    biases: Tensor  # (N, K), the newest last
    simultaneous: int  # the most that came from the same weights


class _CorrectingSave:
    """Stands in for `trainer.save_checkpoint`, as a checkpoint of weights only calls no hook.

    Unlike a closure it pickles, and in a copy of the Trainer it saves that copy.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.save = trainer, trainer.save_checkpoint
        self.was_patched = "save_checkpoint" in vars(trainer)
        self.corrections: list[Callable[[Trainer], None]] = []

    @classmethod
    def of(cls, trainer: Trainer, correct: Callable[[Trainer], None]) -> "_CorrectingSave":
        """Callbacks share one, since they do not leave in the reverse of their order."""
        save = vars(trainer).get("save_checkpoint")
        if not isinstance(save, cls):
            save = vars(trainer)["save_checkpoint"] = cls(trainer)
        save.corrections.append(correct)
        return save

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        for correct in self.corrections:
            correct(self.trainer)
        self.save(*args, **kwargs)

    def remove(self) -> None:
        if vars(self.trainer).get("save_checkpoint") is self:
            del self.trainer.save_checkpoint
            if self.was_patched:
                vars(self.trainer)["save_checkpoint"] = self.save


class BiasCorrection(ErrorCallback):
    """Shifts the output layer's bias so that the training errors are centred.

        bias ← bias + statistic(target - prediction)

    `ErrorEntropyLoss` needs this, as an entropy cannot see an offset. The shift is in place for
    every validation, in every checkpoint and in the final model. It uses the errors of the latest
    steps of all ranks, as far back as the offset has not drifted, which costs no forward pass.
    Where an unshuffled loader makes the errors depend on their place in the epoch, as in a time
    series, it scores up to 256 of the epoch's batches again.

    Args:
        layer: The output layer, or its name in `named_modules()`. By default it is found in the
            first forward pass. Its output may be reshaped, scaled or added to on the way to the
            loss. If no bias shifts the predictions, the fit stops before the first update. Heads
            that share a loss each need a callback that names their layer.
        statistic: "mean", or "median" for noise with outliers.
        loss: The module that is called as `loss(prediction, target)`, or its name. By default,
            the only torchitl loss on errors.

    Example:
        >>> BiasCorrection("model.4", statistic="median").statistic
        'median'
    """

    def __init__(
        self,
        layer: str | nn.Module | None = None,
        statistic: Literal["mean", "median"] = "mean",
        *,
        loss: str | nn.Module | None = None,
    ) -> None:
        super().__init__(loss)
        check_choice("layer", layer)
        if statistic not in ("mean", "median"):
            raise ValueError(f"statistic must be 'mean' or 'median', got {statistic!r}")
        self.layer, self.statistic = layer, statistic
        self._carried: Tensor | None = None
        self._kept: tuple[int, Any] | None = None  # this step's index and batch, for the replay
        self._is_ordered = False
        self._is_due = False  # the same on all ranks, unlike what they have heard

    @property
    def state_key(self) -> str:
        names = [choice for choice in (self.layer, self.loss) if isinstance(choice, str)]
        return f"BiasCorrection{names or ''}"

    def state_dict(self) -> dict[str, Any]:
        if self._carried is None:
            return {}
        return {"recent": self._carried, "is_ordered": self._is_ordered}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._carried = state_dict["recent"].cpu()
        self._is_ordered = state_dict.get("is_ordered", False)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._carried, self._is_ordered = None, False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        for other in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(other, _WEIGHT_AVERAGING):
                raise ValueError(
                    f"BiasCorrection cannot centre the weights that {type(other).__name__} "
                    "averages, as it never sees their errors; use MEELoss, which learns the offset"
                )
        if self.layer is None:
            layers = list(pl_module.named_modules())
        else:
            name, chosen = find_module(pl_module, self.layer, "BiasCorrection's layer")
            layers = list(chosen.named_modules(prefix=name))
        self._search = OutputSearch(self._loss, layers, self._note_bias)
        if not self._search.candidates:
            raise self._no_output_layer()
        self._recent, self._replay = Recent(_LONGEST_WINDOW), Replay()
        self._cleanups += [self._search.stop, self._replay.steps.clear]
        self._cleanups.append(_CorrectingSave.of(trainer, self._correct).remove)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self._search.output is None:
            self._search.start()
        self._note_bias()
        # A step that takes a `dataloader_iter` has no batch here.
        keeps = batch is not None and not shuffles(trainer) and self._replay.steps.wants(batch_idx)
        self._kept = (batch_idx, copied(batch)) if keeps else None

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        super().on_before_backward(trainer, pl_module, loss)
        if self._search.moved and not any(self._search.moved):
            raise self._no_output_layer()
        if pl_module.automatic_optimization:
            self._search.stop()
            self._note_bias()  # L-BFGS changes it between the evaluations of one step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._search.stop()
        self._is_due = True
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._correct(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._correct(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # The other ranks may be gone, and the device or the step may be what failed.
        with contextlib.suppress(Exception):
            if self._is_due:
                self._is_ordered = self._is_ordered or self._replay.shows_order()
                own = self._own_samples(trainer)
                self._shift([own] if own else [])
        super().on_exception(trainer, pl_module, exception)

    def _release(self) -> None:
        self._is_due, self._kept = False, None
        super()._release()

    def _note_bias(self) -> None:
        if output := self._search.output:
            self._bias_in_step = output.bias.detach().flatten().clone()

    def _hear(self, calls: list[Call]) -> None:
        if (output := self._search.output) and (own := self._own_calls(calls)):
            biases = _biases(output, self._bias_in_step, own)
            self._recent.add(biases)
            if self._kept:
                index, batch = self._kept
                targets = _rows(output, [call.target for call in own])
                self._replay.add(index, Step(batch, len(calls), targets, biases))

    def _own_calls(self, calls: list[Call]) -> list[Call]:
        """Without those on other heads."""
        moved = self._search.moved
        return calls if all(moved) else list(itertools.compress(calls, moved))

    def _correct(self, trainer: Trainer) -> None:
        if self._is_due:
            self._is_due = False
            if not self._is_ordered:
                self._is_ordered = any(from_all_ranks(trainer, self._replay.shows_order()))
            self._shift(from_all_ranks(trainer, self._own_samples(trainer)))

    def _own_samples(self, trainer: Trainer) -> _Samples | None:
        """This rank's, since the last correction; or those of the whole epoch, scored again."""
        # A batch's own order is not one of time, and must not look like drift.
        steps = [scattered(biases) for (biases,) in self._recent.batches]
        self._recent.clear()
        if self._is_ordered and (output := self._search.output):
            bias = output.bias.detach().flatten()
            replayed = map(self._own_calls, self._replay.run(trainer, self._loss))
            if again := [_biases(output, bias, calls) for calls in replayed if calls]:
                steps = [torch.cat(again)]
        if not steps:
            return None
        biases = torch.cat(steps).cpu()
        biases = biases[biases.isfinite().all(1)]
        return _Samples(biases, max(map(len, steps))) if len(biases) else None

    def _shift(self, ranks: list[_Samples]) -> None:
        if not ranks or not (output := self._search.output):
            return
        simultaneous = sum(each.simultaneous for each in ranks)
        limit = max(_LONGEST_WINDOW, simultaneous)
        biases = newest_of_ranks([each.biases for each in ranks], limit)
        if self._carried is not None and not self._is_ordered:
            biases = torch.cat([self._carried, biases])
        self._carried = biases[-_CARRIED:].clone()
        centre = recent_centre(biases, self.statistic, simultaneous)
        # Through `.data`, so that a checkpoint in mid-step does not spoil that step's graph.
        output.bias.data.copy_(centre.view_as(output.bias))

    def _no_output_layer(self) -> ValueError:
        where = "the model" if self.layer is None else f"layer={self.layer!r}"
        return ValueError(
            f"BiasCorrection found no output layer in {where} whose bias shifts the predictions. "
            "End the model with a layer that has a trainable bias and no activation after it, "
            "such as nn.Linear; or use MEELoss, which learns the offset itself"
        )


def _biases(output: OutputBias, bias: Tensor, calls: list[Call]) -> Tensor:
    """The bias that would have made each error 0, in calls that were made with `bias`."""
    return bias.addcdiv(_rows(output, [call.errors for call in calls]), output.slope, value=-1)


def _rows(output: OutputBias, tensors: list[Tensor]) -> Tensor:
    parts = [output.rows(each) for each in tensors]
    return thinned(parts[0] if len(parts) == 1 else torch.cat(parts), _LONGEST_WINDOW)
