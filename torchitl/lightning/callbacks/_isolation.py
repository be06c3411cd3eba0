"""Running a model during a fit, so that the fit does not notice."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor

from torchitl.lightning._packages import Trainer
from torchitl.lightning.callbacks._listening import EAGER, recorders_paused


def copied(tensors: Any) -> Any:
    """Any collection, with a clone of each tensor."""
    return apply_to_collection(tensors, Tensor, torch.clone, allow_frozen=True)


@contextlib.contextmanager
def isolated(trainer: Trainer, *, evaluates: bool = True) -> Iterator[None]:
    """In the step's precision, on copies of the modules' state and of the random generators'.

    If it `evaluates`, the modules are in evaluation mode and there are no gradients.
    """
    pl_module, device = trainer.lightning_module, trainer.lightning_module.device
    saved = [(module, module.training, vars(module).copy()) for module in pl_module.modules()]
    try:
        for module, training, attributes in saved:
            vars(module).update({name: _stand_in(name, own) for name, own in attributes.items()})
            module.training = training and not evaluates  # a user's `eval` may do more
        vars(pl_module)["log"] = lambda *args, **kwargs: None
        with (
            isolate_rng(include_cuda=False),  # Python's and NumPy's too
            torch.random.fork_rng(
                [] if device.type == "cpu" else [device], device_type=device.type
            ),
            recorders_paused(pl_module),
            EAGER,
            torch.set_grad_enabled(not evaluates),
            trainer.precision_plugin.train_step_context(),
        ):
            yield
    finally:
        for module, training, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)
            module.training = training  # TorchScript keeps it elsewhere


def _stand_in(name: str, value: Any) -> Any:
    """A copy of a module's attribute, if a forward pass could change it in place."""
    if type(value) is Tensor or (name == "_buffers" and isinstance(value, dict)):
        return copied(value)
    return value.copy() if type(value) in (list, dict, set, deque) else value
