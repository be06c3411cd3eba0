"""The present errors of an epoch's batches, for data that is not known to be shuffled.

There the latest errors do not stand for all, and the earlier ones came from other weights.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from torchitl.lightning._batches import is_supervised, loss_arguments
from torchitl.lightning._packages import Trainer
from torchitl.lightning.callbacks._listening import EAGER, Call, Recorder, recorders_paused
from torchitl.lightning.callbacks._samples import Spread

Predict = Callable[[Any, Any], Sequence[Tensor]]

_MOST_BATCHES, _FEWEST_BATCHES, _MOST_BYTES = 256, 16, 2**27
_NO_NETWORK = (
    "BiasCorrection must predict again to centre data that is not known to be shuffled, but the "
    "loss is not given network(x) and y of an (x, y) batch. Pass predict=, a function from "
    "(pl_module, batch) to (prediction, target); or shuffled=True if the order is random"
)


class Rescoring:
    """Keeps copies of some of an epoch's batches, and passes them through the network again."""

    def __init__(self, trainer: Trainer, predict: Predict | None, batch: Any, index: int) -> None:
        self.predict, self.batches = predict, Spread[Any]()
        self.network: nn.Module | None = None
        # A resumed run has seen none of the batches that trained its weights.
        is_complete = trainer.global_step > 0 and self._keep_from_loader(trainer)
        self.complete_epoch = trainer.current_epoch if is_complete else None
        if index and not is_complete and trainer.current_epoch + 1 >= (trainer.max_epochs or 0):
            raise ValueError(
                "BiasCorrection cannot read this loader's earlier batches, and no whole epoch "
                "follows. Resume from the end of an epoch, or pass shuffled=True to centre the "
                "latest errors"
            )
        if predict is not None:
            self.run(trainer, [batch])  # a mistake in it shows before the first update

    def before_step(self, trainer: Trainer, batch: Any, index: int) -> None:
        is_wanted = trainer.current_epoch != self.complete_epoch and self.batches.wants(index)
        self.index = index if is_wanted else None
        if trainer.is_last_batch:  # an earlier epoch may have been longer
            for later in [each for each in self.batches if each > index]:
                del self.batches[later]
        self.batch: Any = _copied(batch) if is_wanted or self.lacks_network else None

    def after_step(self, calls: list[Call]) -> None:
        if calls and self.index is not None:
            # A step may mask or clip its targets in some batches only.
            if self.predict is None and not all(
                _same(self.batch[1], call.target) for call in calls
            ):
                raise ValueError(_NO_NETWORK)
            self._keep(self.index, self.batch)

    @property
    def lacks_network(self) -> bool:
        return self.predict is None and self.network is None

    def watch(self, pl_module: nn.Module, batch: Any, hooks: contextlib.ExitStack) -> None:
        """Notes the output of each module that this step calls on the batch's x alone."""
        if not is_supervised(batch):
            raise ValueError(_NO_NETWORK)
        x, version = batch[0], getattr(batch[0], "_version", None)
        self.outputs: dict[nn.Module, Tensor] = {}

        def note(module: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
            takes_x = len(args) == 1 and args[0] is x and getattr(x, "_version", None) == version
            if takes_x and not kwargs and isinstance(output, Tensor):
                self.outputs[module] = output.detach().clone()

        hooks.callback(self.outputs.clear)
        for module in pl_module.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hook = Recorder(note, is_on=True)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))

    def find_network(self, call: Call) -> None:
        """The outermost of those modules that gives the very errors and weights of this call."""
        self.entries = 2 if call.weights is None else 3
        for module, output in reversed(self.outputs.items()):
            with contextlib.suppress(ValueError):  # of another shape
                own = Call.of(*loss_arguments(lambda _: output, self.batch[: self.entries]))  # noqa: B023
                if _same(own.errors, call.errors) and _same(own.weights, call.weights):
                    self.network = module
                    return
        raise ValueError(_NO_NETWORK)

    def run(self, trainer: Trainer, batches: Iterable[Any]) -> list[Call]:
        with _leaving_no_trace(trainer), trainer.precision_plugin.train_step_context():
            copies = map(_copied, batches)
            if self.predict is not None:
                return [Call.of(*self.predict(trainer.lightning_module, each)) for each in copies]
            assert self.network is not None
            return [Call.of(*loss_arguments(self.network, each[: self.entries])) for each in copies]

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
        with _leaving_no_trace(trainer):
            data, is_batched = loader.dataset, loader.batch_sampler is not None
            keys: Any = loader.batch_sampler if is_batched else loader.sampler
            for index, key in enumerate(itertools.islice(keys, int(trainer.num_training_batches))):
                if self.batches.wants(index):
                    batch = loader.collate_fn([data[k] for k in key] if is_batched else data[key])
                    batch = trainer.precision_plugin.convert_input(batch)
                    batch = trainer.lightning_module._on_before_batch_transfer(batch)
                    self._keep(index, trainer.strategy.batch_to_device(batch))
        return True


def _copied(batch: Any) -> Any:
    """A step may change its batch in place."""
    return apply_to_collection(batch, Tensor, torch.clone, allow_frozen=True)


def _same(own: Tensor | None, given: Tensor | None) -> bool:
    if own is None or given is None or own.numel() != given.numel():
        return own is given
    return own.flatten().to(given).nan_to_num().equal(given.flatten().nan_to_num())


@contextlib.contextmanager
def _leaving_no_trace(trainer: Trainer) -> Iterator[None]:
    """Evaluation mode. The modules' attributes and the random numbers are put back afterwards."""
    pl_module, device = trainer.lightning_module, trainer.lightning_module.device
    saved = [(module, module.training, vars(module).copy()) for module in pl_module.modules()]
    devices = [] if device.type == "cpu" else [device]
    try:
        for module in pl_module.modules():
            module.training = False  # a user's `eval` may do more than can be put back
        with (
            isolate_rng(include_cuda=False),  # Python's and NumPy's too
            torch.random.fork_rng(devices, device_type=device.type),
            recorders_paused(pl_module),
            EAGER,
            torch.no_grad(),
        ):
            yield
    finally:
        for module, training, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)
            module.training = training  # TorchScript keeps it elsewhere
