"""What a device, and the mode that torch is running in, allow."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl._core.private import constant_to_compiler, from_capsule, is_tracing, is_transformed

_HAVE_FLOAT64 = ("cpu", "cuda")
# Elsewhere a wait may cost far more: under XLA it cuts the graph.
_QUICK_TO_WAIT_FOR = ("cuda", "mps")


def device_kind(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else "gpu"


def is_modern_nvidia(device: torch.device) -> bool:
    """Whether it is an NVIDIA card from sm_80 on. ROCm also calls its devices "cuda"."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def widest_float(device: torch.device) -> torch.dtype:
    """float64 on the devices that are sure to have it."""
    return torch.float64 if device.type in _HAVE_FLOAT64 else torch.float32


@constant_to_compiler
def products_are_rounded() -> bool:
    """Whether torch may take float32 matrix products in TF32 or bfloat16."""
    settings = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return any(each.fp32_precision not in ("ieee", "none") for each in settings)


def without_autocast(factor: Tensor) -> contextlib.AbstractContextManager[object]:
    """A context in which a matrix product with this tensor keeps its dtype."""
    if factor.dtype == torch.float64 or factor.is_meta:  # autocast touches neither
        return contextlib.nullcontext()
    return torch.autocast(factor.device.type, enabled=False)


def can_read(tensor: Tensor) -> bool:
    """Whether Python may look at the values, at no cost."""
    return tensor.is_cpu and not is_tracing() and not is_transformed()


def to_numpy(tensor: Tensor) -> np.ndarray[Any, Any]:
    """A contiguous copy. `Tensor.numpy` would forbid the user to resize that tensor ever after."""
    return tensor.detach().clone(memory_format=torch.contiguous_format).numpy()


def numpy_view(tensor: Tensor) -> np.ndarray[Any, Any]:
    """As `to_numpy` without the copy, for use at once: a later resize may free its memory."""
    if type(tensor) is not Tensor or tensor.is_neg():  # their memory may not hold their values
        return to_numpy(tensor)
    return from_capsule(torch.to_dlpack(tensor)).numpy()


def can_synchronise(tensor: Tensor) -> bool:
    """Whether Python may wait for the values."""
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def can_hand_to_host(tensor: Tensor) -> bool:
    """Whether the values are on a device from which the CPU can fetch them in microseconds."""
    return tensor.device.type in _QUICK_TO_WAIT_FOR and can_synchronise(tensor)
