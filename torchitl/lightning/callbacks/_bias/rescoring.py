"""The present errors of an epoch's batches, for data that is not known to be shuffled.

There the latest errors do not stand for all, and the earlier ones came from other weights.
"""

import inspect
import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from torchitl.lightning._batches import loss_arguments
from torchitl.lightning._packages import PACKAGES, Trainer
from torchitl.lightning.callbacks._isolation import copied, isolated
from torchitl.lightning.callbacks._listening import ERROR_LOSSES, Call
from torchitl.lightning.callbacks._samples import Spread, has_fixed_order

Predict = Callable[[Any, Any], Sequence[Tensor]]

_MOST_BATCHES, _FEWEST_BATCHES, _MOST_BYTES = 256, 16, 2**27
_STEPS_BETWEEN_CHECKS = 256
_LOADER_SETTINGS = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")
_RESHAPING = re.compile("View|queeze|Reshape|Select|Slice|Expand|ToCopy|Clone")
_OTHER_STEP = (
    "BiasCorrection must predict again to centre data that is not known to be shuffled, but the "
    "loss is not given just forward(x) and y of an (x, y) batch. Pass predict=, a function from "
    "(pl_module, batch) to (prediction, target); or shuffled=True if the order is random"
)


class Rescoring:
    """Keeps copies of some of an epoch's batches, and passes them through the network again."""

    def __init__(self, trainer: Trainer, predict: Predict | None, batch: Any, index: int) -> None:
        self.predict, self.batches = predict, Spread[Any]()
        self.expected: Tensor | None = None  # the prediction, in a step that is to be checked
        self.unchecked_steps, self.has_weights = _STEPS_BETWEEN_CHECKS, False
        self.reached = 0  # how far into an epoch the kept batches go
        # A resumed run has seen none of the batches that trained its weights.
        is_complete = trainer.global_step > 0 and self._keep_from_loader(trainer)
        self.complete_epoch = trainer.current_epoch if is_complete else None
        if index and not is_complete and trainer.current_epoch + 1 >= (trainer.max_epochs or 0):
            raise ValueError(
                "BiasCorrection cannot read this loader's earlier batches, and no whole epoch "
                "follows. Resume from the end of an epoch, or pass shuffled=True to centre the "
                "latest errors"
            )
        if predict is not None and _is_built(trainer):
            self.run(trainer, [batch])  # a mistake in it shows before the first update

    def before_step(self, trainer: Trainer, batch: Any, index: int) -> None:
        is_wanted = trainer.current_epoch != self.complete_epoch and self.batches.wants(index)
        is_due = not self.predict and self.unchecked_steps >= _STEPS_BETWEEN_CHECKS
        is_checked = is_due and _is_built(trainer)
        self.unchecked_steps += 1
        self.reached = max(self.reached, index + 1)
        self.index = index if is_wanted else None
        self.batch: Any = copied(batch) if is_wanted or is_checked else None
        if trainer.is_last_batch:  # an earlier epoch may have been longer
            for later in [each for each in self.batches if each > index]:
                del self.batches[later]
        if is_checked:
            try:  # in training mode, and with the random numbers that the step will draw
                with isolated(trainer, evaluates=False):
                    self.expected = _forward(trainer.lightning_module, copied(batch)[0])
                    self.operations = _operations(self.expected)
                    self.expected = self.expected.detach()
            except Exception as error:
                raise ValueError(_OTHER_STEP) from error

    def check(self, call: Call) -> None:
        """Refuses a step whose errors are not those of the forward pass."""
        if (expected := self.expected) is None:
            return
        self.has_weights = call.weights is not None
        try:
            own = Call.of(*loss_arguments(lambda _: expected, self.batch[: 2 + self.has_weights]))
        except (TypeError, ValueError) as error:
            raise ValueError(_OTHER_STEP) from error
        # The values do not show a mask that hides nothing yet, or a branch that starts at 0.
        further = _operations(call.errors) - self.operations - Counter(["SubBackward0"])
        noise = torch.finfo(expected.dtype).eps ** 0.5 * float(expected.nan_to_num().abs().max())
        agrees = _close(own.errors, call.errors, noise) and _close(own.weights, call.weights)
        if further or not agrees:
            raise ValueError(_OTHER_STEP)
        self.unchecked_steps = 0

    def after_step(self, calls: list[Call]) -> None:
        self.expected = None
        if calls and self.index is not None:
            if not self.predict and calls[0].errors.numel() != self.batch[1].numel():
                raise ValueError(_OTHER_STEP)
            self._keep(self.index, self.batch)

    def of_epoch(self, trainer: Trainer) -> list[Call]:
        """Within the first epoch, the batches that have passed do not stand for the others."""
        if self.reached < trainer.num_training_batches and has_fixed_order(trainer):
            self._keep_from_loader(trainer)
        return self.run(trainer, list(self.batches.values()))

    def run(self, trainer: Trainer, batches: Sequence[Any]) -> list[Call]:
        def forward(pl_module: Any, batch: Any) -> Sequence[Tensor]:
            return loss_arguments(lambda x: _forward(pl_module, x), batch[: 2 + self.has_weights])

        with isolated(trainer):
            predict, pl_module = self.predict or forward, trainer.lightning_module
            return [Call.of(*predict(pl_module, copied(batch))) for batch in batches]

    def _keep(self, index: int, batch: Any) -> None:
        sizes: list[int] = []
        apply_to_collection(batch, Tensor, lambda t: sizes.append(t.nbytes), allow_frozen=True)
        room = max(_MOST_BYTES // max(sum(sizes), 1), _FEWEST_BATCHES)
        self.batches.add(index, batch, min(room, _MOST_BATCHES))

    def _keep_from_loader(self, trainer: Trainer) -> bool:
        """Whether it can give its batches out of turn. A second iterator could upset the first."""
        loader = trainer.train_dataloader
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return False
        kind = "sampler" if loader.batch_sampler is None else "batch_sampler"
        keys, count = Spread[Any](), int(trainer.num_training_batches)
        with isolated(trainer):
            for index, key in enumerate(itertools.islice(getattr(loader, kind), count)):
                if keys.wants(index):
                    keys.add(index, key, _MOST_BATCHES)
            unseen = [each for each in keys if each >= self.reached and self.batches.wants(each)]
            # With workers of its own, as a dataset may open its files in them.
            settings = {name: getattr(loader, name) for name in _LOADER_SETTINGS}
            settings |= {kind: [keys[index] for index in unseen]}
            reader = DataLoader(loader.dataset, None if kind == "sampler" else 1, **settings)
            for index, batch in zip(unseen, reader, strict=True):
                if self.batches.wants(index):
                    batch = trainer.precision_plugin.convert_input(batch)
                    batch = trainer.lightning_module._on_before_batch_transfer(batch)
                    self._keep(index, trainer.strategy.batch_to_device(batch))
        self.reached = count
        return True


def _is_built(trainer: Trainer) -> bool:
    """Lazy layers are left for the first step to build."""
    return not any(map(nn.parameter.is_lazy, trainer.lightning_module.parameters()))


def _forward(pl_module: Any, x: Any) -> Tensor:
    """Through the LightningModule, or if that has no `forward`, through its only network."""
    network: nn.Module = pl_module
    inherited = [package.LightningModule.forward for package in PACKAGES]
    if getattr(inspect.unwrap(pl_module.forward), "__func__", None) in inherited:
        children = (each for each in pl_module.children() if not isinstance(each, ERROR_LOSSES))
        (network,) = (each for each in children if list(each.parameters()))
    return network(x.to(pl_module.dtype) if torch.is_tensor(x) and x.is_floating_point() else x)


def _operations(result: Tensor) -> Counter[str]:
    """The nodes of its autograd graph, apart from those that change only the shape or dtype."""
    nodes, unseen = set(), [result.grad_fn]
    while unseen:
        if (node := unseen.pop()) is not None and node not in nodes:
            nodes.add(node)
            unseen += [source for source, _ in node.next_functions]
    return Counter(node.name() for node in nodes if not _RESHAPING.search(node.name()))


def _close(own: Tensor | None, given: Tensor | None, tolerance: float = 0) -> bool:
    """Whether they have the same elements, in any shape and dtype."""
    if own is None or given is None or own.numel() != given.numel():
        return own is given
    return own.flatten().to(given).allclose(given.flatten(), 1e-6, tolerance, equal_nan=True)
