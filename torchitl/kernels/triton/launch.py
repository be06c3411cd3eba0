"""Starting kernels, and sharing out the work among their programs."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from torchitl._core.devices import is_modern_nvidia

# Triton chooses between compiler and interpreter when a kernel is defined, which is on import.
INTERPRETED: bool = triton.knobs.runtime.interpret

LOG2_E = tl.constexpr(math.log2(math.e))  # the card's exponential has base 2
LEAST_EXPONENT = tl.constexpr(-1e30)  # in place of one that overflowed, so that 0 times it is 0

_DEFAULTS = {
    "enable_fp_fusion": True,  # Triton's own default is due to change
    "maxnreg": 255,  # left to itself, the assembler spills a little to fit one more warp
}


def check_device(device: torch.device) -> None:
    if device.type == "cuda" and not is_modern_nvidia(device):
        raise RuntimeError(
            "the triton back end takes NVIDIA cards from sm_80 on; "
            "use_backend('torch') works on every device"
        )
    if not (device.type == "cuda" or (device.type == "cpu" and INTERPRETED)):
        raise RuntimeError(
            "the triton back end takes CUDA tensors, or CPU tensors if TRITON_INTERPRET=1 is set "
            f"before Python starts, got one on {device}"
        )


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Run a kernel on the device of its first argument, which need not be the current one."""
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **_DEFAULTS | options)


def blocks(count: int, size: int) -> int:
    """As `triton.cdiv`, which takes over a microsecond a call."""
    return -(-count // size)


def power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


def column_span(columns: int, row_programs: int, wanted_programs: int, unit: int) -> int:
    """Columns per program, a multiple of `unit`. Where rows are few, programs share a row."""
    return unit * blocks(columns, unit * blocks(wanted_programs, row_programs))


@triton.jit
def own_rows(count: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """This program's set and rows, where grid axis 0 runs over the row blocks of all sets."""
    per_set = (count + ROWS - 1) // ROWS
    program = tl.program_id(0)
    return (program // per_set).to(tl.int64), program % per_set * ROWS + tl.arange(0, ROWS)
