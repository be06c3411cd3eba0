"""Scoring training batches again, for data that comes in an order of its own.

There the latest errors do not stand for all, and the earlier ones came from other weights.
"""

import contextlib
import dataclasses
import inspect
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor, nn

from torchitl.lightning._packages import Trainer
from torchitl.lightning.callbacks._bias.output_bias import EAGER
from torchitl.lightning.callbacks._listening import Call, detached_call, taps_paused
from torchitl.lightning.callbacks._samples import Spread

_MOST_BATCHES, _FEWEST_BATCHES, _MOST_BYTES = 256, 16, 2**27
# In standard errors. Independent normal samples exceed each about once in 100,000 times.
_TREND, _CORRELATION = 2.5, 4.4


@dataclasses.dataclass
class Step:
    batch: Any
    calls: int  # of the loss
    targets: Tensor  # (n, K)
    biases: Tensor  # (n, K), that would have made each error 0
    biases_before: Tensor | None = None  # an epoch earlier


class Replay:
    """Keeps some of an epoch's steps, and runs them again as far as the loss."""

    def __init__(self) -> None:
        self.steps = Spread[Step]()

    def add(self, index: int, step: Step) -> None:
        if index in self.steps:
            step.biases_before = self.steps[index].biases
            self.steps[index] = step
        else:
            size = _bytes([step.batch, step.targets]) + 2 * step.biases.nbytes
            room = max(_MOST_BYTES // size, _FEWEST_BATCHES)
            self.steps.add(index, step, min(room, _MOST_BATCHES))

    def shows_order(self) -> bool:
        """Whether the errors depend on their place in the epoch, and not through drift alone."""
        steps = list(self.steps.values())
        if len(steps) < 2:
            return False
        if _has_order(torch.cat([step.targets for step in steps])):
            return True
        # A strong signal can hide an order from that test. Unlike drift, it recurs in each epoch.
        pairs = [(s.biases, s.biases_before) for s in steps if s.biases_before is not None]
        if len(pairs) < 2 or not _has_order(torch.cat([step.biases for step in steps])):
            return False
        now, before = (
            torch.stack([rows.mean(0) for rows in epoch]) for epoch in zip(*pairs, strict=True)
        )
        return bool(((now - before).square().mean(0) < now.var(0)).any())

    def run(self, trainer: Trainer, loss: nn.Module) -> list[list[Call]]:
        """Each kept step's calls of the loss, with the weights as they are now; or none at all."""
        pl_module = trainer.lightning_module
        takes_index = len(inspect.signature(pl_module.training_step).parameters) > 1
        heard: list[list[Call]] = []

        def hear(loss: nn.Module, args: tuple, kwargs: dict) -> None:
            call = detached_call(args, kwargs, None)
            if call.trains and call.errors.numel():
                heard[-1].append(call)
            if len(heard[-1]) == step.calls:
                _leave_step()

        with _rehearsal(trainer), loss.register_forward_pre_hook(hear, with_kwargs=True):
            for index, step in self.steps.items():
                heard.append([])
                try:
                    pl_module.training_step(copied(step.batch), *[index] * takes_index)
                except _LeftStep:
                    pass
                except Exception as error:  # as in a model whose outputs depend on its mode
                    warnings.warn(
                        "BiasCorrection centres only the latest errors, though the data is in an "
                        f"order of its own: in evaluation mode, training_step raised {error!r}",
                        stacklevel=1,
                    )
                    return []
        return heard


def copied(batch: Any) -> Any:
    """A step may change its batch in place."""
    return apply_to_collection(batch, Tensor, torch.clone, allow_frozen=True)


def _bytes(batch: Any) -> int:
    sizes: list[int] = []
    apply_to_collection(batch, Tensor, lambda each: sizes.append(each.nbytes), allow_frozen=True)
    return sum(sizes)


def _has_order(rows: Tensor) -> bool:
    """Whether a column has a trend, or neighbours that are alike."""
    rows = rows.nan_to_num(0, 0, 0)
    scores, root = (rows - rows.mean(0)) / rows.std(0), math.sqrt(len(rows))
    trend = scores.cumsum(0).abs().amax(0) / root
    correlation = (scores[1:] * scores[:-1]).sum(0).abs() / root
    return bool(((trend > _TREND) | (correlation > _CORRELATION)).any())


class _LeftStep(BaseException):  # so that a step's own `except Exception` lets it pass
    """Ends a step once its errors are known, before it updates weights or metrics."""


def _leave_step(*args: Any, **kwargs: Any) -> None:
    raise _LeftStep


@contextlib.contextmanager
def _rehearsal(trainer: Trainer) -> Iterator[None]:
    """Evaluation mode with no logging. Attributes and random numbers are put back afterwards."""
    pl_module = trainer.lightning_module
    saved = [(module, module.training, vars(module).copy()) for module in pl_module.modules()]
    device, precision = pl_module.device, trainer.precision_plugin
    devices = [] if device.type == "cpu" else [device]
    device_random = torch.random.fork_rng(devices, device_type=device.type)
    host_random = isolate_rng(include_cuda=False)  # Python's and NumPy's too
    try:
        for module in pl_module.modules():
            module.training = False  # a user's `eval` may do more than can be put back
        vars(pl_module).update(log=lambda *args, **kwargs: None, manual_backward=_leave_step)
        with (
            host_random,
            device_random,
            taps_paused(pl_module),
            EAGER,
            torch.enable_grad(),  # gradients tell the calls that train from the others
            precision.train_step_context(),
        ):
            yield
    finally:
        for module, training, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)
            module.training = training  # TorchScript keeps it elsewhere
