"""What all loss modules share."""

import torch
from torch import Tensor, nn

from torchitl.distributed.exchange import world_size
from torchitl.functional._sigma import Sigma, checked_sigma


class KernelLoss(nn.Module):
    """A loss with a bandwidth. A tensor `sigma` is a buffer, and an `nn.Parameter` is learned.

    With `global_batch`, a loss in training mode takes the samples of all `torch.distributed` ranks,
    and every rank must call it. In evaluation mode it never communicates.
    """

    __jit_ignored_attributes__ = ("sigma", "sigma_y", "reduction")  # TorchScript has no such types

    def __init_subclass__(cls) -> None:
        """Let a model that holds a loss be scripted, as TorchScript would compile the loss too."""
        super().__init_subclass__()
        if cls.__module__.startswith("torchitl.") and "forward" in vars(cls):
            torch.jit.unused(cls.forward)

    def __init__(self, global_batch: bool = False) -> None:
        super().__init__()
        if not isinstance(global_batch, bool):
            raise TypeError(f"global_batch must be True or False, got {global_batch!r}")
        self.global_batch = global_batch

    def _spans_ranks(self) -> bool:
        return self.global_batch and self.training and world_size() > 1

    def _register_width(self, name: str, sigma: Sigma | None, optional: bool = False) -> None:
        if sigma is not None or not optional:
            sigma = checked_sigma(name, sigma)  # type: ignore[arg-type]
        if isinstance(sigma, Tensor) and not isinstance(sigma, nn.Parameter):
            self.register_buffer(name, sigma)
        else:
            setattr(self, name, sigma)

    def extra_repr(self) -> str:
        settings = {**vars(self), **self._buffers, **self._parameters}
        return ", ".join(
            f"{name}={value.tolist() if isinstance(value, Tensor) else value!r}"
            for name, value in settings.items()
            if not name.startswith("_") and name != "training"
        )
