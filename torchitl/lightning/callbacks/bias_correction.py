"""Centring the errors of a model whose loss cannot see an offset."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchitl._core.inputs import check_flag
from torchitl.lightning._packages import LightningModule, Trainer
from torchitl.lightning.callbacks._arguments import NamedByModules, check_choice, find_module
from torchitl.lightning.callbacks._bias.centre import recent_centre
from torchitl.lightning.callbacks._bias.rescoring import Predict, Rescoring
from torchitl.lightning.callbacks._bias.search import OutputBias, Search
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


class BiasCorrection(ErrorCallback, NamedByModules):
    """Shifts the output layer's bias so that the training errors are centred.

        bias ← bias + statistic(target - prediction)

    `ErrorEntropyLoss` needs this, as an entropy cannot see an offset. The shift is in place for
    every validation, in every checkpoint and in the final model. If the loader shuffles, it comes
    from the errors of the latest steps of all ranks, which costs no forward pass. Otherwise up to
    256 of the epoch's batches pass through the network again, in evaluation mode.

    Args:
        layer: The output layer, or its name in `named_modules()`. By default it is found in the
            first forward pass. Its output may be reshaped, scaled or added to on the way to the
            loss. If no bias shifts the predictions, the fit stops before the first update. Heads
            that share a loss each need a callback that names their layer.
        statistic: "mean", or "median" for noise with outliers.
        loss: The module that is called as `loss(prediction, target)`, or its name. By default,
            the only torchitl loss on errors.
        predict: A function from `(pl_module, batch)` to the arguments of the loss. Unshuffled data
            needs it, unless the loss is given `forward(x)` and y of an `(x, y)` batch.
        shuffled: Says that the samples come in random order, where the loader does not show it.

    Example:
        >>> BiasCorrection("model.4", statistic="median").statistic
        'median'
    """

    _kind = "BiasCorrection"
    predict: Predict | None = None
    shuffled = False
    _needs_shift = False  # the same on all ranks, unlike what they have recorded

    def __init__(
        self,
        layer: str | nn.Module | None = None,
        statistic: Literal["mean", "median"] = "mean",
        *,
        loss: str | nn.Module | None = None,
        predict: Predict | None = None,
        shuffled: bool = False,
    ) -> None:
        super().__init__(loss)
        check_choice("layer", layer)
        check_flag("shuffled", shuffled)
        if statistic not in ("mean", "median"):
            raise ValueError(f"statistic must be 'mean' or 'median', got {statistic!r}")
        if predict is not None and not callable(predict):
            raise TypeError(f"predict must be a function of (pl_module, batch), got {predict!r}")
        self.layer, self.statistic = layer, statistic
        self.predict, self.shuffled = predict, shuffled
        self._carried: Tensor | None = None

    def state_dict(self) -> dict[str, Any]:
        return {} if self._carried is None else {"recent": self._carried}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._carried = state_dict["recent"].cpu()

    def setup(self, trainer: Trainer, pl_module: nn.Module, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self._carried = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        for other in trainer.callbacks:  # type: ignore[attr-defined]
            if hasattr(other, "_average_model"):
                raise ValueError(
                    f"BiasCorrection cannot centre the weights that {type(other).__name__} "
                    "averages, as it never sees their errors; use MEELoss, which learns the offset"
                )
        name, root = ("", pl_module)
        if self.layer is not None:
            name, root = find_module(pl_module, self.layer, "BiasCorrection's layer")  # type: ignore[assignment]
        self._search = Search(root.named_modules(prefix=name))
        if not self._search.names:
            raise self._no_output_layer()
        if self._carried is not None and self._carried.ndim == 2:  # 0.1.0 stored no weights
            self._carried = torch.stack([self._carried, torch.ones_like(self._carried)], -1)
        self._recent = Recent(_LONGEST_WINDOW)
        self._rescoring: Rescoring | None = None
        self._cleanups += [self._search.hooks.close, self._recent.clear]
        self._cleanups.append(_CentredSave.install(trainer).remove)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if not self._rescoring and (self.predict or not (self.shuffled or shuffles(trainer))):
            self._rescoring = Rescoring(trainer, self.predict, batch, batch_idx)
        if self._rescoring:
            self._rescoring.before_step(trainer, batch, batch_idx)
        if not self._search.output or (self._rescoring and self._rescoring.expected is not None):
            self._search.start(self._loss, self._on_found)
        self._note_bias()

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        super().on_before_backward(trainer, pl_module, loss)
        if self._search.moved and not any(self._search.moved):
            raise self._no_output_layer()
        if pl_module.automatic_optimization:
            self._search.hooks.close()
            self._note_bias()  # L-BFGS changes it between the evaluations of one step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._search.hooks.close()
        self._needs_shift = True
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._correct(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._correct(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # The other ranks may be gone, and the device or the network may be what failed.
        with contextlib.suppress(Exception):
            self._correct(trainer, alone=True)
        super().on_exception(trainer, pl_module, exception)

    def _choices(self) -> list[str | nn.Module | None]:
        return [self.layer, self.loss]

    def _release(self) -> None:
        self._needs_shift, self._rescoring = False, None
        super()._release()

    def _on_found(self, call: Call) -> None:
        self._note_bias()
        if self._rescoring:
            self._rescoring.check(call)

    def _note_bias(self) -> None:
        if (output := self._search.output) and not self._rescoring:
            self._bias_in_step = output.bias.detach().clone()

    def _hear(self, calls: list[Call]) -> None:
        moved = self._search.moved  # the others are calls on other heads
        calls = calls if all(moved) else list(itertools.compress(calls, moved))
        if self._rescoring:
            self._rescoring.after_step(calls)
        elif calls and (output := self._search.output):
            count = sum(call.errors.numel() for call in calls) // output.bias.numel()
            self._recent.add(output, self._bias_in_step, calls, count=count)

    def _correct(self, trainer: Trainer, alone: bool = False) -> None:
        if not self._needs_shift:
            return
        self._needs_shift, output = False, self._search.output
        # A batch's own order is not one of time, and must not look like drift.
        steps = [
            scattered(thinned(_samples(*step), _LONGEST_WINDOW)) for step in self._recent.batches
        ]
        self._recent.clear()
        if self._rescoring and self._rescoring.batches and output:
            calls = self._rescoring.of_epoch(trainer)
            steps = [_samples(output, output.bias.detach(), calls)]
        own = (torch.cat(steps).cpu(), max(map(len, steps))) if steps else None
        ranks = list(filter(None, [own])) if alone else from_all_ranks(trainer, own)
        if not ranks or not output:
            return
        simultaneous = sum(count for _, count in ranks)
        samples = newest_of_ranks([rows for rows, _ in ranks], max(_LONGEST_WINDOW, simultaneous))
        samples = samples.where(samples.isfinite().all(-1, keepdim=True), 0)
        if not self._rescoring:
            samples = samples if self._carried is None else torch.cat([self._carried, samples])
            self._carried = samples[-_CARRIED:].clone()
        centre = recent_centre(samples, self.statistic, simultaneous).view_as(output.bias)
        # Through `.data`, so that a checkpoint in mid-step does not spoil that step's graph.
        output.bias.data.copy_(centre.where(centre.isfinite(), output.bias.data.cpu()))

    def _no_output_layer(self) -> ValueError:
        where = "the model" if self.layer is None else f"layer={self.layer!r}"
        return ValueError(
            f"BiasCorrection found no output layer in {where} whose bias shifts the predictions. "
            "End the model with a layer that has a trainable bias and no activation after it, "
            "such as nn.Linear; or use MEELoss, which learns the offset itself"
        )


def _samples(output: OutputBias, bias: Tensor, calls: list[Call]) -> Tensor:
    """(N, K, 2): for each error the bias that would have made it 0, and its weight.

    Unlike the error, that outlasts a correction. `bias` is the one that the calls were made with.
    """

    def joined(parts: Iterable[Tensor]) -> Tensor:
        return torch.cat([thinned(output.rows(part), _LONGEST_WINDOW) for part in parts])

    biases = bias.flatten().addcdiv(joined(call.errors for call in calls), output.slope, value=-1)
    is_weighted = any(call.weights is not None for call in calls)
    weights = (
        joined(call.all_weights() for call in calls) if is_weighted else torch.ones_like(biases)
    )
    return torch.stack([biases, weights.to(biases)], -1)


class _CentredSave:
    """Stands in for `trainer.save_checkpoint`: a checkpoint of weights only calls no callback."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.save = trainer, trainer.save_checkpoint
        self.was_patched = "save_checkpoint" in vars(trainer)

    @classmethod
    def install(cls, trainer: Trainer) -> "_CentredSave":
        if not isinstance(trainer.save_checkpoint, cls):  # one serves all callbacks
            vars(trainer)["save_checkpoint"] = cls(trainer)
        return vars(trainer)["save_checkpoint"]

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, BiasCorrection):
                callback._correct(self.trainer)
        self.save(*args, **kwargs)

    def remove(self) -> None:
        if vars(self.trainer).get("save_checkpoint") is self:
            del self.trainer.save_checkpoint
            if self.was_patched:
                vars(self.trainer)["save_checkpoint"] = self.save
