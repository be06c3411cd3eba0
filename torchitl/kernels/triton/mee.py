"""The MEE loss in a handful of launches. `functional.error` has the formula.

Where outputs are so long that the series beats all pairs, torch operations surround the sum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchitl._core import thresholds
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.operations import mee
from torchitl.kernels.torch import mee as in_torch
from torchitl.kernels.triton import mee_statistics as row
from torchitl.kernels.triton import registers, self_check
from torchitl.kernels.triton.job import Job
from torchitl.kernels.triton.launch import blocks, launch, own_rows
from torchitl.kernels.triton.mee_statistics import clip, read, shares_at, statistics
from torchitl.kernels.triton.moments import moments
from torchitl.kernels.triton.ranks import ordered_errors

_BLOCK = 1024
_MAX_TERMS_PER_PROGRAM = 2**15
_FLAT_KERNEL = tl.constexpr(mee.FLAT_KERNEL)


def loss(arguments: mee.MEE, wanted: Wanted) -> Result | None:
    """See `FastForm`."""
    input, axis = arguments.input, arguments.output_dim
    size = input.numel()
    count = size if axis is None else size // input.shape[axis]
    fits_series = count >= 2 * thresholds.LINE_MIN_PARTNERS["gpu"]
    if size > mee.MAX_FUSED_ERRORS or (
        fits_series and size * count >= thresholds.TRITON_SERIES_MIN_PAIRS
    ):
        return in_torch.loss(moments, arguments, wanted)

    sigma, width = None if arguments.sigma is None else 0.7, 1.5 if arguments.width > 1 else 0.3

    def case() -> mee.MEE:
        draw, shape = self_check.draws(input), (self_check.ROWS, 3)
        weights = None if arguments.weights is None else draw(*shape).relu()
        return mee.MEE(draw(*shape), draw(*shape) ** 3, weights, sigma, width, 0.4, 1)

    path = "MEE loss" if arguments.weights is None else "weighted MEE loss"
    self_check.prove_form(path, (sigma, width), input, _loss, case, ["input"])
    return _loss(arguments, wanted)


def _loss(arguments: mee.MEE, wanted: Wanted) -> Result:
    input, tail = arguments.input, arguments.tail
    # Under a wide kernel v is so near 1 that float32 would keep none of its digits.
    may_be_wide = arguments.sigma is not None or arguments.width > 1
    ordered = ordered_errors(arguments, torch.float64 if may_be_wide else input.dtype)
    errors, shares, places = ordered
    table, sigmas = statistics(ordered, arguments)
    job = Job(errors, errors, sigmas, shares, offsets=None, symmetric=True, leave_one_out=False)
    zeroth, first, _ = registers.register_sums(job, order=1 if wanted else 0)

    outputs, count = places.shape
    if zeroth.ndim > 2 and zeroth.numel() > outputs * _MAX_TERMS_PER_PROGRAM:
        zeroth = zeroth.sum(0)
    value = input.new_empty(outputs if arguments.each_output else ())
    needs_mean = outputs > 1 and not arguments.each_output
    launch(
        _finish_losses, (outputs,), zeroth, shares, table, sigmas, None if needs_mean else value,
        zeroth.numel() // places.numel(), count, tail, BLOCK=_BLOCK, num_warps=8,
    )  # fmt: skip
    whole_weight = table.new_empty(()) if needs_mean else table  # a single output's comes first
    if needs_mean:
        launch(_mean_of_losses, (1,), table, value, whole_weight, outputs, BLOCK=_BLOCK)

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        assert first is not None
        slopes = input.new_empty(input.shape)
        launch(
            _error_gradients, (outputs * blocks(count, 128),),
            errors, shares, places, first, table, whole_weight, grad, slopes,
            first.numel() // places.numel(), outputs, count, tail, BLOCK=128,
        )  # fmt: skip
        return {name: slopes if name == "input" else -slopes for name in wanted}

    return value, pullback


@triton.jit(do_not_specialize=["copies", "count"])
def _finish_losses(
    zeroth: tl.tensor,
    shares: tl.tensor,
    table: tl.tensor,
    sigmas: tl.tensor,
    losses: tl.tensor,
    copies: tl.tensor,
    count: tl.tensor,
    tail: tl.float64,
    BLOCK: tl.constexpr,
) -> None:
    output, outputs = tl.program_id(0), tl.num_programs(0).to(tl.int64)
    if shares is not None:
        shares += output * count
    terms = tl.full((BLOCK,), 0, tl.float64)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        for copy in range(copies):
            own = read(zeroth + (outputs * copy + output) * count, at, count)
            terms += own * shares_at(shares, at, count)
    table += output
    mass, size = tl.load(table + outputs * row.MASS), tl.load(table + outputs * row.SIZE)
    within, sigma = tl.load(table + outputs * row.WITHIN), tl.load(sigmas + output)
    potential, share = tl.sum(terms) / (mass * mass), 1 - tl.full((), tail, tl.float64)
    power = sigma * sigma * (1 / (potential * potential) - 1)
    power = tl.where(within < sigma * sigma * _FLAT_KERNEL, within, power)
    loss = (share * power / size + tl.load(table + outputs * row.REST)) / 2
    pull = 2 * share * sigma / (potential * potential * potential * mass)
    tl.store(table + outputs * row.ENTROPY_PULL, pull)
    tl.store(table + outputs * row.LOSS, loss)
    if losses is not None:
        tl.store(losses + output, loss)


@triton.jit(do_not_specialize=["outputs"])
def _mean_of_losses(
    table: tl.tensor,
    value: tl.tensor,
    whole_weight: tl.tensor,
    outputs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    totals, losses = tl.full((BLOCK,), 0, tl.float64), tl.full((BLOCK,), 0, tl.float64)
    for start in range(0, outputs, BLOCK):
        at = start + tl.arange(0, BLOCK)
        weights = read(table + outputs.to(tl.int64) * row.TOTAL_WEIGHT, at, outputs)
        totals += weights
        losses += weights * read(table + outputs.to(tl.int64) * row.LOSS, at, outputs)
    whole = tl.sum(totals)
    tl.store(whole_weight, whole)
    tl.store(value, tl.where(whole == 0, 0.0, tl.sum(losses) / whole))


@triton.jit(do_not_specialize=["copies", "outputs", "count"])
def _error_gradients(
    errors: tl.tensor,
    shares: tl.tensor,
    places: tl.tensor,
    first: tl.tensor,
    table: tl.tensor,
    whole_weight: tl.tensor,
    grad: tl.tensor,
    slopes: tl.tensor,
    copies: tl.tensor,
    outputs: tl.tensor,
    count: tl.tensor,
    tail: tl.float64,
    BLOCK: tl.constexpr,
) -> None:
    output, at = own_rows(count, BLOCK)
    table, stride = table + output, outputs.to(tl.int64)
    if shares is not None:
        shares += output * count
    moments = tl.full((BLOCK,), 0, tl.float64)
    for copy in range(copies):
        moments += read(first + (stride * copy + output) * count, at, count)
    centred = read(errors + output * count, at, count) - tl.load(table + stride * row.LOCATION)
    pull = moments * tl.load(table + stride * row.ENTROPY_PULL)
    pull += clip(centred, tl.load(table + stride * row.DELTA)) * tail
    pull += tl.load(table + stride * row.COMMON_PULL)
    whole = tl.load(whole_weight)
    part = tl.where(whole == 0, 0.0, tl.load(table + stride * row.TOTAL_WEIGHT) / whole)
    scale = tl.load(table + stride * row.MASS) * tl.load(table + stride * row.SIZE)
    slope = pull * shares_at(shares, at, count) * (-part / scale * tl.load(grad))
    tl.store(slopes + tl.load(places + output * count + at, at < count, 0), slope, at < count)
