"""Recording what passes through a module in training, with no extra forward pass."""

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

ERROR_LOSSES = (MEELoss, ErrorEntropyLoss, CorrentropyLoss)

Keep = Callable[[nn.Module, tuple, dict, Any], Any]  # takes the arguments of a forward hook


class Call(NamedTuple):
    """One call of a loss. Its tensors have one shape."""

    errors: Tensor
    target: Tensor
    weights: Tensor | None
    trains: bool  # whether a gradient can flow through it

    @classmethod
    def of(cls, input: Tensor, target: Tensor, weights: Tensor | None = None) -> "Call":
        if input.numel():  # a rank's share of a global batch may be empty
            input, target = paired(input=input, target=target)
        errors = target - input
        if weights is not None:
            weights = weights.detach().to(errors.dtype, copy=True).expand_as(errors)
        return cls(errors, target.detach(), weights, errors.requires_grad)

    def all_weights(self) -> Tensor:
        return torch.ones_like(self.errors) if self.weights is None else self.weights


def read_call(loss: nn.Module, args: tuple, kwargs: dict) -> Call:
    given = (*args, *(kwargs[name] for name in ("input", "target") if name in kwargs))
    if len(given) < 2:
        raise TypeError("the callback needs a loss that is called as loss(input, target)")
    # The third argument of any other loss may mean something else.
    weights = args[2] if len(args) > 2 and isinstance(loss, ERROR_LOSSES) else kwargs.get("weights")
    return Call.of(given[0], given[1], weights)


def _detached_call(loss: nn.Module, args: tuple, kwargs: dict, output: Any) -> Call:
    errors, target, weights, trains = read_call(loss, args, kwargs)
    return Call(errors.detach(), target, weights, trains)


class Recorder:
    """A forward hook that keeps something of each call while it is on."""

    def __init__(self, keep: Keep | None = None, *, is_on: bool = False) -> None:
        self.keep, self.is_on = keep, is_on
        self.kept: list[Any] = []

    def __call__(self, module: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
        if self.is_on and self.keep is not None:
            self.kept.append(self.keep(module, args, kwargs, output))

    def stop(self) -> list[Any]:
        kept, self.kept, self.is_on = self.kept, [], False
        return kept

    def __reduce__(self) -> tuple:
        """In a copy of the model it keeps nothing, as no callback would empty it."""
        return Recorder, ()


@contextlib.contextmanager
def recorders_paused(model: nn.Module) -> Iterator[None]:
    """For passes that are no part of the step that is under way."""
    hooks = (hook for module in model.modules() for hook in module._forward_hooks.values())
    recorders = [hook for hook in hooks if isinstance(hook, Recorder) and hook.is_on]
    for recorder in recorders:
        recorder.is_on = False
    try:
        yield
    finally:
        for recorder in recorders:
            recorder.is_on = True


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


EAGER = _Eager()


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

    def _record(self, module: nn.Module, keep: Keep) -> Recorder:
        recorder = Recorder(keep)
        handle = module.register_forward_hook(recorder, with_kwargs=True)
        self._cleanups += [handle.remove, recorder.stop]
        return recorder

    def _release(self) -> None:
        while self._cleanups:
            self._cleanups.pop()()


class ErrorCallback(ListeningCallback):
    """Records the errors of each training batch, from the arguments of the loss."""

    def __init__(self, loss: str | nn.Module | None) -> None:
        super().__init__()
        check_choice("loss", loss)
        self.loss = loss

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._loss = find_loss(pl_module, self.loss, ERROR_LOSSES, type(self).__name__)
        if isinstance(self._loss, ERROR_LOSSES) and getattr(self._loss, "reduction", "") == "none":
            raise ValueError(
                f"{type(self).__name__} cannot see a mask that is applied after a loss with "
                "reduction='none'; reduce in the loss, and call it as loss(input, target, weights)"
            )
        self._calls = self._record(self._loss, _detached_call)
        self._evaluated: list[Call] = []
        self._has_listened = self._has_heard = False

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._calls.is_on = self._has_listened = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        later = self._calls.stop()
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
        self._evaluated, self._calls.kept = self._calls.kept, []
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
