"""What each layer keeps of the input, and what it knows of the target."""

import contextlib
import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchitl import functional
from torchitl._inputs import as_floats
from torchitl.functional._means import as_alpha
from torchitl.functional._sigma import Sigma, checked_sigma, resolve_sigma
from torchitl.lightning._arguments import as_count, find_module
from torchitl.lightning._figures import FigureSchedule
from torchitl.lightning._listening import ListeningCallback, Recent, thinned
from torchitl.lightning._packages import LightningModule, Trainer
from torchitl.lightning._ranks import from_all_ranks

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SCORES = ("entropy", "input_information", "target_information")
_CLASS_DISTANCE = 16.0  # in widths, where the kernel between two classes is 0


class _UnheardError(ValueError):
    """A step did not give one output per sample from every layer."""


class InformationPlane(ListeningCallback):
    """Logs each layer's entropy and its mutual information with input and target, per epoch.

        plane/<layer>/entropy              S(T)
        plane/<layer>/input_information    S(X) + S(T) - S(X, T)
        plane/<layer>/target_information   S(T) + S(Y) - S(T, Y)

    S is the `matrix_entropy` in nats, at most log `max_samples`, of the epoch's last training
    samples. Each sample is flattened, and a target of whole numbers is taken as class labels.
    `history` keeps the values for `plot.information_plane`, and TensorBoard gets that figure.

    Args:
        layers: Names in the LightningModule's `named_modules()`. Each one's output has the batch
            on its first axis. Of a tuple the first tensor counts, and of several calls the last.
        sigma: The kernel's width. A rule is applied to each variable in each epoch.
        alpha: The entropy's order.
        max_samples: How many samples to keep, from all ranks together. The time is cubic in it.
        input_key: The input is `batch[input_key]`.
        target_key: The target is `batch[target_key]`.
        figure_every_n_epochs: By default there is one figure, when training ends.
        prefix: Of the logged names.

    Example:
        >>> InformationPlane(["model.1", "model.3"]).history["model.1"]
        {'epoch': [], 'entropy': [], 'input_information': [], 'target_information': []}
    """

    def __init__(
        self,
        layers: Sequence[str],
        *,
        sigma: Sigma = "median",
        alpha: float = 1.0,
        max_samples: int = 128,
        input_key: int | str = 0,
        target_key: int | str = 1,
        figure_every_n_epochs: int | None = None,
        prefix: str = "plane",
    ) -> None:
        super().__init__()
        self.layers = list(dict.fromkeys([layers] if isinstance(layers, str) else layers))
        if not self.layers or not all(isinstance(name, str) for name in self.layers):
            raise ValueError(f"layers must be one or more names of submodules, got {layers!r}")
        self.sigma, self.alpha = checked_sigma("sigma", sigma), as_alpha(alpha)
        self.max_samples, self.prefix = as_count("max_samples", max_samples), prefix
        self.input_key, self.target_key = input_key, target_key
        self.history = self._empty_history()
        self._figures = FigureSchedule(f"{prefix}/paths", figure_every_n_epochs)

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
        self._recent = Recent(self._share)
        self._cleanups.append(self._recent.clear)
        self._batch: list[Tensor] = []
        self._has_heard = False
        self._taps = {
            name: self._tap(find_module(pl_module, name, "A layer of InformationPlane")[1], _output)
            for name in self.layers
        }

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        x = _entry(batch, "input_key", self.input_key)
        if len(x) and self._is_wanted(trainer, batch_idx, len(x)):
            y = _entry(batch, "target_key", self.target_key)
            self._batch = [x.detach().clone(), y.detach().clone()]
            for tap in self._taps.values():
                tap.is_open = True

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._batch and not self._has_heard and pl_module.automatic_optimization:
            self._variables()  # raises before the first update

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._batch:
            self._keep_batch(pl_module)
        if trainer.is_last_batch:  # a run that resumes from this step never ends this epoch
            self._extend_history(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._extend_history(trainer, pl_module)
        for name, values in self.history.items():
            if values["epoch"][-1:] == [trainer.current_epoch]:
                for key in _SCORES:
                    pl_module.log(f"{self.prefix}/{name}/{key}", values[key][-1], sync_dist=True)
        self._figures.on_epoch_end(trainer, self._draw)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._figures.on_train_end(trainer, self._draw)

    def _empty_history(self) -> dict[str, dict[str, list[float]]]:
        return {name: {key: [] for key in ("epoch", *_SCORES)} for name in self.layers}

    def _keep_batch(self, pl_module: LightningModule) -> None:
        try:
            self._recent.add(*(thinned(rows, self._share) for rows in self._variables()))
            self._has_heard = True
        except _UnheardError:
            # A step may be skipped, and so may a layer, as under stochastic depth.
            if not self._has_heard and not pl_module.automatic_optimization:
                raise
        self._batch = []
        for tap in self._taps.values():
            tap.close()

    @torch.no_grad()
    def _extend_history(self, trainer: Trainer, pl_module: LightningModule) -> None:
        own = [rows[-self._share :].cpu() for rows in _stacked(self._recent.batches)]
        self._recent.clear()
        pooled = _stacked(variables for variables in from_all_ranks(trainer, own) if variables)
        if not pooled:
            return
        x, y, *layers = (rows[: self.max_samples].to(pl_module.device) for rows in pooled)
        x = self._in_widths(x)
        y = self._in_widths(y) if y.is_floating_point() else _classes_far_apart(y)
        of_x, of_y = self._entropy(x), self._entropy(y)
        for values, outputs in zip(self.history.values(), layers, strict=True):
            t = self._in_widths(outputs)
            of_t = self._entropy(t)
            values["epoch"].append(trainer.current_epoch)
            values["entropy"].append(of_t)
            values["input_information"].append(of_x + of_t - self._entropy(x, t))
            values["target_information"].append(of_t + of_y - self._entropy(t, y))

    def _variables(self) -> list[Tensor]:
        """This step's input, target and layers, each (n, d)."""
        x, y = self._batch
        variables: dict[str, Any] = {"the input": x, "the target": y}
        for name, tap in self._taps.items():
            variables[f"layer {name!r}"] = tap.heard[-1] if tap.heard else None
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
        """The last batches of an epoch are copied; and the first, in case it is cut short."""
        left = trainer.num_training_batches - batch_idx
        if trainer.max_steps != -1:
            steps_left = trainer.max_steps - trainer.global_step - 1
            left = min(left, steps_left * trainer.accumulate_grad_batches + 1)
        is_stream = trainer.num_training_batches == math.inf
        # The very last batch may be small, so it is not counted on.
        is_late = (left - 2) * batch_size < self._share
        return is_late or is_stream or self._recent.count < self._share

    def _in_widths(self, samples: Tensor) -> Tensor:
        """Centred and in units of σ, so that a joint kernel is that of the concatenation."""
        (points,) = as_floats(samples)
        return (points - points[0]) / resolve_sigma("sigma", self.sigma, [points], [None])

    def _entropy(self, *variables: Tensor) -> float:
        return functional.matrix_entropy(torch.cat(variables, 1), 1.0, alpha=self.alpha).item()

    def _draw(self, ax: "Axes") -> None:
        from torchitl import plot

        plot.information_plane(self.history, ax=ax)


def _output(args: tuple, kwargs: dict, output: Any) -> Tensor | None:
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


def _classes_far_apart(labels: Tensor) -> Tensor:
    return labels.unique(dim=0, return_inverse=True)[1][:, None] * _CLASS_DISTANCE
