"""Hearing what passes through a module in training, with no extra forward pass."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchitl._core.inputs import paired
from torchitl.lightning._packages import Callback, LightningModule, Trainer
from torchitl.lightning.callbacks._arguments import check_choice, find_loss, is_compiled
from torchitl.nn import CorrentropyLoss, ErrorEntropyLoss, MEELoss

_ERROR_LOSSES = (MEELoss, ErrorEntropyLoss, CorrentropyLoss)


class Call(NamedTuple):
    """One call of a loss."""

    errors: Tensor
    target: Tensor
    trains: bool  # whether a gradient can flow through it


def read_call(args: tuple, kwargs: dict) -> Call:
    named = (kwargs[name] for name in ("input", "target") if name in kwargs)
    given = (*args, *named)
    if len(given) < 2:
        raise TypeError("the callback needs a loss that is called as loss(input, target)")
    input, target = given[:2]
    if input.numel():  # a rank's share of a global batch may be empty
        input, target = paired(input=input, target=target)
    errors = target - input
    return Call(errors, target, errors.requires_grad)


def detached_call(args: tuple, kwargs: dict, output: Any) -> Call:
    errors, target, trains = read_call(args, kwargs)
    return Call(errors.detach(), target.detach(), trains)


class Tap:
    """A forward hook that keeps something of each call while it is open.

    It holds no Trainer, which `deepcopy` of the model would clone, and `torch.compile` traces it.
    """

    def __init__(self, keep: Callable[[tuple, dict, Any], Any]) -> None:
        self.keep, self.is_open = keep, False
        self.heard: list[Any] = []

    def __call__(self, module: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
        if self.is_open:
            self.heard.append(self.keep(args, kwargs, output))

    def close(self) -> list[Any]:
        heard, self.heard, self.is_open = self.heard, [], False
        return heard

    def __reduce__(self) -> tuple:
        """A copy of the model gets a closed tap, as nothing would ever empty an open one."""
        return Tap, (self.keep,)


@contextlib.contextmanager
def taps_paused(model: nn.Module) -> Iterator[None]:
    """For passes that are no part of the step that is under way."""
    hooks = (hook for module in model.modules() for hook in module._forward_hooks.values())
    taps = [hook for hook in hooks if isinstance(hook, Tap) and hook.is_open]
    for tap in taps:
        tap.is_open = False
    try:
        yield
    finally:
        for tap in taps:
            tap.is_open = True


class ListeningCallback(Callback):
    """Has hooks on the model during a fit, and removes them however the fit ends."""

    def __init__(self) -> None:
        self._cleanups: list[Callable[[], object]] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not in `setup`, which runs before the LightningModule's own may have built its layers.
        if is_compiled(pl_module):
            torch.compiler.reset()  # graphs that were compiled earlier would skip new hooks

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._release()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._release()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()  # a Tuner leaves the fit without `on_fit_end`

    def _tap(self, module: nn.Module, keep: Callable[[tuple, dict, Any], Any]) -> Tap:
        tap = Tap(keep)
        self._cleanups += [module.register_forward_hook(tap, with_kwargs=True).remove, tap.close]
        return tap

    def _release(self) -> None:
        while self._cleanups:
            self._cleanups.pop()()


class ErrorCallback(ListeningCallback):
    """Hears the errors of each training batch, from the arguments of the loss."""

    def __init__(self, loss: str | nn.Module | None) -> None:
        super().__init__()
        check_choice("loss", loss)
        self.loss = loss

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._loss = find_loss(pl_module, self.loss, _ERROR_LOSSES, type(self).__name__)
        self._calls = self._tap(self._loss, detached_call)
        self._evaluated: list[Call] = []
        self._has_listened = self._has_heard = False

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._calls.is_open = self._has_listened = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        later = self._calls.close()
        calls, self._evaluated = self._evaluated or later, []
        self._has_heard = self._has_heard or bool(calls)
        # Beside the calls that train there may be others, such as a baseline for the log.
        chosen = [call for call in calls if call.trains] or calls
        chosen = [call for call in chosen if call.errors.numel()]
        if chosen:
            self._hear(chosen)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if not pl_module.automatic_optimization:
            return
        # Of the many evaluations in a step of L-BFGS, only the last is kept.
        self._evaluated, self._calls.heard = self._calls.heard, []
        # A loss that was named may well come into play later.
        if self.loss is None and not self._has_heard and not self._evaluated:
            raise ValueError(f"{self._silence()}. If it is called only later, name it with loss=")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_listened and not self._has_heard:
            warnings.warn(self._silence(), stacklevel=1)

    def _hear(self, calls: list[Call]) -> None:
        """Takes the calls of the loss in one step."""
        raise NotImplementedError

    def _silence(self) -> str:
        return (
            f"{type(self).__name__} listens to a {type(self._loss).__name__} that training_step "
            "did not call; call it as loss(prediction, target), and not through .forward"
        )
