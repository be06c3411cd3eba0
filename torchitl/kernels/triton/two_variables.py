"""The Cauchy-Schwarz mutual information and the HSIC of a small set, from two matrices.

With K and L the variables' kernels, and f and g their row sums, both are functions of four totals:
the joint Σ KL, each variable's own Σ f and Σ g, and the cross Σ fg.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.operations.hsic import HSIC, coefficients
from torchitl.kernels.operations.measures import CSInformation
from torchitl.kernels.pairs import Pairs
from torchitl.kernels.triton import self_check
from torchitl.kernels.triton.job import has_one_width, load_sigma
from torchitl.kernels.triton.launch import LEAST_EXPONENT, blocks, launch, own_rows
from torchitl.kernels.triton.moments import geometry
from torchitl.kernels.whole_matrix import is_small

_TILE = {"ROWS": 4, "COLUMNS": 256}
_BLOCK = 1024

# Of each row and variable: the sums of its own kernel and of KL, plain and times its own |t|².
_OWN, _OWN_SQUARES, _JOINT, _JOINT_SQUARES, _ROW_SUMS = map(tl.constexpr, range(5))
# Of each set and variable: the factors of the gradient by an exponent, and the gradient by σ.
_OF_JOINT, _OF_OWN, _OF_CROSS, _BY_SIGMA, _SLOPES = map(tl.constexpr, range(5))


def dependence(arguments: CSInformation | HSIC, wanted: Wanted) -> Result | None:
    """See `FastForm`. It takes sets without weights."""
    x, y, sigma, sigma_y = arguments[:4]
    count, weighted = x.shape[-2], isinstance(arguments, HSIC) and arguments.weights is not None
    if weighted or not (
        has_one_width(sigma) and has_one_width(sigma_y) and is_small(x, count, count)
    ):
        return None

    def case() -> CSInformation | HSIC:
        points, width = self_check.points_and_width(x, sigma)
        others, width_y = self_check.points_and_width(y, sigma_y)
        shared = 3 * (points[..., :1] > 0)
        return arguments._replace(
            x=points + shared, y=others + shared, sigma=width, sigma_y=width_y
        )

    variant = self_check.variant_of(x, sigma), self_check.variant_of(y, sigma_y), arguments[4:]
    self_check.prove_form(type(arguments).__name__, variant, x, _dependence, case, wanted)
    return _dependence(arguments, wanted)


def _dependence(arguments: CSInformation | HSIC, wanted: Wanted) -> Result:
    x, y, sigma, sigma_y = arguments[:4]
    in_logs = not isinstance(arguments, HSIC)
    unbiased = isinstance(arguments, HSIC) and arguments.unbiased
    of_x, of_y = geometry(Pairs(x, None, sigma), False), geometry(Pairs(y, None, sigma_y), False)
    sets, count, _ = of_x.job.x.shape
    rows, grid = slice(0, count), (sets * blocks(count, _TILE["ROWS"]),)
    exponents = of_x.exponents(rows), of_y.exponents(rows)
    sums = x.new_empty((sets, 2, _ROW_SUMS.value, count))
    value, slopes = (
        x.new_empty(x.shape[:-2]),
        x.new_empty((sets, 2, _SLOPES.value), dtype=torch.float64),
    )
    launch(_sum_joint_rows, grid, *exponents, sums, count, UNBIASED=unbiased, **_TILE)
    launch(
        _finish_dependence, (sets,), sums, *of_x.job.sigma_arguments, *of_y.job.sigma_arguments,
        value, slopes, count, *coefficients(count, unbiased), IN_LOGS=in_logs, BLOCK=_BLOCK,
    )  # fmt: skip

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        shape = (*x.shape[:-2], 1, 1)
        gradients = {name: x.new_empty(shape) for name in ("sigma", "sigma_y") if name in wanted}
        launch(
            _dependence_slopes, grid, *exponents, sums, slopes, grad.contiguous(),
            gradients.get("sigma"), gradients.get("sigma_y"), count, **_TILE,
        )  # fmt: skip
        for name, panels, terms in zip("xy", (of_x, of_y), exponents, strict=True):
            if name in wanted:
                (gradients[name],) = panels.moments(terms, rows, 1)
        return gradients

    return value, pullback


@triton.jit(do_not_specialize=["count"])
def _sum_joint_rows(
    x_exponents: tl.tensor,
    y_exponents: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    UNBIASED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The two variables run along a last axis of length 2."""
    which, rows = own_rows(count, ROWS)
    own = tl.full((ROWS, COLUMNS, 2), 0, sums.dtype.element_ty)
    own_squares, joint, joint_squares = own, own, own
    for start in range(0, count, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        at = (which * count + rows[:, None]) * count + columns
        inside = (rows < count)[:, None] & (columns < count)
        of_x = tl.load(x_exponents + at, inside, -math.inf)
        of_y = tl.load(y_exponents + at, inside, -math.inf)
        if UNBIASED:
            of_x = tl.where(rows[:, None] == columns, -math.inf, of_x)
            of_y = tl.where(rows[:, None] == columns, -math.inf, of_y)
        exponents = tl.join(of_x, of_y)
        terms, both = tl.exp(exponents), tl.exp(of_x + of_y)[:, :, None]
        squares = -tl.maximum(exponents, LEAST_EXPONENT)
        own, own_squares = own + terms, own_squares + terms * squares
        joint, joint_squares = joint + both, joint_squares + both * squares
    sums += (2 * which + tl.arange(0, 2)[None, :]) * count * _ROW_SUMS + rows[:, None]
    valid = (rows < count)[:, None]
    tl.store(sums + count * _OWN, tl.sum(own, 1), valid)
    tl.store(sums + count * _OWN_SQUARES, tl.sum(own_squares, 1), valid)
    tl.store(sums + count * _JOINT, tl.sum(joint, 1), valid)
    tl.store(sums + count * _JOINT_SQUARES, tl.sum(joint_squares, 1), valid)


@triton.jit
def _totals(sums: tl.tensor, others: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Of one variable: the joint, own and cross totals, and the same times its |t|²."""
    own = tl.full((BLOCK,), 0, tl.float64)
    own_squares, joint, joint_squares, cross, cross_squares = own, own, own, own, own
    for start in range(0, count, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        field = tl.load(sums + count * _OWN + rows, rows < count, 0.0)
        squares = tl.load(sums + count * _OWN_SQUARES + rows, rows < count, 0.0)
        other = tl.load(others + count * _OWN + rows, rows < count, 0.0).to(tl.float64)
        own, own_squares = own + field, own_squares + squares
        cross, cross_squares = cross + other * field, cross_squares + other * squares
        joint += tl.load(sums + count * _JOINT + rows, rows < count, 0.0)
        joint_squares += tl.load(sums + count * _JOINT_SQUARES + rows, rows < count, 0.0)
    plain = tl.sum(joint), tl.sum(own), tl.sum(cross)
    return plain, (tl.sum(joint_squares), tl.sum(own_squares), tl.sum(cross_squares))


@triton.jit
def _store_slopes(slopes: tl.tensor, by: tl.tuple, squares: tl.tuple, width: tl.tensor) -> None:
    """From the value's derivatives by a variable's three totals."""
    tl.store(slopes + _OF_JOINT, -2 * by[0] / width)
    tl.store(slopes + _OF_OWN, -2 * by[1] / width)
    tl.store(slopes + _OF_CROSS, -by[2] / width)
    spread = by[0] * squares[0] + by[1] * squares[1] + by[2] * squares[2]
    tl.store(slopes + _BY_SIGMA, 2 * spread / width)


@triton.jit(do_not_specialize=["count"])
def _finish_dependence(
    sums: tl.tensor,
    sigma: tl.tensor,
    fixed_sigma: tl.float64,
    sigma_y: tl.tensor,
    fixed_sigma_y: tl.float64,
    value: tl.tensor,
    slopes: tl.tensor,
    count: tl.tensor,
    a: tl.float64,
    b: tl.float64,
    c: tl.float64,
    IN_LOGS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """a, b and c are the HSIC's `coefficients`."""
    which = tl.program_id(0).to(tl.int64)
    of_x, slopes = sums + 2 * which * count * _ROW_SUMS, slopes + 2 * which * _SLOPES
    of_y = of_x + count * _ROW_SUMS
    totals, x_squares = _totals(of_x, of_y, count, BLOCK)
    y_totals, y_squares = _totals(of_y, of_x, count, BLOCK)
    joint, own_x, own_y, cross = totals[0], totals[1], y_totals[1], totals[2]
    if IN_LOGS:
        by_joint, by_x, by_y, by_cross = 1 / joint, 1 / own_x, 1 / own_y, -2 / cross
        tl.store(value + which, tl.log(joint * own_x * own_y / (cross * cross)))
    else:
        each = 1 / count.to(tl.float64)
        by_joint, by_cross = each * a, -2 * each * each * c
        by_x, by_y = each * each * b * own_y, each * each * b * own_x
        tl.store(value + which, by_joint * joint + by_x * own_x + by_cross * cross)
    width, width_y = (
        load_sigma(sigma, fixed_sigma, which),
        load_sigma(sigma_y, fixed_sigma_y, which),
    )
    _store_slopes(slopes, (by_joint, by_x, by_cross), x_squares, width)
    _store_slopes(slopes + _SLOPES, (by_joint, by_y, by_cross), y_squares, width_y)


@triton.jit
def _slopes_of_variable(
    own: tl.tensor,
    other: tl.tensor,
    other_fields: tl.tensor,
    slopes: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    count: tl.tensor,
) -> tl.tensor:
    fields = tl.load(other_fields + rows, rows < count, 0.0)
    fields += tl.load(other_fields + columns, columns < count, 0.0)
    factors = other * (tl.load(slopes + _OF_JOINT) * scale).to(own.dtype)
    factors += fields * (tl.load(slopes + _OF_CROSS) * scale).to(own.dtype)
    return own * (factors + (tl.load(slopes + _OF_OWN) * scale).to(own.dtype))


@triton.jit(do_not_specialize=["count"])
def _dependence_slopes(
    x_exponents: tl.tensor,
    y_exponents: tl.tensor,
    sums: tl.tensor,
    slopes: tl.tensor,
    grad: tl.tensor,
    by_sigma: tl.tensor,
    by_sigma_y: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Replace the exponents by the terms whose first moments are the gradients by the points."""
    which, block = own_rows(count, ROWS)
    rows, scale = block[:, None], tl.load(grad + which)
    x_fields, x_slopes = sums + (2 * which * _ROW_SUMS + _OWN) * count, slopes + 2 * which * _SLOPES
    y_fields, y_slopes = x_fields + count * _ROW_SUMS, x_slopes + _SLOPES
    for start in range(0, count, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        at, inside = (which * count + rows) * count + columns, (rows < count) & (columns < count)
        of_x, of_y = (
            tl.exp(tl.load(x_exponents + at, inside)),
            tl.exp(tl.load(y_exponents + at, inside)),
        )
        by_x = _slopes_of_variable(of_x, of_y, y_fields, x_slopes, scale, rows, columns, count)
        by_y = _slopes_of_variable(of_y, of_x, x_fields, y_slopes, scale, rows, columns, count)
        tl.store(x_exponents + at, by_x, inside)
        tl.store(y_exponents + at, by_y, inside)
    if by_sigma is not None:
        tl.store(by_sigma + which, tl.load(x_slopes + _BY_SIGMA) * scale, tl.min(block) == 0)
    if by_sigma_y is not None:
        tl.store(by_sigma_y + which, tl.load(y_slopes + _BY_SIGMA) * scale, tl.min(block) == 0)
