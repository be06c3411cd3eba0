"""Centring the errors of a model whose loss cannot see an offset."""

import contextlib
import itertools
import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from torchitl._order import quartile, sort_values
from torchitl.lightning._arguments import check_choice, find_module
from torchitl.lightning._listening import (
    ErrorCallback,
    Recent,
    errors_of_call,
    newest_of_ranks,
    scattered,
    thinned,
)
from torchitl.lightning._output_bias import OutputBias, OutputRecorder, has_bias
from torchitl.lightning._packages import PACKAGES, LightningModule, Trainer
from torchitl.lightning._ranks import from_all_ranks

_LONGEST_WINDOW = 4096
_SHORTEST_WINDOW = 64
_CARRIED = 128  # samples that outlive a correction, in case the next one comes a few samples later
_AGREEMENT = 1.5  # in standard errors
_WEIGHT_AVERAGING = tuple(
    getattr(package.callbacks, name)
    for package in PACKAGES
    for name in ("WeightAveraging", "StochasticWeightAveraging")
)


class _Eager:
    """Switches `torch.compile` off. Unlike `set_stance`, several users may leave in any order."""

    def __init__(self) -> None:
        self.users, self.stance = 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        if not self.users:
            self.stance.enter_context(torch.compiler.set_stance("force_eager"))
        self.users += 1

    def __exit__(self, *exception: object) -> None:
        self.users -= 1
        if not self.users:
            self.stance.close()


_EAGER = _Eager()


class BiasCorrection(ErrorCallback):
    """Shifts the output layer's bias so that the training errors are centred.

        bias ← bias + statistic(target - prediction)

    `ErrorEntropyLoss` needs this, as an entropy cannot see an offset. The shift is in place for
    every validation, in every checkpoint and in the final model. It costs no forward pass: it uses
    the errors of the latest steps of all ranks, as far back as the offset has not drifted.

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
        self._evidence = _Evidence(statistic)
        self._search: contextlib.ExitStack | None = None
        self._moved: list[bool] = []  # for each call of the loss in a step, whether by this bias
        self._is_due = False  # the same on all ranks, unlike what they have heard

    @property
    def state_key(self) -> str:
        names = [choice for choice in (self.layer, self.loss) if isinstance(choice, str)]
        return f"BiasCorrection{names or ''}"

    def state_dict(self) -> dict[str, Any]:
        carried = self._evidence.carried
        return {} if carried is None else {"recent": carried}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._evidence.carried = state_dict["recent"].cpu()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._evidence = _Evidence(self.statistic)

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
        self._candidates = [(name, layer) for name, layer in layers if has_bias(layer)]
        if not self._candidates:
            raise self._no_output_layer()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self._evidence.output is None:
            self._start_search()
        self._note_bias()

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        super().on_before_backward(trainer, pl_module, loss)
        if self._moved and not any(self._moved):
            raise self._no_output_layer()
        if pl_module.automatic_optimization:
            self._end_search()
            self._note_bias()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._end_search()
        self._is_due = True
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._correct(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._correct(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._correct(trainer) and (output := self._evidence.output):
            # Lightning has already collected both states.
            checkpoint["state_dict"][f"{output.name}.bias"] = output.bias.detach()
            checkpoint["callbacks"][self.state_key] = self.state_dict()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        super().on_exception(trainer, pl_module, exception)
        # The other ranks may be gone, and the device may be what failed.
        with contextlib.suppress(RuntimeError):
            self._evidence.apply([self._evidence.fresh()])

    def _note_bias(self) -> None:
        if output := self._evidence.output:
            self._bias_in_step = output.bias.detach().clone()

    def _hear(self, calls: list[Tensor]) -> None:
        if not all(self._moved):
            calls = list(itertools.compress(calls, self._moved))
        if calls and (output := self._evidence.output):
            parts = [output.rows(errors) for errors in calls]
            rows = parts[0] if len(parts) == 1 else torch.cat(parts)
            self._evidence.recent.add(thinned(rows, _LONGEST_WINDOW), self._bias_in_step)

    def _correct(self, trainer: Trainer) -> bool:
        was_due, self._is_due = self._is_due, False
        if was_due:
            self._evidence.apply(from_all_ranks(trainer, self._evidence.fresh()))
        return was_due

    def _start_search(self) -> None:
        self._end_search()
        recorder = OutputRecorder(self._candidates)
        self._moved = []

        def examine(loss: nn.Module, args: tuple, kwargs: dict, value: Any) -> None:
            errors = errors_of_call(args, kwargs)
            if errors.numel() and errors.requires_grad:
                found = recorder.find_bias(errors)
                self._moved.append(found is not None and found.acts_like(self._adopt(found)))

        search = self._search = contextlib.ExitStack()
        search.enter_context(_EAGER)  # a compiled graph has no layers
        search.enter_context(self._loss.register_forward_hook(examine, with_kwargs=True))
        for _, layer in self._candidates:
            search.enter_context(layer.register_forward_hook(recorder))

    def _adopt(self, found: OutputBias) -> OutputBias:
        """The bias to correct, which is the first one found."""
        output = self._evidence.output
        if output is None:
            output = self._evidence.output = found
            self._note_bias()
            self._cleanups.append(output.layer.register_state_dict_post_hook(self._evidence).remove)
        elif found.layer is not output.layer:
            raise ValueError(
                f"BiasCorrection found the output layers {output.name!r} and {found.name!r} "
                "behind one loss; give each its own callback, with layer=<name>"
            )
        return output

    def _end_search(self) -> None:
        if self._search is not None:
            self._search.close()
            self._search = None

    def _release(self) -> None:
        self._end_search()
        self._is_due = False
        super()._release()

    def _no_output_layer(self) -> ValueError:
        where = "the model" if self.layer is None else f"layer={self.layer!r}"
        return ValueError(
            f"BiasCorrection found no output layer in {where} whose bias shifts the predictions. "
            "End the model with a layer that has a trainable bias and no activation after it, "
            "such as nn.Linear; or use MEELoss, which learns the offset itself"
        )


class _Samples(NamedTuple):
    biases: Tensor  # (N, K), the newest last
    per_step: int  # the most that one step gave


class _Evidence:
    """For each recent sample, the bias that would have made its error 0.

    Unlike errors, these stay true when the bias changes. The object is also a `state_dict` hook
    of the layer, since no callback is told of a checkpoint that holds weights only.
    """

    def __init__(self, statistic: str) -> None:
        self.statistic = statistic
        self.output: OutputBias | None = None
        self.recent = Recent(_LONGEST_WINDOW)
        self.carried: Tensor | None = None

    def __call__(self, layer: nn.Module, state: dict, prefix: str, metadata: dict) -> None:
        if self.output and (samples := self._pooled([self.fresh()])) is not None:
            bias = self.output.bias
            state[f"{prefix}bias"] = _recent_centre(samples, self.statistic).to(bias).view_as(bias)

    def __reduce__(self) -> tuple:
        return _Evidence, (self.statistic,)  # a copy of the model goes its own way

    def fresh(self) -> _Samples | None:
        """This rank's samples since the last correction."""
        if self.output is None or not self.recent.batches:
            return None
        errors, biases = zip(*self.recent.batches, strict=True)
        counts = torch.tensor([len(rows) for rows in errors])
        before = torch.stack(biases).flatten(1).cpu().repeat_interleave(counts, 0)
        # A batch's own order is not one of time, and must not look like drift.
        rows = torch.cat([scattered(batch) for batch in errors])
        samples = before - (rows / self.output.slope).cpu()
        return _Samples(samples[samples.isfinite().all(1)], int(counts.max()))

    def apply(self, ranks: list[_Samples | None]) -> None:
        samples = self._pooled(ranks)
        self.recent.clear()
        if self.output and samples is not None:
            self.carried = samples.biases[-_CARRIED:].clone()
            # Through `.data`, so that a checkpoint in mid-step does not spoil that step's graph.
            bias = self.output.bias.data
            bias.copy_(_recent_centre(samples, self.statistic).view_as(bias))

    def _pooled(self, ranks: list[_Samples | None]) -> _Samples | None:
        heard = [samples for samples in ranks if samples is not None and len(samples.biases)]
        if not heard:
            return None
        fresh = newest_of_ranks([samples.biases for samples in heard], _LONGEST_WINDOW)
        biases = fresh if self.carried is None else torch.cat([self.carried, fresh])
        return _Samples(biases, sum(samples.per_step for samples in heard))


def _recent_centre(samples: _Samples, statistic: str) -> Tensor:
    """Each column's centre, over the longest window at the end that agrees with all shorter ones.

    A short window is noisy, and a long one lags while the other weights still move the offset.
    This is the rule of intersecting confidence intervals.
    """
    count = len(samples.biases)
    shortest = max(_SHORTEST_WINDOW, samples.per_step)  # nothing drifts within a step
    doublings = max(round(math.log2(count / shortest)), 0)
    sizes = [count >> halvings for halvings in range(doublings, -1, -1)]
    columns = samples.biases.T.contiguous()
    estimates = [_centre_and_error(columns[:, -size:], statistic) for size in sizes]
    centres, errors = (torch.cat(each, 1) for each in zip(*estimates, strict=True))
    low = (centres - _AGREEMENT * errors).cummax(1).values
    high = (centres + _AGREEMENT * errors).cummin(1).values
    longest = ((low <= high).sum(1, keepdim=True) - 1).clamp(min=0)
    return centres.gather(1, longest).squeeze(1)


def _centre_and_error(columns: Tensor, statistic: str) -> tuple[Tensor, Tensor]:
    """The statistic of each row and its standard error, (K, 1)."""
    root = math.sqrt(columns.shape[1])
    if statistic == "mean":
        std, mean = torch.std_mean(columns, 1, correction=0, keepdim=True)
        return mean, std / root
    ordered = sort_values(columns)
    # For normal data the median's standard error is 0.93 interquartile ranges over √n.
    return quartile(ordered, 2), (quartile(ordered, 3) - quartile(ordered, 1)) / root
