"""What a device, and the mode that torch is running in, allow."""

import contextlib

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchitl._core import thresholds

_HAVE_FLOAT64 = ("cpu", "cuda")


def device_kind(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else "gpu"


def widest_float(device: torch.device) -> torch.dtype:
    """float64 on the devices that are sure to have it."""
    return torch.float64 if device.type in _HAVE_FLOAT64 else torch.float32


def without_autocast(factor: Tensor) -> contextlib.AbstractContextManager[object]:
    """A context in which a matrix product with this tensor keeps its dtype."""
    if factor.dtype == torch.float64 or factor.is_meta:  # autocast touches neither
        return contextlib.nullcontext()
    return torch.autocast(factor.device.type, enabled=False)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is active. They can follow only plain torch."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def can_read(tensor: Tensor) -> bool:
    """Whether Python may look at the values, at no cost."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and not is_transformed()


def can_synchronise(tensor: Tensor) -> bool:
    """Whether Python may wait for the values."""
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def is_worth_waiting(x: Tensor, partners: int) -> bool:
    """Whether a sum over these rows is long enough to choose its path by looking at the values."""
    return x.is_cpu or (x.numel() * partners > thresholds.NO_WAIT_ELEMENTS and can_synchronise(x))
