"""SIMD registers as a numba type.

The auto-vectoriser does not keep a block of a matrix in registers, which is what makes a sum over
pairs run at the arithmetic limit. A `Lanes` value is such a block: one row or `ROWS` rows of
`lane_count(dtype)` numbers. `+`, `-`, `*` and `fma` broadcast over scalars, one row and `ROWS`
rows, and are never reordered or contracted. No index is checked.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numba.np.arrayobj import populate_array

_FEATURES = binding.get_host_cpu_features()
_REGISTER_BYTES = 64 if _FEATURES.get("avx512f") else 32 if _FEATURES.get("avx") else 16
ROW_BYTES = 2 * _REGISTER_BYTES
ROWS = 8 if _REGISTER_BYTES == 64 else 4  # a block takes half of the registers

_CACHE_LINE = 64
_INT32 = ir.IntType(32)


def lane_count(dtype: np.dtype) -> int:
    """How many numbers one row holds."""
    return ROW_BYTES // dtype.itemsize


class Lanes(types.Type):
    def __init__(self, dtype: Any, rows: int) -> None:
        self.dtype, self.rows = dtype, rows
        self.count = 8 * ROW_BYTES // dtype.bitwidth
        super().__init__(f"Lanes({dtype}, {rows})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        row = ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), lanes.count)
        super().__init__(manager, lanes, ir.ArrayType(row, lanes.rows))


class _Emitter:
    """The LLVM instructions behind one call of an intrinsic, on blocks of the type `lanes`."""

    def __init__(self, context: Any, builder: Any, lanes: Lanes) -> None:
        self.context, self.builder, self.lanes = context, builder, lanes
        self.row_type = context.get_value_type(lanes).element

    def rows(self, kind: Any, value: Any) -> list[Any]:
        """The rows of a block or a scalar, broadcast."""
        if isinstance(kind, Lanes):
            rows = [self.builder.extract_value(value, row) for row in range(kind.rows)]
        else:
            rows = [self.splat(self.context.cast(self.builder, value, kind, self.lanes.dtype))]
        return rows * (self.lanes.rows // len(rows))

    def splat(self, scalar: Any) -> Any:
        first = self.builder.insert_element(self.row_type(ir.Undefined), scalar, _INT32(0))
        return self.shuffle(first, first, [0] * self.lanes.count)

    def constant(self, number: float) -> Any:
        return self.row_type([self.row_type.element(number)] * self.lanes.count)

    def shuffle(self, left: Any, right: Any, picks: Any) -> Any:
        return self.builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(picks))(picks))

    def call(self, name: str, *operands: Any) -> Any:
        kind = operands[0].type
        lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
        function = cgutils.get_or_insert_function(
            self.builder.module,
            ir.FunctionType(kind, [kind] * len(operands)),
            f"llvm.{name}.{lanes}f{self.lanes.dtype.bitwidth}",
        )
        return self.builder.call(function, operands)

    def address(
        self, array: tuple[Any, Any], index: tuple[Any, Any], step: int = 0, down: int = 0
    ) -> Any:
        """Of the entry at the index, moved along the last axis and down the one before it."""
        view = self.context.make_array(array[0])(self.context, self.builder, array[1])
        indices = [
            self.context.cast(self.builder, value, kind, types.intp)
            for kind, value in zip(
                index[0], cgutils.unpack_tuple(self.builder, index[1]), strict=True
            )
        ]
        if down:
            indices[-2] = self.builder.add(indices[-2], indices[-2].type(down))
        first = cgutils.get_item_pointer(self.context, self.builder, array[0], view, indices)
        return self.builder.gep(first, [_INT32(step)])

    def load(self, address: Any, kind: Any) -> Any:
        return self.builder.load(self.builder.bitcast(address, kind.as_pointer()), align=4)

    def store(self, address: Any, vector: Any) -> None:
        self.builder.store(vector, self.builder.bitcast(address, vector.type.as_pointer()), align=4)

    def accumulate(self, address: Any, vector: Any) -> None:
        kind = ir.VectorType(address.type.pointee, vector.type.count)
        convert = self.builder.fpext if kind.element == ir.DoubleType() else self.builder.fptrunc
        self.store(address, self.builder.fadd(self.load(address, kind), convert(vector, kind)))

    def fold(self, rows: list[Any], combine: Callable[[Any, Any], Any]) -> Any:
        """Reduce each row to one number, and return them as one vector. Rows share shuffles."""
        span = self.lanes.count
        while span > 1:
            span //= 2
            merge = len(rows) > 1 and span < self.lanes.count // 2
            low = [i for i in range(rows[0].type.count * (1 + merge)) if i // span % 2 == 0]
            high = [i + span for i in low]
            pairs = (
                zip(rows[::2], rows[1::2], strict=True) if merge else zip(rows, rows, strict=True)
            )
            rows = [combine(self.shuffle(*pair, low), self.shuffle(*pair, high)) for pair in pairs]
        while len(rows) > 1:
            whole = list(range(2 * rows[0].type.count))
            rows = [self.shuffle(*pair, whole) for pair in zip(rows[::2], rows[1::2], strict=True)]
        return rows[0]


def _typed(result: Any, lanes: Lanes, kinds: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """The signature and code of an intrinsic. `emit` gets each argument as (type, value)."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emitted = emit(_Emitter(context, builder, lanes), *zip(signature.args, values, strict=True))
        return cgutils.pack_array(builder, emitted) if isinstance(result, Lanes) else emitted

    return result(*kinds), generate


def _rowwise(kinds: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """An intrinsic that applies `emit` to each row of its broadcast operands."""
    lanes = max((kind for kind in kinds if isinstance(kind, Lanes)), key=lambda kind: kind.rows)

    def emit_rows(code: _Emitter, *operands: Any) -> list[Any]:
        return [
            emit(code, *row) for row in zip(*(code.rows(*each) for each in operands), strict=True)
        ]

    return _typed(lanes, lanes, kinds, emit_rows)


def _define_operator(python_operator: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        return _rowwise((left, right), lambda code, *row: getattr(code.builder, instruction)(*row))

    def select(left: Any, right: Any) -> Any:
        if isinstance(left, Lanes) or isinstance(right, Lanes):
            return lambda left, right: apply(left, right)
        return None

    # numba compares the annotations of `select` with those of the lambda.
    select.__annotations__.clear()
    overload(python_operator, jit_options={"forceinline": True})(select)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`."""
    return _rowwise((left, right, addend), lambda code, *row: code.call("fmuladd", *row))


@intrinsic
def exact_fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend` for float64 scalars, rounded once on every processor."""

    def emit(code: _Emitter, *operands: Any) -> Any:
        return code.call("fma", *(value for _, value in operands))

    return _typed(types.float64, Lanes(types.float64, 1), (types.float64,) * 3, emit)


def _smaller(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


@intrinsic
def minimum(_: Any, left: Any, right: Any) -> Any:
    """The smaller of two operands, neither of which is NaN."""
    return _rowwise((left, right), lambda code, *row: _smaller(code.builder, *row))


@intrinsic
def infinite_where_negative(_: Any, test: Any, values: Any) -> Any:
    """`values`, with inf in the lanes where `test` is below 0."""

    def emit(code: _Emitter, test: Any, values: Any) -> Any:
        negative = code.builder.fcmp_ordered("<", test, code.constant(0))
        return code.builder.select(negative, code.constant(math.inf), values)

    return _rowwise((test, values), emit)


@intrinsic
def lane_numbers(_: Any, array: Any) -> Any:
    """The row 0, 1, 2, ..., in the array's precision."""
    lanes = Lanes(array.dtype, 1)
    return _typed(
        lanes,
        lanes,
        (array,),
        lambda code, _: [code.row_type(list(map(float, range(lanes.count))))],
    )


@intrinsic
def row_numbers(_: Any, array: Any) -> Any:
    """The block whose rows are filled with 0, 1, 2, ..., in the array's precision."""
    lanes = Lanes(array.dtype, ROWS)
    return _typed(lanes, lanes, (array,), lambda code, _: list(map(code.constant, range(ROWS))))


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

    def emit(code: _Emitter, row: Any) -> Any:
        build = code.builder
        # Adding this rounds to an integer, and leaves that integer in the lowest bits.
        magic = code.constant(1.5 * 2.0**limits.nmant)
        rounded = build.fadd(row, magic)
        fraction = build.fsub(row, build.fsub(rounded, magic))
        power, *others = map(code.constant, _exp2_coefficients(5 if bits == 32 else 11))
        for coefficient in others:
            power = code.call("fmuladd", power, fraction, coefficient)
        integers = ir.VectorType(ir.IntType(bits), exponent.count)
        scale = build.shl(
            build.bitcast(rounded, integers), integers([limits.nmant] * exponent.count)
        )
        scaled = build.bitcast(build.add(build.bitcast(power, integers), scale), code.row_type)
        normal = build.fcmp_ordered(">", row, code.constant(limits.minexp + 2))
        return build.select(normal, scaled, code.constant(0))

    return _rowwise((exponent,), emit)


def _define_constant(rows: int) -> Any:
    @intrinsic
    def constant(_: Any, array: Any, number: Any) -> Any:
        lanes = Lanes(array.dtype, rows)
        return _typed(lanes, lanes, (array, number), lambda code, _, number: code.rows(*number))

    return constant


def _define_load(rows: int) -> Any:
    @intrinsic
    def load(_: Any, array: Any, index: Any) -> Any:
        lanes = Lanes(array.dtype, rows)

        def emit(code: _Emitter, *place: Any) -> list[Any]:
            steps = range(0, rows * lanes.count, lanes.count)
            return [code.load(code.address(*place, step=step), code.row_type) for step in steps]  # type: ignore[misc]

        return _typed(lanes, lanes, (array, index), emit)

    return load


# (array, number): that number in every lane, in the array's precision.
full_row, full_block = _define_constant(1), _define_constant(ROWS)
# (array, index): consecutive numbers from that index on.
load_row, load_block = _define_load(1), _define_load(ROWS)


@intrinsic
def load_column(_: Any, array: Any, index: Any) -> Any:
    """`ROWS` consecutive numbers, each of which fills one row."""
    lanes = Lanes(array.dtype, ROWS)

    def emit(code: _Emitter, array: Any, index: Any) -> list[Any]:
        return [
            code.splat(code.builder.load(code.address(array, index, row))) for row in range(ROWS)
        ]

    return _typed(lanes, lanes, (array, index), emit)


@intrinsic
def store(_: Any, array: Any, index: Any, block: Any) -> Any:
    """Write a block's rows one after the other."""

    def emit(code: _Emitter, array: Any, index: Any, block: Any) -> None:
        for row, vector in enumerate(code.rows(*block)):
            code.store(code.address(array, index, row * code.lanes.count), vector)

    return _typed(types.none, block, (array, index, block), emit)


@intrinsic
def add_column_products(_: Any, array: Any, index: Any, left: Any, right: Any) -> Any:
    """Add `left * right`, summed over the rows, to one row's worth of the array."""

    def emit(code: _Emitter, array: Any, index: Any, left: Any, right: Any) -> None:
        address = code.address(array, index)
        total = code.load(address, code.row_type)
        for factors in zip(code.rows(*left), code.rows(*right), strict=True):
            total = code.call("fmuladd", *factors, total)
        code.store(address, total)

    return _typed(types.none, left, (array, index, left, right), emit)


@intrinsic
def add_row(_: Any, array: Any, index: Any, row: Any) -> Any:
    """Add one row to the array, which may be of a higher precision."""

    def emit(code: _Emitter, array: Any, index: Any, row: Any) -> None:
        code.accumulate(code.address(array, index), code.rows(*row)[0])

    return _typed(types.none, row, (array, index, row), emit)


@intrinsic
def add_row_sums(_: Any, array: Any, index: Any, block: Any) -> Any:
    """Add each row's sum to consecutive entries of the array."""

    def emit(code: _Emitter, array: Any, index: Any, block: Any) -> None:
        code.accumulate(code.address(array, index), code.fold(code.rows(*block), code.builder.fadd))

    return _typed(types.none, block, (array, index, block), emit)


@intrinsic
def keep_row_minima(_: Any, array: Any, index: Any, block: Any) -> Any:
    """Lower consecutive entries of the array to each row's minimum."""

    def emit(code: _Emitter, array: Any, index: Any, block: Any) -> None:
        smaller = functools.partial(_smaller, code.builder)
        address, minima = code.address(array, index), code.fold(code.rows(*block), smaller)
        code.store(address, smaller(code.load(address, minima.type), minima))

    return _typed(types.none, block, (array, index, block), emit)


@intrinsic
def row_sum(_: Any, row: Any) -> Any:
    """The sum of one row."""

    def emit(code: _Emitter, row: Any) -> Any:
        return code.builder.extract_element(
            code.fold(code.rows(*row), code.builder.fadd), _INT32(0)
        )

    return _typed(row.dtype, row, (row,), emit)


SQUARE = 8


@intrinsic
def add_transposed_square(_: Any, source: Any, start: Any, target: Any, place: Any) -> Any:
    """Add the transpose of `SQUARE` x `SQUARE` entries on the source's last axes to the target."""

    def emit(code: _Emitter, source: Any, start: Any, target: Any, place: Any) -> None:
        kind = ir.VectorType(code.row_type.element, SQUARE)
        rows = [code.load(code.address(source, start, down=row), kind) for row in range(SQUARE)]
        half = SQUARE // 2
        weave = [index // 2 + index % 2 * SQUARE for index in range(SQUARE)]
        for _ in range(SQUARE.bit_length() - 1):  # perfect shuffles, log2(SQUARE) times
            rows = [
                code.shuffle(
                    rows[row // 2],
                    rows[row // 2 + half],
                    [index + row % 2 * half for index in weave],
                )
                for row in range(SQUARE)
            ]
        for row, vector in enumerate(rows):
            code.accumulate(code.address(target, place, down=row), vector)

    return _typed(types.none, Lanes(source.dtype, 1), (source, start, target, place), emit)


@intrinsic
def aligned_zeros(_: Any, shape: Any, like: Any) -> Any:
    """Zeros that start on a cache line, as a vector that straddles two costs two loads."""
    kind = types.Array(like.dtype, len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sizes = cgutils.unpack_tuple(builder, values[0])
        strides = [context.get_constant(types.intp, like.dtype.bitwidth // 8)]
        for size in reversed(sizes):
            strides.insert(0, builder.mul(strides[0], size))
        memory = context.nrt.meminfo_alloc_aligned(builder, strides[0], _CACHE_LINE)
        data = context.nrt.meminfo_data(builder, memory)
        cgutils.memset(builder, data, strides[0], 0)
        array = context.make_array(kind)(context, builder)
        data = builder.bitcast(data, array.data.type)
        return populate_array(array, data, sizes, strides[1:], strides[-1], memory)._getvalue()

    return kind(types.UniTuple(types.intp, len(shape)), like), generate


@intrinsic
def lanes_of(_: Any, like: Any) -> Any:
    """`lane_count` of the array's dtype, as a constant."""
    lanes = Lanes(like.dtype, 1)
    return _typed(
        types.intp,
        lanes,
        (like,),
        lambda code, _: code.context.get_constant(types.intp, lanes.count),
    )
