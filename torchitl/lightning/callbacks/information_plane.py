"""What each layer keeps of the input, and what it knows of the target."""

import contextlib
import copy
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchitl._core.inputs import as_alpha
from torchitl.functional._sigma import Sigma, checked_sigma
from torchitl.lightning._batches import is_supervised
from torchitl.lightning._packages import LightningModule, Trainer
from torchitl.lightning.callbacks._arguments import as_count, find_module
from torchitl.lightning.callbacks._figures import FigureSchedule
from torchitl.lightning.callbacks._handover import Handover
from torchitl.lightning.callbacks._layer_scores import LayerScores, layer_scores
from torchitl.lightning.callbacks._listening import ListeningCallback
from torchitl.lightning.callbacks._samples import Recent, Spread, from_all_ranks, shuffles, thinned
from torchitl.lightning.regressor import MEERegressor

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SPREAD_BATCHES = 32

History = dict[str, dict[str, list[float]]]


class _UnheardError(ValueError):
    """A step did not give one output per sample from every layer."""


class InformationPlane(ListeningCallback):
    """Logs each layer's entropy and its mutual information with input and target, per epoch.

        plane/<layer>/entropy              S(T)
        plane/<layer>/input_information    S(X) + S(T) - S(X, T)
        plane/<layer>/target_information   S(T) + S(Y) - S(T, Y)

    S is the `matrix_entropy` in nats, at most log `max_samples`, of the epoch's last training
    samples; or, unless the loader shuffles, of samples from all over the epoch. Each sample is
    flattened, and a target of whole numbers is taken as class labels.
    `history` keeps the values for `plot.information_plane`, and TensorBoard gets that figure.

    Args:
        layers: Names in the LightningModule's `named_modules()`. Each one's output has the batch
            on its first axis. Of a tuple the first tensor counts, and of several calls the last.
        sigma: The kernel's width. A rule is applied to each variable in each epoch.
        alpha: The entropy's order.
        max_samples: How many samples to keep, from all ranks together. The time is cubic in it.
        input_key: The input is `batch[input_key]`.
        target_key: The target is `batch[target_key]`.
        weight_key: The weights are `batch[weight_key]`; by default, an `MEERegressor`'s own. A
            sample is left out if one of its targets has weight 0 or is not finite.
        figure_every_n_epochs: By default there is one figure, when training ends.
        prefix: Of the logged names.

    Example:
        >>> InformationPlane(["model.1", "model.3"]).history["model.1"]
        {'epoch': [], 'entropy': [], 'input_information': [], 'target_information': []}
    """

    weight_key: int | str | None = None

    def __init__(
        self,
        layers: Sequence[str],
        *,
        sigma: Sigma = "robust_rms",
        alpha: float = 1.0,
        max_samples: int = 128,
        input_key: int | str = 0,
        target_key: int | str = 1,
        weight_key: int | str | None = None,
        figure_every_n_epochs: int | None = None,
        prefix: str = "plane",
    ) -> None:
        super().__init__()
        is_many = isinstance(layers, Iterable) and not isinstance(layers, str)
        self.layers: list[Any] = list(dict.fromkeys(layers if is_many else [layers]))
        if not self.layers or not all(isinstance(name, str) for name in self.layers):
            raise ValueError(f"layers must be one or more names of submodules, got {layers!r}")
        self.sigma, self.alpha = checked_sigma("sigma", sigma), as_alpha(alpha)
        self.max_samples, self.prefix = as_count("max_samples", max_samples), prefix
        self.input_key, self.target_key, self.weight_key = input_key, target_key, weight_key
        self._history, self._handover = self._empty_history(), Handover()
        self._figures = FigureSchedule(f"{prefix}/paths", figure_every_n_epochs)

    @property
    def history(self) -> History:
        """For each layer, the lists of "epoch" and of the three values."""
        if (sent := self._handover.take()) is not None:
            self._history = sent
        return self._history

    @history.setter
    def history(self, history: History) -> None:
        self._handover.clear()
        self._history = history

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_history": self.history}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "history" in state:  # a pickle of 0.1.0
            state |= {"_history": state.pop("history"), "_handover": Handover()}
        vars(self).update(state)

    @property
    def state_key(self) -> str:
        return f"InformationPlane{[self.prefix]}"

    def state_dict(self) -> dict[str, Any]:
        return {"history": copy.deepcopy(self.history)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        stored = state_dict["history"]
        self.history = {name: stored.get(name, new) for name, new in self._empty_history().items()}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.global_step == 0:
            self.history = self._empty_history()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._share = math.ceil(self.max_samples / trainer.world_size)
        self._recent, self._spread = Recent(self._share), Spread[list[Tensor]]()
        self._cleanups += [self._recent.clear, self._spread.clear]
        self._batch: list[Tensor] = []
        self._has_heard = False
        self._offered = self._usable = 1  # counts of samples
        self._recorders = {
            name: self._record(find_module(pl_module, name, "InformationPlane's layer")[1], _output)
            for name in self.layers
        }

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        x = _entry(batch, "input_key", self.input_key)
        if len(x) and self._is_wanted(trainer, batch_idx, len(x)):
            y = _entry(batch, "target_key", self.target_key)
            self._batch = [x.detach().clone(), y.detach().clone()]
            key = self.weight_key
            if key is None and isinstance(pl_module, MEERegressor) and is_supervised(batch):
                key = 2 if len(batch) == 3 else None
            self._is_weighted = None if key is None else _entry(batch, "weight_key", key) != 0
            for recorder in self._recorders.values():
                recorder.is_on = True

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._batch and not self._has_heard and pl_module.automatic_optimization:
            self._variables()  # raises before the first update

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._batch:
            self._keep_batch(trainer, pl_module, batch_idx)
        if trainer.is_last_batch:  # a run that resumes from this step never ends this epoch
            self._extend_history(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._extend_history(trainer, pl_module)
        for name, values in self.history.items():
            if values["epoch"][-1:] == [trainer.current_epoch]:
                for key in LayerScores._fields:
                    pl_module.log(f"{self.prefix}/{name}/{key}", values[key][-1], sync_dist=True)
        self._figures.on_epoch_end(trainer, self._draw)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_heard and self._usable == 1:
            warnings.warn("InformationPlane found no sample that has all its targets", stacklevel=1)
        self._figures.on_train_end(trainer, self._draw)
        self._handover.write(trainer, self._history)

    def _empty_history(self) -> History:
        return {name: {key: [] for key in ("epoch", *LayerScores._fields)} for name in self.layers}

    def _keep_batch(self, trainer: Trainer, pl_module: LightningModule, batch_idx: int) -> None:
        try:
            variables = self._variables()
        except _UnheardError:
            # A step may be skipped, and so may a layer, as under stochastic depth.
            if not self._has_heard and not pl_module.automatic_optimization:
                raise
        else:
            self._has_heard = True
            variables = self._with_targets(variables)
            if len(variables[0]) and shuffles(trainer):
                kept = [thinned(rows, self._share) for rows in variables]
                self._recent.add(*kept, count=len(kept[0]))
            elif len(variables[0]):
                limit = max(_SPREAD_BATCHES, math.ceil(self._share / len(variables[0])))
                self._spread.add(batch_idx, self._batch_share(variables), limit)
        self._batch = []
        for recorder in self._recorders.values():
            recorder.stop()

    def _with_targets(self, variables: list[Tensor]) -> list[Tensor]:
        is_usable = variables[1].isfinite().all(1)
        if self._is_weighted is not None:
            is_usable &= self._is_weighted.reshape(len(is_usable), -1).all(1)
        count = int(is_usable.sum())
        self._offered, self._usable = self._offered + len(is_usable), self._usable + count
        return variables if count == len(is_usable) else [rows[is_usable] for rows in variables]

    def _batch_share(self, variables: list[Tensor]) -> list[Tensor]:
        """Twice what each kept batch must give, as some may be small."""
        count = math.ceil(2 * self._share / max(len(self._spread), 1))
        return [thinned(rows, count) for rows in variables]

    def _own_samples(self) -> list[Tensor]:
        if not self._spread:
            return [rows[-self._share :] for rows in _stacked(self._recent.batches)]
        spread = _stacked(map(self._batch_share, self._spread.values()))
        return [thinned(rows, self._share) for rows in spread]

    @torch.no_grad()
    def _extend_history(self, trainer: Trainer, pl_module: LightningModule) -> None:
        own = [rows.cpu() for rows in self._own_samples()]
        self._recent.clear()
        self._spread.clear()
        pooled = _stacked(from_all_ranks(trainer, own or None))
        if not pooled:
            return
        x, y, *layers = (rows[: self.max_samples].to(pl_module.device) for rows in pooled)
        scores = layer_scores(x, y, layers, self.sigma, self.alpha)
        for values, new in zip(self.history.values(), scores, strict=True):
            for key, value in {"epoch": trainer.current_epoch, **new._asdict()}.items():
                values[key].append(value)

    def _variables(self) -> list[Tensor]:
        """This step's input, target and layers, each (n, d)."""
        x, y = self._batch
        variables: dict[str, Any] = {"the input": x, "the target": y}
        for name, recorder in self._recorders.items():
            variables[f"layer {name!r}"] = recorder.kept[-1] if recorder.kept else None
        for name, values in variables.items():
            if values is None:
                raise _UnheardError(
                    f"InformationPlane got no tensor from {name} in training_step; "
                    "name a module that is called there and returns one"
                )
            if values.shape[:1] != x.shape[:1] and len(x) > 1:  # one sample may have been squeezed
                raise _UnheardError(
                    f"InformationPlane needs the batch of {len(x)} on the first axis, "
                    f"but {name} has shape {tuple(values.shape)}"
                )
        return [values.reshape(len(x), -1) for values in variables.values()]

    def _is_wanted(self, trainer: Trainer, batch_idx: int, batch_size: int) -> bool:
        if not shuffles(trainer):
            return self._spread.wants(batch_idx)
        # The last batches of an epoch are copied; and the first, in case it is cut short.
        left = trainer.num_training_batches - batch_idx
        if trainer.max_steps != -1:
            steps_left = trainer.max_steps - trainer.global_step - 1
            left = min(left, steps_left * trainer.accumulate_grad_batches + 1)
        # The very last batch may be small, so it is not counted on.
        is_late = (left - 2) * batch_size * self._usable / self._offered < self._share
        return is_late or self._recent.count < self._share

    def _draw(self, ax: "Axes") -> None:
        from torchitl import plot

        if any(values["epoch"] for values in self.history.values()):
            plot.information_plane(self.history, ax=ax)


def _output(layer: nn.Module, args: tuple, kwargs: dict, output: Any) -> Tensor | None:
    """A copy, since the next layer may work in place."""
    while isinstance(output, (tuple, list, Mapping)) and output:
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    return output.detach().clone() if isinstance(output, Tensor) else None


def _entry(batch: Any, argument: str, key: int | str) -> Tensor:
    entry = None
    if not isinstance(batch, Tensor):
        with contextlib.suppress(LookupError, TypeError):
            entry = batch[key]
    if not isinstance(entry, Tensor) or not entry.ndim:
        keys = f" with the keys {list(batch)}" if isinstance(batch, Mapping) else ""
        raise ValueError(
            f"InformationPlane found no tensor of samples at batch[{key!r}], in a "
            f"{type(batch).__name__}{keys}; say where it is with {argument}="
        )
    return entry


def _stacked(batches: Iterable[Sequence[Tensor]]) -> list[Tensor]:
    """Each variable's rows from all batches. Those of shorter sequences are padded with 0."""
    stacked = []
    for parts in zip(*batches, strict=True):
        longest = max(rows.shape[1] for rows in parts)
        stacked.append(torch.cat([pad(rows, (0, longest - rows.shape[1])) for rows in parts]))
    return stacked
