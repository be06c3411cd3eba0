"""The near-linear path in one dimension, on the grid of `kernels.line`.

Most points crowd around a few nodes. So the sorted points are cut into equal runs, each run
spreads onto the blocks of nodes that it reaches, and the runs' shares are added in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels.quadrature import FINE
from torchitl.kernels.torch.series import Line, block_capacity, floor_share
from torchitl.kernels.triton.job import Job, Sums
from torchitl.kernels.triton.launch import blocks, launch, own_rows
from torchitl.kernels.triton.registers import register_sums

_RUN = 512  # points that one program spreads
_POINTS = 32  # points, or runs, in a tile
_ADDING_PROGRAMS = 1024

_WINDOW = tl.constexpr(FINE.window)  # nodes in a point's window, and in a block
_SPACING = tl.constexpr(FINE.spacing)
_NORMALISER = tl.constexpr(FINE.normaliser)
_ERROR = tl.constexpr(FINE.error)


def series_sums(job: Job, order: int, floors: Tensor | None) -> Sums:
    """The sums without offsets. Sets that are too scattered for a grid take all pairs.

    The other sets' `floors`, (B, N), become the least zeroth moments with a right logarithm.
    """
    line = Line.of(job.x, None if job.symmetric else job.y, job.sigma, job.weights)
    sets, points = line.nodes.shape
    capacity = block_capacity(points)
    scattered = line.nodes[:, -1] >= (capacity - 1) * FINE.window
    sums = register_sums(job, order, only=scattered).merged()

    # Block b is reached by the points from firsts[b] up to firsts[b + 2].
    edges = torch.arange(-1, capacity + 1, device=job.x.device) * FINE.window
    firsts = torch.searchsorted(line.nodes, edges.expand(sets, -1).contiguous(), out_int32=True)
    runs = blocks(points, _RUN)
    shares = line.places.new_empty((sets, 2 * runs + capacity, FINE.window))
    field = line.places.new_empty((sets, capacity, FINE.window))
    sizes = points, capacity, runs
    launch(
        _spread, (sets * runs,), line.nodes, line.places, line.weights, scattered, firsts, shares,
        *sizes, RUN=_RUN, POINTS=_POINTS,
    )  # fmt: skip
    launch(
        _add_shares, (sets, min(capacity, blocks(_ADDING_PROGRAMS, sets))),
        line.nodes, scattered, firsts, shares, field, *sizes, RUN=_RUN, RUNS=_POINTS,
    )  # fmt: skip
    launch(
        _gather, (sets * blocks(points, _POINTS),), *line[:4], scattered, field, *sums, floors,
        job.x.shape[1], points, capacity, job.total_weight,
        FLOOR_SHARE=floor_share(job.x.dtype), LEAVE_ONE_OUT=job.leave_one_out, POINTS=_POINTS,
    )  # fmt: skip
    return sums


@triton.jit
def _gaussians(places: tl.tensor, steps: tl.tensor) -> tl.tuple:
    """The distances u from points to the nodes at those steps of their windows, and exp(-2u²)."""
    distances = (places[:, None] - steps.to(tl.float64)) * _SPACING
    return distances, tl.exp(-2 * distances * distances)


@triton.jit
def _share(
    which: tl.tensor, run: tl.tensor, block: tl.tensor, capacity: tl.tensor, runs: tl.tensor
) -> tl.tensor:
    """Where a run's share of a block lies. Two runs that follow each other have at most two
    blocks in common, so no place is used twice."""
    return (which * (2 * runs + capacity) + 2 * run + block) * _WINDOW


@triton.jit(do_not_specialize=["points", "capacity", "runs"])
def _spread(
    nodes: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    scattered: tl.tensor,
    firsts: tl.tensor,
    shares: tl.tensor,
    points: tl.tensor,
    capacity: tl.tensor,
    runs: tl.tensor,
    RUN: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    which, run = (tl.program_id(0) // runs).to(tl.int64), tl.program_id(0) % runs
    if tl.load(scattered + which):
        return
    nodes += which * points
    firsts += which * (capacity + 2)
    begin, end = run * RUN, tl.minimum((run + 1) * RUN, points)
    across = tl.arange(0, _WINDOW)
    for block in range(tl.load(nodes + begin) // _WINDOW, tl.load(nodes + end - 1) // _WINDOW + 2):
        stop = tl.minimum(end, tl.load(firsts + block + 2))
        totals = tl.full((POINTS, _WINDOW), 0, tl.float64)
        for start in range(tl.maximum(begin, tl.load(firsts + block)), stop, POINTS):
            at = start + tl.arange(0, POINTS)
            valid = at < stop
            behind = (tl.load(nodes + at, valid, 0) - block * _WINDOW).to(tl.int32)
            steps = across[None, :] - behind[:, None]
            _, terms = _gaussians(tl.load(places + which * points + at, valid, 0.0), steps)
            if weights is not None:
                terms *= tl.load(weights + which * points + at, valid, 0.0)[:, None]
            totals += tl.where(valid[:, None] & (steps >= 0) & (steps < _WINDOW), terms, 0.0)
        tl.store(shares + _share(which, run, block, capacity, runs) + across, tl.sum(totals, 0))


@triton.jit(do_not_specialize=["points", "capacity", "runs"])
def _add_shares(
    nodes: tl.tensor,
    scattered: tl.tensor,
    firsts: tl.tensor,
    shares: tl.tensor,
    field: tl.tensor,
    points: tl.tensor,
    capacity: tl.tensor,
    runs: tl.tensor,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    which = tl.program_id(0).to(tl.int64)
    if tl.load(scattered + which):
        return
    firsts += which * (capacity + 2)
    used = (tl.load(nodes + (which + 1) * points - 1) // _WINDOW).to(tl.int32) + 2
    across = tl.arange(0, _WINDOW)
    for block in range(tl.program_id(1), used, tl.num_programs(1)):
        stop = (tl.load(firsts + block + 2) + RUN - 1) // RUN
        totals = tl.full((RUNS, _WINDOW), 0, tl.float64)
        for start in range(tl.load(firsts + block) // RUN, stop, RUNS):
            run = start + tl.arange(0, RUNS)[:, None]
            at = _share(which, run, block, capacity, runs) + across[None, :]
            totals += tl.load(shares + at, run < stop, 0.0)
        tl.store(field + (which * capacity + block) * _WINDOW + across, tl.sum(totals, 0))


@triton.jit(do_not_specialize=["count", "points", "capacity", "total_weight"])
def _gather(
    order: tl.tensor,
    nodes: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    scattered: tl.tensor,
    field: tl.tensor,
    zeroth: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    floors: tl.tensor,
    count: tl.tensor,
    points: tl.tensor,
    capacity: tl.tensor,
    total_weight: tl.tensor,
    FLOOR_SHARE: tl.constexpr,
    LEAVE_ONE_OUT: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    which, ranks = own_rows(points, POINTS)
    if tl.load(scattered + which):
        return
    at = which * points + ranks
    rows = tl.load(order + at, ranks < points, count)
    valid, results = rows < count, which * count + rows  # the other points are only columns
    steps = tl.arange(0, _WINDOW)[None, :]
    window = field + which * capacity * _WINDOW + tl.load(nodes + at, valid, 0)[:, None] + steps
    values = tl.load(window, valid[:, None], 0.0)
    distances, gaussians = _gaussians(tl.load(places + at, valid, 0.0), steps)
    terms = values * gaussians * _NORMALISER
    total = tl.sum(terms, 1)
    if first is not None:
        tl.store(first + results, 2 * tl.sum(terms * distances, 1), valid)
    if second is not None:
        tl.store(second + results, 4 * tl.sum(terms * distances * distances, 1) - total / 2, valid)
    if LEAVE_ONE_OUT:
        total -= 1.0 if weights is None else tl.load(weights + at, valid, 0.0)
    tl.store(zeroth + results, total, valid)
    if floors is not None:
        peaks = tl.max(values, 1) + total_weight.to(tl.float64) * _ERROR
        tl.store(floors + results, peaks * FLOOR_SHARE, valid)
