"""The default width and its gradient in Triton. `operations.rms_width` has the reference.

Each round needs sums over all samples from the one before. So programs share the rows of a set,
and a stage leaves each program's part of those sums in that program's scratch memory, for all
programs of the next launch to add up. A small set takes one program, and so one launch.

Going back, round k hands round k - 1 the gradients by its variance, by its mean and by each
sample's squared distance: `by_variance`, `by_mean` and `by_square`.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.operations import rms_width as rule
from torchitl.kernels.triton import inliers, self_check
from torchitl.kernels.triton.job import with_one_batch_axis
from torchitl.kernels.triton.launch import blocks, launch, power_of_two_from

_TILE = 2048  # elements
_ONE_PROGRAM_MAX_ELEMENTS = 2**13
_MAX_PROGRAMS = tl.constexpr(64)  # per set

_LAST = tl.constexpr(rule.REWEIGHTINGS)  # the last round
_ROUNDS = tl.constexpr(rule.REWEIGHTINGS + 1)
_REACH, _RELATIVE_FLOOR = tl.constexpr(rule.REACH), tl.constexpr(rule.RELATIVE_FLOOR)

# A program's scratch memory has, for each round, these numbers, vectors and values per row.
_MASS_PART, _SCATTER_PART, _BY_VARIANCE_PART = map(tl.constexpr, range(3))
_MASS, _VARIANCE, _BY_VARIANCE, _NUMBERS = map(tl.constexpr, range(3, 7))
_SUM_PART, _BY_MEAN_PART, _MEAN, _BY_MEAN, _VECTORS = map(tl.constexpr, range(5))
_WEIGHT, _SQUARE, _BY_SQUARE, _ROW_VALUES = map(tl.constexpr, range(4))


def width(arguments: rule.RmsWidth, wanted: Wanted) -> Result | None:
    """See `FastForm`."""
    if "weights" in wanted or not arguments.points.numel():
        return None

    def case() -> rule.RmsWidth:
        draw = self_check.draws(arguments.points)
        points = draw(2, self_check.ROWS, self_check.case_dimensions(arguments.points)) ** 3
        weights = None if arguments.weights is None else draw(2, self_check.ROWS).softmax(1)
        return rule.RmsWidth(points, weights)

    small = inliers.fits_one_program(arguments.points)
    form = partial(_width, inliers.by_bisection if small else inliers.by_sorting)
    path = f"width of {'small' if small else 'large'} sets"
    variant = self_check.case_dimensions(arguments.points), arguments.weights is None
    self_check.prove_form(
        path, variant, arguments.points, lambda case, _: form(case, 3), case, wanted
    )
    count, dimensions = arguments.points.shape[-2:]
    if count * dimensions <= _ONE_PROGRAM_MAX_ELEMENTS:
        return form(arguments, 1)
    # Every program reads all programs' vectors, which must not outweigh its own rows.
    most = min(_MAX_PROGRAMS.value, math.isqrt(2 * count), blocks(count * dimensions, _TILE))
    return form(arguments, most)


def _width(
    find: Callable[[Tensor, Tensor | None], inliers.Inliers],
    arguments: rule.RmsWidth,
    most_programs: int,
) -> Result:
    given, own = arguments
    points = with_one_batch_axis(given, 2)
    weights, origins, tied = find(points, None if own is None else with_one_batch_axis(own, 1))
    sets, count, dimensions = points.shape
    chunk = min(128, power_of_two_from(dimensions))
    height = blocks(count, most_programs)
    programs = blocks(count, height)
    size = _NUMBERS.value + _VECTORS.value * dimensions + _ROW_VALUES.value * height
    scratch = points.new_empty((sets, programs, _ROUNDS.value, size), dtype=torch.float64)
    sigma = given.new_empty(given.shape[:-2])
    floor = 2 * rule.LEAST_WIDTH[points.dtype] ** 2

    def run(kernel: object, stages: int, *tensors: Tensor) -> None:
        for span in [(0, stages)] if programs == 1 else zip(range(stages), range(1, stages + 1)):  # noqa: B905
            launch(
                kernel, (sets, programs), points, origins, scratch, *tensors,
                count, dimensions, height, floor, *span, ROWS=_TILE // chunk, CHUNK=chunk,
                num_warps=8,
            )  # fmt: skip

    run(_width_stages, _ROUNDS.value + 1, weights, tied, sigma)

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        gradient = given.new_empty(given.shape)
        run(_width_gradient_stages, _LAST.value, grad.contiguous(), gradient)
        return {"points": gradient}

    return sigma, pullback


@triton.jit
def _share(
    points: tl.tensor,
    origins: tl.tensor,
    scratch: tl.tensor,
    count: tl.tensor,
    dimensions: tl.tensor,
    height: tl.tensor,
) -> tl.tuple:
    """What this program works on. The helpers below take it as `share`."""
    which, top = tl.program_id(0).to(tl.int64), tl.program_id(1) * height
    size = height.to(tl.int64) * _ROW_VALUES + dimensions * _VECTORS + _NUMBERS
    points += which * count * dimensions
    # Measured from one of them, equal samples have a variance of exactly 0.
    origin = points + tl.load(origins + which) * dimensions
    scratch += which * tl.num_programs(1) * _ROUNDS * size
    own = points + top.to(tl.int64) * dimensions
    return own, origin, scratch, size, tl.minimum(height, count - top), dimensions, height


@triton.jit
def _number(share: tl.tuple, turn: tl.tensor, slot: tl.tensor, program: tl.tensor) -> tl.tensor:
    return share[2] + (program * _ROUNDS + turn) * share[3] + slot


@triton.jit
def _own_number(share: tl.tuple, turn: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return _number(share, turn, slot, tl.program_id(1))


@triton.jit
def _own_vector(share: tl.tuple, turn: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return _own_number(share, turn, share[5] * slot + _NUMBERS)


@triton.jit
def _row_values(share: tl.tuple, turn: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return _own_vector(share, turn, _VECTORS) + share[6] * slot


@triton.jit
def _load_rows(share: tl.tuple, turn: tl.tensor, slot: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.load(_row_values(share, turn, slot) + rows, rows < share[4], 0.0)


@triton.jit
def _load_vector(share: tl.tuple, turn: tl.tensor, slot: tl.tensor, k: tl.tensor) -> tl.tensor:
    return tl.load(_own_vector(share, turn, slot) + k, k < share[5], 0.0)


@triton.jit
def _offsets(share: tl.tuple, rows: tl.tensor, k: tl.tensor) -> tl.tensor:
    own, origin, _, _, length, dimensions, _ = share
    valid = (rows < length) & (k < dimensions)
    points = tl.load(own + rows.to(tl.int64) * dimensions + k, valid, 0.0).to(tl.float64)
    return tl.where(valid, points - tl.load(origin + k, k < dimensions, 0.0), 0.0)


@triton.jit
def _total_of_parts(share: tl.tuple, turn: tl.tensor, slot: tl.tensor) -> tl.tensor:
    programs = tl.arange(0, _MAX_PROGRAMS)
    return tl.sum(tl.load(_number(share, turn, slot, programs), programs < tl.num_programs(1), 0.0))


@triton.jit
def _vector_parts(
    share: tl.tuple, turn: tl.tensor, slot: tl.tensor, programs: tl.tensor, k: tl.tensor
) -> tl.tensor:
    at = _number(share, turn, share[5] * slot + _NUMBERS, programs) + k
    return tl.load(at, (programs < tl.num_programs(1)) & (k < share[5]), 0.0)


@triton.jit
def _floored(share: tl.tuple, turn: tl.tensor, floor: tl.tensor) -> tl.tensor:
    first = tl.load(_own_number(share, 0, _VARIANCE))
    return tl.load(_own_number(share, turn, _VARIANCE)) + (first * _RELATIVE_FLOOR + floor)


@triton.jit
def _sum_own_rows(
    share: tl.tuple, turn: tl.tensor, ROWS: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    """The mass, sum and scatter of this program's rows. The scatter is about their own mean, so
    that the parts add up without cancellation."""
    length, dimensions, steps = share[4], share[5], tl.arange(0, ROWS)[:, None]
    masses = tl.full((ROWS, 1), 0, tl.float64)
    for top in range(0, length, ROWS):
        masses += _load_rows(share, turn, _WEIGHT, top + steps)
    mass, scatter = tl.sum(masses), tl.full((ROWS, CHUNK), 0, tl.float64)
    for base in range(0, dimensions, CHUNK):
        k, sums = base + tl.arange(0, CHUNK)[None, :], tl.full((ROWS, CHUNK), 0, tl.float64)
        for top in range(0, length, ROWS):
            sums += _load_rows(share, turn, _WEIGHT, top + steps) * _offsets(share, top + steps, k)
        total = tl.sum(sums, 0, keep_dims=True)
        tl.store(_own_vector(share, turn, _SUM_PART) + k, total, k < dimensions)
        mean = total * tl.where(mass > 0, 1 / mass, 0.0)
        for top in range(0, length, ROWS):
            gaps = _offsets(share, top + steps, k) - mean
            scatter += _load_rows(share, turn, _WEIGHT, top + steps) * gaps * gaps
    tl.store(_own_number(share, turn, _MASS_PART), mass)
    tl.store(_own_number(share, turn, _SCATTER_PART), tl.sum(scatter))


@triton.jit
def _finish_round(
    share: tl.tuple, turn: tl.tensor, ROWS: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    """The round's mean and variance from all parts, and the squares of this program's rows."""
    length, dimensions, steps = share[4], share[5], tl.arange(0, ROWS)[:, None]
    mass, between = _total_of_parts(share, turn, _MASS_PART), tl.full((ROWS, CHUNK), 0, tl.float64)
    for base in range(0, dimensions, CHUNK):
        k, sums = base + tl.arange(0, CHUNK)[None, :], tl.full((ROWS, CHUNK), 0, tl.float64)
        for top in range(0, tl.num_programs(1), ROWS):
            sums += _vector_parts(share, turn, _SUM_PART, top + steps, k)
        mean = tl.sum(sums, 0, keep_dims=True) * (1 / mass)
        tl.store(_own_vector(share, turn, _MEAN) + k, mean, k < dimensions)
        for top in range(0, tl.num_programs(1), ROWS):
            programs = top + steps
            at = _number(share, turn, _MASS_PART, programs)
            masses = tl.load(at, programs < tl.num_programs(1), 0.0)
            inverse = tl.where(masses > 1e-200, 1 / masses, 0.0)
            gaps = _vector_parts(share, turn, _SUM_PART, programs, k) * inverse - mean
            between += masses * gaps * gaps
    variance = (_total_of_parts(share, turn, _SCATTER_PART) + tl.sum(between)) / mass
    tl.store(_own_number(share, turn, _MASS), mass)
    tl.store(_own_number(share, turn, _VARIANCE), variance)
    tl.debug_barrier()
    for top in range(0, length, ROWS):
        rows, squares = top + steps, tl.full((ROWS, CHUNK), 0, tl.float64)
        for base in range(0, dimensions, CHUNK):
            k = base + tl.arange(0, CHUNK)[None, :]
            gaps = _offsets(share, rows, k) - _load_vector(share, turn, _MEAN, k)
            squares += gaps * gaps
        at = _row_values(share, turn, _SQUARE) + rows
        tl.store(at, tl.sum(squares, 1, keep_dims=True), rows < length)


@triton.jit
def _hand_back(
    share: tl.tuple, turn: tl.tensor, floor: tl.tensor, ROWS: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    """This program's part of the gradients that a round hands to the one before."""
    length, dimensions, steps = share[4], share[5], tl.arange(0, ROWS)[:, None]
    mass, variance = (
        tl.load(_own_number(share, turn, _MASS)),
        tl.load(_own_number(share, turn, _VARIANCE)),
    )
    by_variance = tl.load(_own_number(share, turn, _BY_VARIANCE))
    earlier, moved = _floored(share, turn - 1, floor), tl.full((ROWS, 1), 0, tl.float64)
    for top in range(0, length, ROWS):
        rows, along = top + steps, tl.full((ROWS, CHUNK), 0, tl.float64)
        for base in range(0, tl.where(turn == _LAST, 0, dimensions), CHUNK):
            k = base + tl.arange(0, CHUNK)[None, :]
            gaps = _offsets(share, rows, k) - _load_vector(share, turn, _MEAN, k)
            along += gaps * _load_vector(share, turn, _BY_MEAN, k)
        by_weight = by_variance * (_load_rows(share, turn, _SQUARE, rows) - variance)
        by_weight += tl.sum(along, 1, keep_dims=True)
        by_square = (
            _load_rows(share, turn, _WEIGHT, rows) * by_weight * (-1 / (mass * earlier * _REACH))
        )
        tl.store(_row_values(share, turn - 1, _BY_SQUARE) + rows, by_square, rows < length)
        moved += by_square * _load_rows(share, turn - 1, _SQUARE, rows)
    tl.store(_own_number(share, turn - 1, _BY_VARIANCE_PART), -tl.sum(moved) / earlier)
    tl.debug_barrier()
    for base in range(0, dimensions, CHUNK):
        k, sums = base + tl.arange(0, CHUNK)[None, :], tl.full((ROWS, CHUNK), 0, tl.float64)
        mean = _load_vector(share, turn - 1, _MEAN, k)
        for top in range(0, length, ROWS):
            by_square = _load_rows(share, turn - 1, _BY_SQUARE, top + steps)
            sums += by_square * (_offsets(share, top + steps, k) - mean)
        at = _own_vector(share, turn - 1, _BY_MEAN_PART) + k
        tl.store(at, -2 * tl.sum(sums, 0, keep_dims=True), k < dimensions)


_SIZES = ["count", "dimensions", "height", "first_stage", "stop_stage"]


@triton.jit(do_not_specialize=_SIZES)
def _width_stages(
    points: tl.tensor,
    origins: tl.tensor,
    scratch: tl.tensor,
    weights: tl.tensor,
    tied: tl.tensor,
    sigma: tl.tensor,
    count: tl.tensor,
    dimensions: tl.tensor,
    height: tl.tensor,
    floor: tl.float64,
    first_stage: tl.tensor,
    stop_stage: tl.tensor,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A stage finishes one round, and begins the next or else the way back."""
    share = _share(points, origins, scratch, count, dimensions, height)
    for turn in range(first_stage, stop_stage):
        if turn > 0:
            _finish_round(share, turn - 1, ROWS, CHUNK)
            tl.debug_barrier()
        if turn < _ROUNDS:
            for top in range(0, share[4], ROWS):
                rows = top + tl.arange(0, ROWS)
                at = tl.program_id(0).to(tl.int64) * count + tl.program_id(1) * height + rows
                kept = tl.load(weights + at, rows < share[4], 0.0)
                if turn > 0:
                    rate = -1 / (_floored(share, turn - 1, floor) * _REACH)
                    kept *= tl.exp(_load_rows(share, turn - 1, _SQUARE, rows) * rate)
                tl.store(_row_values(share, turn, _WEIGHT) + rows, kept, rows < share[4])
            tl.debug_barrier()
            _sum_own_rows(share, turn, ROWS, CHUNK)
        else:
            deciding = tl.where(tl.load(tied + tl.program_id(0)) != 0, 0, _LAST)
            width = tl.sqrt(_floored(share, deciding, floor) / 2)
            tl.store(sigma + tl.program_id(0), width, tl.program_id(1) == 0)
            for each in tl.static_range(_ROUNDS):
                slope = tl.where(deciding == each, 1 / (4 * width), 0.0)
                tl.store(_own_number(share, each, _BY_VARIANCE), slope)
            tl.debug_barrier()
            _hand_back(share, turn - 1, floor, ROWS, CHUNK)
        tl.debug_barrier()


@triton.jit(do_not_specialize=_SIZES)
def _width_gradient_stages(
    points: tl.tensor,
    origins: tl.tensor,
    scratch: tl.tensor,
    grad: tl.tensor,
    gradient: tl.tensor,
    count: tl.tensor,
    dimensions: tl.tensor,
    height: tl.tensor,
    floor: tl.float64,
    first_stage: tl.tensor,
    stop_stage: tl.tensor,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A stage adds up what a round was handed, and hands on or else writes the gradient."""
    share = _share(points, origins, scratch, count, dimensions, height)
    steps = tl.arange(0, ROWS)[:, None]
    for stage in range(first_stage, stop_stage):
        turn = _LAST - 1 - stage
        by_variance = tl.load(_own_number(share, turn, _BY_VARIANCE))
        by_variance += _total_of_parts(share, turn, _BY_VARIANCE_PART)
        if turn == 0:  # every round's floor follows the first variance
            for later in tl.static_range(1, _ROUNDS):
                by_variance += tl.load(_own_number(share, later, _BY_VARIANCE)) * _RELATIVE_FLOOR
        tl.debug_barrier()
        tl.store(_own_number(share, turn, _BY_VARIANCE), by_variance)
        for base in range(0, dimensions, CHUNK):
            k, sums = base + tl.arange(0, CHUNK)[None, :], tl.full((ROWS, CHUNK), 0, tl.float64)
            for top in range(0, tl.num_programs(1), ROWS):
                sums += _vector_parts(share, turn, _BY_MEAN_PART, top + steps, k)
            at = _own_vector(share, turn, _BY_MEAN) + k
            tl.store(at, tl.sum(sums, 0, keep_dims=True), k < dimensions)
        tl.debug_barrier()
        if turn > 0:
            _hand_back(share, turn, floor, ROWS, CHUNK)
        else:
            top = tl.program_id(0).to(tl.int64) * count + tl.program_id(1) * height
            scale = tl.load(grad + tl.program_id(0))
            _write_gradient(share, scale, gradient + top * dimensions, ROWS, CHUNK)
        tl.debug_barrier()


@triton.jit
def _write_gradient(
    share: tl.tuple, scale: tl.tensor, gradient: tl.tensor, ROWS: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    length, dimensions = share[4], share[5]
    for top in range(0, length, ROWS):
        rows = top + tl.arange(0, ROWS)[:, None]
        for base in range(0, dimensions, CHUNK):
            k = base + tl.arange(0, CHUNK)[None, :]
            offsets, total = _offsets(share, rows, k), tl.full((ROWS, CHUNK), 0, tl.float64)
            for turn in tl.static_range(_ROUNDS):
                mass = tl.load(_own_number(share, turn, _MASS))
                kept = _load_rows(share, turn, _WEIGHT, rows) * (1 / mass)
                by_square = kept * tl.load(_own_number(share, turn, _BY_VARIANCE))
                if turn < _LAST:
                    by_square += _load_rows(share, turn, _BY_SQUARE, rows)
                    total += kept * _load_vector(share, turn, _BY_MEAN, k)
                total += 2 * by_square * (offsets - _load_vector(share, turn, _MEAN, k))
            at = gradient + rows.to(tl.int64) * dimensions + k
            tl.store(at, total * scale, (rows < length) & (k < dimensions))
