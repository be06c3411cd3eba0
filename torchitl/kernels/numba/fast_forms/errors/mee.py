"""The MEE loss on the CPU: its arrays, its kernel sum, and the order of its steps."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch

from torchitl._core.devices import to_numpy
from torchitl._core.threads import split, thread_count, thread_map
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.numba.arrays import Array, Job, as_widths, of_sets
from torchitl.kernels.numba.fast_forms.errors import mee_formula as formula
from torchitl.kernels.numba.fast_forms.errors.rows import as_rows, put_rows
from torchitl.kernels.numba.fast_forms.errors.weights import sorted_with_weights, total_weight
from torchitl.kernels.numba.measures.widths import held_width
from torchitl.kernels.numba.moments import array_moments
from torchitl.kernels.numba.series.sorted_line import sorted_line_sums
from torchitl.kernels.operations import mee
from torchitl.kernels.pairs import Need

_LEAST_SPREAD = {4: mee.least_spread(torch.float32), 8: mee.least_spread(torch.float64)}
_ERRORS_PER_CHUNK = 2**16  # its arrays stay in the second cache
_NANOSECONDS_PER_ERROR = 6


class _Outputs(NamedTuple):
    """The arrays of some outputs. The last two are results."""

    errors: Array  # (output, outer, inner); their gradient, or their losses, take their place
    weights: Array | None
    sigmas: Array | float | None  # (output, 1), if each has its own
    losses: Array
    by_sigma: Array


def loss(arguments: mee.MEE, wanted: Wanted) -> Result | None:
    input, target, weights, sigma, _, _, axis, each_output = arguments
    size, shape = input.numel(), input.shape
    if size > mee.MAX_FUSED_ERRORS:
        return None
    count = 1 if axis is None else shape[axis]
    layout = (math.prod(shape[: axis or 0]), count, -1)
    errors, whole = (target - input).contiguous().numpy(force=True), float(size)
    masses = None
    if weights is not None:
        flat = to_numpy(weights).reshape(-1)
        masses, whole = flat.reshape(layout).transpose(1, 0, 2), total_weight(flat)
    grid, sigmas = errors.reshape(layout).transpose(1, 0, 2), sigma
    if type(sigma) is str:
        sigmas = held_width(sigma, as_rows(grid)[..., None])
        if sigmas is None:
            return None
    elif sigma is not None and not isinstance(sigma, float):
        sigmas = sigma.item() if sigma.numel() == 1 else as_widths(sigma, count)
    outputs = _Outputs(grid, masses, sigmas, np.empty(count), np.zeros(count))

    solve = _of_outputs if size < 2 * _ERRORS_PER_CHUNK else _in_chunks
    value = solve(outputs, whole, arguments, wanted)
    if each_output:
        return torch.from_numpy(outputs.losses.astype(errors.dtype)), None
    if type(arguments) is mee.MEEOfEach:
        return torch.from_numpy(errors), None
    by_sigma = None
    if "sigma" in wanted:
        slopes = outputs.by_sigma if sigma.numel() == count else np.array(outputs.by_sigma.sum())
        by_sigma = torch.from_numpy(slopes.astype(errors.dtype).reshape(sigma.shape))
    pullback = mee.pullback_of(torch.from_numpy(errors), wanted, by_sigma) if wanted else None
    return torch.scalar_tensor(value, dtype=input.dtype), pullback


def _in_chunks(outputs: _Outputs, whole: float, settings: mee.MEE, wanted: Wanted) -> float:
    count, size = len(outputs.errors), outputs.errors.size
    chunks = split(count, min(count, size // _ERRORS_PER_CHUNK))

    def of_chunks(some: slice) -> list[float]:
        return [_of_outputs(of_sets(outputs, at), whole, settings, wanted) for at in chunks[some]]

    threads = min(len(chunks), thread_count(size * _NANOSECONDS_PER_ERROR))
    return sum(itertools.chain(*thread_map(of_chunks, split(len(chunks), threads))))


def _of_outputs(outputs: _Outputs, whole: float, settings: mee.MEE, wanted: Wanted) -> float:
    """Write their results, and return their part of the mean. `whole` is all outputs' weight."""
    grid, weights, given_sigmas, losses, by_sigma = outputs
    count, least = len(grid), _LEAST_SPREAD[grid.itemsize]
    order = 2 if "sigma" in wanted else 1 if wanted else 0  # the highest moment that is needed
    errors = as_rows(grid)
    size = errors.shape[1]

    # Each output's part in the mean, and its s, m and σ.
    parts, bulk, sigmas = np.empty(count), np.empty((count, 2)), np.empty((count, 1))
    if weights is None:
        parts.fill(size / whole)
        ordered, shares, ordered_shares = errors.copy(), None, None
        ordered.sort()
        formula.find_bulk(ordered, settings.width, least, bulk, sigmas)
    else:
        shares = as_rows(weights)
        formula.normalise(errors, shares, whole, parts)
        ordered, ordered_shares = sorted_with_weights(errors, shares)
        formula.find_weighted_bulk(ordered, ordered_shares, settings.width, least, bulk, sigmas)
    if given_sigmas is not None:
        sigmas[...] = given_sigmas

    rest, is_exact = (bulk, sigmas, parts, settings.tail, least, losses, by_sigma), False
    if errors.itemsize == 4:
        slopes = np.empty((count, size if order else 0), np.float32)
        second = by_sigma if order == 2 else by_sigma[:0]
        totals = sorted_line_sums(errors, ordered, ordered_shares, sigmas, slopes, second)
        value, is_exact = formula.combine(errors, shares, totals, slopes, *rest)
    if not is_exact:
        errors = errors.astype(np.float64, copy=False)
        shares = None if shares is None else shares.astype(np.float64, copy=False)
        job = Job(errors[..., None], None, sigmas, shares)
        zeroth, first, second = array_moments(job, Need(order, rows=False, logs=False))[0]
        if order == 2:
            by_sigma[:] = _weighted_sums(second[..., 0], shares)
        slopes = first.reshape(count, -1)
        totals = _weighted_sums(zeroth, shares)
        value, _ = formula.combine(errors, shares, totals, slopes, *rest)
    if order:
        put_rows(slopes, grid)
    elif type(settings) is mee.MEEOfEach:
        sizes = np.empty(errors.shape, grid.dtype)
        formula.deal_out(errors, shares, losses, sizes)
        put_rows(sizes, grid)
    return value


def _weighted_sums(values: Array, shares: Array | None) -> Array:
    return values.sum(1) if shares is None else np.vecdot(values, shares)
