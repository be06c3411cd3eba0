"""Each output's errors in ascending order, in one launch.

Counting ranks is quadratic, but less work than the kernel sum that follows it, and it takes the
place of a subtraction, a transpose, a sort and a gather.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels.operations.mee import MEE
from torchitl.kernels.triton.launch import blocks, launch, own_rows

_ROWS, _COLUMNS = 32, 128


class Ordered(NamedTuple):
    errors: Tensor  # (K, N, 1); 0 where the weight is 0
    weights: Tensor | None  # (K, N)
    places: Tensor  # (K, N): each error's index in the flattened input


def ordered_errors(arguments: MEE, dtype: torch.dtype) -> Ordered:
    input, target, weights, axis = *arguments[:3], arguments.output_dim
    outputs = 1 if axis is None else input.shape[axis]
    inner = 1 if axis is None else math.prod(input.shape[axis + 1 :])
    count = input.numel() // outputs
    found = Ordered(
        input.new_empty((outputs, count, 1), dtype=dtype),
        None if weights is None else input.new_empty((outputs, count), dtype=dtype),
        input.new_empty((outputs, count), dtype=torch.int32),
    )
    launch(
        _sort_by_ranks, (outputs * blocks(count, _ROWS),),
        input.contiguous(), target.contiguous(), None if weights is None else weights.contiguous(),
        *found, outputs, count, inner, ROWS=_ROWS, COLUMNS=_COLUMNS,
    )  # fmt: skip
    return found


@triton.jit
def _errors(
    input: tl.tensor, target: tl.tensor, weights: tl.tensor, places: tl.tensor, valid: tl.tensor
) -> tl.tuple:
    """The errors, and integers in the same order, among which NaN has a place too."""
    errors = tl.load(target + places, valid, 0.0) - tl.load(input + places, valid, 0.0)
    if weights is not None:
        errors = tl.where(tl.load(weights + places, valid, 0.0) != 0, errors, 0.0)
    WIDTH: tl.constexpr = errors.dtype.primitive_bitwidth
    bits = errors.to(tl.int64 if WIDTH == 64 else tl.int32, bitcast=True)
    return errors, tl.where(bits < 0, bits ^ ((1 << (WIDTH - 1)) - 1), bits)


@triton.jit(do_not_specialize=["outputs", "count"])
def _sort_by_ranks(
    input: tl.tensor,
    target: tl.tensor,
    weights: tl.tensor,
    ordered: tl.tensor,
    ordered_weights: tl.tensor,
    ordered_places: tl.tensor,
    outputs: tl.tensor,
    count: tl.tensor,
    inner: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    which, rows = own_rows(count, ROWS)
    output = which.to(tl.int32)
    places = (rows // inner * outputs + output) * inner + rows % inner
    errors, keys = _errors(input, target, weights, places, rows < count)
    earlier = tl.full((ROWS, COLUMNS), 0, tl.int32)
    for start in range(0, count, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        theirs = (columns // inner * outputs + output) * inner + columns % inner
        others = _errors(input, target, weights, theirs, columns < count)[1]
        ahead = tl.where(columns < rows[:, None], others <= keys[:, None], others < keys[:, None])
        earlier += (ahead & (columns < count)).to(tl.int32)
    at = which * count + tl.sum(earlier, 1)
    tl.store(ordered + at, errors, rows < count)
    tl.store(ordered_places + at, places, rows < count)
    if weights is not None:
        tl.store(ordered_weights + at, tl.load(weights + places, rows < count), rows < count)
