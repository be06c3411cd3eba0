"""Small jobs that the CPU finishes sooner than a device could be handed their hundred operators."""

import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl._core.devices import can_hand_to_host
from torchitl.kernels.interface import FastForm, Result, Wanted, map_tensors, per_set_factor
from torchitl.kernels.operations.mee import MEE
from torchitl.kernels.operations.rms_width import RmsWidth
from torchitl.kernels.traced import OPERATIONS


def on_host_if_small(form: FastForm, arguments: MEE | RmsWidth, wanted: Wanted) -> Result | None:
    """`form`, or else the CPU's fast form, at the price of waiting for the device."""
    first = arguments[0]
    samples = first.numel() if isinstance(arguments, MEE) else first.shape[:-1].numel()
    small = samples <= thresholds.HOST_MAX_SAMPLES and first.numel() <= thresholds.HOST_MAX_ELEMENTS
    if not (small and can_hand_to_host(first)):
        return form(arguments, wanted)
    on_cpu = map_tensors(Tensor.cpu, arguments)
    result = OPERATIONS[type(arguments).__name__].compute(on_cpu, wanted, "auto")
    if result is None:
        return None
    value, pullback = result
    # Taken now, as the device is idle; the backward pass then need not wait for it again.
    slopes = pullback(torch.ones_like(value)) if wanted else {}
    slopes = {name: slopes[name].to(first) for name in wanted}

    def scaled(grad: Tensor) -> dict[str, Tensor]:
        return {name: each.mul_(per_set_factor(grad, each)) for name, each in slopes.items()}

    return value.to(first), scaled
