"""Arithmetic on `Lanes`, for compiled functions."""

import functools
import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torchitl.kernels.numba.simd.lanes import ROWS, Emitter, Lanes, rowwise, typed


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`."""
    return rowwise((left, right, addend), lambda code, *row: code.call("fmuladd", *row))


@intrinsic
def add_squared_difference(_: Any, total: Any, left: Any, right: Any, factor: Any) -> Any:
    """`total + factor (left - right)²`, row by row. A whole block of differences beside the total
    would fill all registers, and spill one."""

    def emit(code: Emitter, total: Any, left: Any, right: Any, factor: Any) -> Any:
        difference = code.builder.fsub(left, right)
        return code.call("fmuladd", code.builder.fmul(difference, factor), difference, total)

    return rowwise((total, left, right, factor), emit)


@intrinsic
def exact_fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend` for float64 scalars, rounded once on every processor."""

    def emit(code: Emitter, *operands: Any) -> Any:
        return code.call("fma", *(value for _, value in operands))

    return typed(types.float64, Lanes(types.float64, 1), (types.float64,) * 3, emit)


@intrinsic
def minimum(_: Any, left: Any, right: Any) -> Any:
    """The smaller of two operands, neither of which is NaN."""
    return rowwise((left, right), lambda code, *row: code.smaller(*row))


@intrinsic
def infinite_where_negative(_: Any, test: Any, values: Any) -> Any:
    """`values`, with inf in the lanes where `test` is below 0."""

    def emit(code: Emitter, test: Any, values: Any) -> Any:
        negative = code.builder.fcmp_ordered("<", test, code.constant(0))
        return code.builder.select(negative, code.constant(math.inf), values)

    return rowwise((test, values), emit)


@intrinsic
def lane_numbers(_: Any, array: Any) -> Any:
    """The row 0, 1, 2, ..., in the array's precision."""
    lanes = Lanes(array.dtype, 1)
    return typed(
        lanes,
        lanes,
        (array,),
        lambda code, _: [code.row_type(list(map(float, range(lanes.count))))],
    )


@intrinsic
def row_numbers(_: Any, array: Any) -> Any:
    """The block whose rows are filled with 0, 1, 2, ..., in the array's precision."""
    lanes = Lanes(array.dtype, ROWS)
    return typed(lanes, lanes, (array,), lambda code, _: list(map(code.constant, range(ROWS))))


@functools.cache
def _exp2_coefficients(degree: int) -> list[float]:
    """Of a polynomial that is 1 at 0 and near 2^x on [-1/2, 1/2], highest power first."""
    nodes = np.polynomial.chebyshev.chebpts1(8 * degree) / 2
    powers = nodes[:, None] ** np.arange(degree, 0, -1)
    return [*np.linalg.lstsq(powers, np.expm1(nodes * math.log(2)))[0].tolist(), 1.0]


@intrinsic
def exp2(_: Any, exponent: Any) -> Any:
    """2 to the power, within two units in the last place. Results near underflow are 0."""
    bits = exponent.dtype.bitwidth
    limits = np.finfo(f"float{bits}")

    def emit(code: Emitter, row: Any) -> Any:
        build = code.builder
        # Adding this rounds to an integer, and leaves that integer in the lowest bits.
        magic = code.constant(1.5 * 2.0**limits.nmant)
        rounded = build.fadd(row, magic)
        fraction = build.fsub(row, build.fsub(rounded, magic))
        power, *others = map(code.constant, _exp2_coefficients(5 if bits == 32 else 11))
        for coefficient in others:
            power = code.call("fmuladd", power, fraction, coefficient)
        shift = code.constant(limits.nmant, ir.IntType(bits))
        scale = build.shl(build.bitcast(rounded, shift.type), shift)
        scaled = build.bitcast(build.add(build.bitcast(power, shift.type), scale), code.row_type)
        normal = build.fcmp_ordered(">", row, code.constant(limits.minexp + 2))
        return build.select(normal, scaled, code.constant(0))

    return rowwise((exponent,), emit)


def _define_constant(rows: int) -> Any:
    @intrinsic
    def constant(_: Any, array: Any, number: Any) -> Any:
        lanes = Lanes(array.dtype, rows)
        return typed(lanes, lanes, (array, number), lambda code, _, number: code.rows(*number))

    return constant


# (array, number): that number in every lane, in the array's precision.
full_row, full_block = _define_constant(1), _define_constant(ROWS)


@intrinsic
def sum_of_rows(_: Any, block: Any) -> Any:
    """The one row that is a block's sum."""

    def emit(code: Emitter, block: Any) -> list[Any]:
        return [functools.reduce(code.builder.fadd, code.rows(*block))]

    return typed(Lanes(block.dtype, 1), block, (block,), emit)


@intrinsic
def row_sum(_: Any, row: Any) -> Any:
    """The sum of one row."""

    def emit(code: Emitter, row: Any) -> Any:
        return code.builder.extract_element(
            code.fold(code.rows(*row), code.builder.fadd), ir.IntType(32)(0)
        )

    return typed(row.dtype, row, (row,), emit)
