"""The quadratic entropy from its moments, in one launch for the value and one for the gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.operations.measures import LOG_2_ROOT_PI, QuadraticEntropy
from torchitl.kernels.pairs import Need, Pairs
from torchitl.kernels.triton import self_check
from torchitl.kernels.triton.job import Job, has_one_width, load_sigma
from torchitl.kernels.triton.launch import blocks, launch
from torchitl.kernels.triton.moments import job_sums

_BLOCK = 1024
_MAX_SAMPLES = 2**16  # whose sums one program adds up in good time
_LOG_2_ROOT_PI = tl.constexpr(LOG_2_ROOT_PI)


def entropy(arguments: QuadraticEntropy, wanted: Wanted) -> Result | None:
    """See `FastForm`."""
    x, sigma = arguments
    if not (x.numel() and has_one_width(sigma) and x.shape[-2] <= _MAX_SAMPLES):
        return None

    def case() -> QuadraticEntropy:
        return QuadraticEntropy(*self_check.points_and_width(x, sigma))

    variant = self_check.variant_of(x, sigma)
    self_check.prove_form("quadratic entropy", variant, x, _entropy, case, wanted)
    return _entropy(arguments, wanted)


def _entropy(arguments: QuadraticEntropy, wanted: Wanted) -> Result:
    x, sigma = arguments
    job = Job.of(Pairs(x, None, sigma))
    order = 2 if "sigma" in wanted else int("x" in wanted)
    zeroth, first, second = job_sums(job, Need(order, rows=False, logs=False))[0]
    sets, count, dimensions = job.x.shape
    value, slopes = x.new_empty(x.shape[:-2]), x.new_empty((sets, 2), dtype=torch.float64)
    launch(
        _finish_entropy, (sets,), zeroth, second, *job.sigma_arguments, value, slopes,
        count, dimensions, BLOCK=_BLOCK,
    )  # fmt: skip

    def pullback(grad: Tensor) -> dict[str, Tensor | None]:
        assert first is not None
        by_sigma = None if second is None else x.new_empty((*x.shape[:-2], 1, 1))
        size = count * dimensions
        launch(
            _scale_gradients, (sets * blocks(size, _BLOCK),),
            first, slopes, grad.contiguous(), by_sigma, size, BLOCK=_BLOCK,
        )  # fmt: skip
        gradients = {"x": first.view(x.shape), "sigma": by_sigma}
        return {name: gradients[name] for name in wanted}

    return value, pullback


@triton.jit(do_not_specialize=["count", "dimensions"])
def _finish_entropy(
    zeroth: tl.tensor,
    second: tl.tensor,
    sigma: tl.tensor,
    fixed_sigma: tl.float64,
    value: tl.tensor,
    slopes: tl.tensor,
    count: tl.tensor,
    dimensions: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The value, the factor from first moments to the gradient by x, and the gradient by σ."""
    which = tl.program_id(0).to(tl.int64)
    totals, spreads = tl.full((BLOCK,), 0, tl.float64), tl.full((BLOCK,), 0, tl.float64)
    for start in range(0, count, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        totals += tl.load(zeroth + which * count + rows, rows < count, 0.0)
        if second is not None:
            spreads += tl.load(second + which * count + rows, rows < count, 0.0)
    total, width = tl.sum(totals), load_sigma(sigma, fixed_sigma, which)
    normaliser = (tl.log(width) + _LOG_2_ROOT_PI) * dimensions
    tl.store(value + which, normaliser - tl.log(total / count / count))
    tl.store(slopes + 2 * which, 2 / (total * width))
    tl.store(slopes + 2 * which + 1, (dimensions - 2 * tl.sum(spreads) / total) / width)


@triton.jit
def _scale_gradients(
    first: tl.tensor,
    slopes: tl.tensor,
    grad: tl.tensor,
    by_sigma: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    per_set = tl.cdiv(size, BLOCK)
    which, block = (tl.program_id(0) // per_set).to(tl.int64), tl.program_id(0) % per_set
    at, scale = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.load(grad + which)
    factor = (tl.load(slopes + 2 * which) * scale).to(first.dtype.element_ty)
    first += which * size + at
    tl.store(first, tl.load(first, at < size) * factor, at < size)
    if by_sigma is not None:
        tl.store(by_sigma + which, tl.load(slopes + 2 * which + 1) * scale, block == 0)
