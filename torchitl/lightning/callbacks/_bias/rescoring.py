"""The present errors of an epoch's batches, for data that is not known to be shuffled.

There the latest errors do not stand for all, and the earlier ones came from other weights.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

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
    "loss is not given just y and module(x) of an (x, y) batch; a call of .forward does not count. "
    "Pass predict=, a function from (pl_module, batch) to (prediction, target); or shuffled=True "
    "if the order is random"
)


class _Network(NamedTuple):
    """A module that makes the predictions, and the form in which the step hands it x."""

    module: nn.Module
    dtype: torch.dtype | None  # None for x as it is
    shape: tuple[int, ...] | None  # of one sample
    has_weights: bool = False

    def __call__(self, x: Any) -> Tensor:
        x = x if self.dtype is None else x.to(self.dtype)
        return self.module(x if self.shape is None else x.reshape(len(x), *self.shape))

    def call(self, batch: Any, output: Tensor | None = None) -> Call:
        network = self if output is None else lambda _: output
        return Call.of(*loss_arguments(network, batch[: 2 + self.has_weights]))

    def explains(self, call: Call, batch: Any, output: Tensor) -> bool:
        """Whether that output gives the errors and the weights of this call of the loss."""
        try:
            own = self.call(batch, output)
        except ValueError:  # of another shape
            return False
        # Compiled code may skip the rounding of the output.
        rounding = torch.finfo(output.dtype).eps * float(output.nan_to_num().abs().max())
        return _close(own.errors, call.errors, rounding) and _close(own.weights, call.weights)


class Rescoring:
    """Keeps copies of some of an epoch's batches, and passes them through the network again."""

    def __init__(self, trainer: Trainer, predict: Predict | None, batch: Any, index: int) -> None:
        self.predict, self.batches = predict, Spread[Any]()
        self.network: _Network | None = None
        self.outputs, self.hooks = Recorder(_output), contextlib.ExitStack()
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
        self.outputs.is_on = is_wanted and self.network is not None

    def after_step(self, calls: list[Call]) -> None:
        is_checked, outputs = self.outputs.is_on, self.outputs.stop()
        if not calls or self.index is None:
            return
        # A step may mask its targets, or add to the prediction, in later batches only.
        for call in calls if is_checked else []:
            assert self.network is not None
            if not any(self.network.explains(call, self.batch, each) for each in outputs):
                raise ValueError(_NO_NETWORK)
        self._keep(self.index, self.batch)

    @property
    def lacks_network(self) -> bool:
        return self.predict is None and self.network is None

    def watch(self, pl_module: nn.Module, batch: Any, hooks: contextlib.ExitStack) -> None:
        """Notes the output of each module that this step calls on the batch's x alone."""
        if not is_supervised(batch):
            raise ValueError(_NO_NETWORK)
        self.candidates: list[tuple[_Network, Tensor]] = []
        x = self.batch[0]

        def note(module: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
            if (
                len(args) != 1
                or kwargs
                or not (isinstance(output, Tensor) and output.requires_grad)
            ):
                return
            (given,), network = args, _Network(module, None, None)
            if isinstance(x, Tensor) and isinstance(given, Tensor) and not given.requires_grad:
                if _close(x, given):
                    shape = None if given.shape == x.shape else tuple(given.shape[1:])
                    network = _Network(module, given.dtype, shape)
                    self.candidates.append((network, output.detach().clone()))
            elif given is batch[0]:
                self.candidates.append((network, output.detach().clone()))

        hooks.callback(self.candidates.clear)
        self.parameters = {each for each in pl_module.parameters() if each.requires_grad}
        for module in pl_module.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hook = Recorder(note, is_on=True)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))

    def find_network(self, call: Call) -> None:
        """The outermost of those modules that explains this call, with all that it trains."""
        for network, output in reversed(self.candidates):
            network = network._replace(has_weights=call.weights is not None)
            # Another branch may add 0 only until it has learned something.
            others = list(self.parameters - set(network.module.parameters()))
            if network.explains(call, self.batch, output) and not _reaches(others, call.errors):
                self.network = network
                self.hooks.close()
                hook = network.module.register_forward_hook(self.outputs, with_kwargs=True)
                self.hooks.enter_context(hook)
                return
        raise ValueError(_NO_NETWORK)

    def run(self, trainer: Trainer, batches: Iterable[Any]) -> list[Call]:
        with _leaving_no_trace(trainer), trainer.precision_plugin.train_step_context():
            copies = map(_copied, batches)
            if self.predict is not None:
                return [Call.of(*self.predict(trainer.lightning_module, each)) for each in copies]
            assert self.network is not None
            return [self.network.call(each) for each in copies]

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


def _output(module: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> Tensor:
    return output.detach().clone()


def _close(own: Tensor | None, given: Tensor | None, tolerance: float = 0) -> bool:
    """Whether they have the same elements, in any shape and dtype."""
    if own is None or given is None or own.numel() != given.numel():
        return own is given
    return own.flatten().to(given).allclose(given.flatten(), 0, tolerance, equal_nan=True)


def _reaches(parameters: list[nn.Parameter], errors: Tensor) -> bool:
    return bool(parameters) and any(
        gradient is not None
        for gradient in torch.autograd.grad(
            errors.sum(), parameters, retain_graph=True, allow_unused=True
        )
    )


def _stand_in(name: str, value: Any) -> Any:
    """A copy of a module's attribute, if a forward pass could change it in place."""
    if name == "_buffers" and isinstance(value, dict):
        return _copied(value)
    if type(value) is Tensor:
        return value.clone()
    return value.copy() if type(value) in (list, dict, set, deque) else value


@contextlib.contextmanager
def _leaving_no_trace(trainer: Trainer) -> Iterator[None]:
    """Evaluation mode, on copies of the modules' state and of the random generators'."""
    pl_module, device = trainer.lightning_module, trainer.lightning_module.device
    saved = [(module, module.training, vars(module).copy()) for module in pl_module.modules()]
    devices = [] if device.type == "cpu" else [device]
    try:
        for module, _, attributes in saved:
            vars(module).update({name: _stand_in(name, own) for name, own in attributes.items()})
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
