"""Between `Lanes` and arrays, for compiled code. Only `NUMBA_BOUNDSCHECK=1` checks indices."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torchitl._core.private import cgutils, populate_array
from torchitl.kernels.numba.simd.lanes import ROW_BYTES, ROWS, Emitter, Lanes, typed

SQUARE = 8
_CACHE_LINE = 64


def _define_load(rows: int, row_bytes: int = ROW_BYTES) -> Any:
    @intrinsic
    def load(_: Any, array: Any, index: Any) -> Any:
        lanes = Lanes(array.dtype, rows, row_bytes)

        def emit(code: Emitter, array: Any, index: Any) -> list[Any]:
            first, steps = code.address(array, index), range(0, rows * lanes.count, lanes.count)
            return [code.load(code.moved(first, step), code.row_type) for step in steps]

        return typed(lanes, lanes, (array, index), emit)

    return load


# (array, index): consecutive numbers from that index on.
load_row, load_block = _define_load(1), _define_load(ROWS)
load_half_row = _define_load(1, ROW_BYTES // 2)  # it does not mix with whole rows


@intrinsic
def load_column(_: Any, array: Any, index: Any) -> Any:
    """`ROWS` consecutive numbers, each of which fills one row."""
    lanes = Lanes(array.dtype, ROWS)

    def emit(code: Emitter, array: Any, index: Any) -> list[Any]:
        first, kind = code.address(array, index), code.row_type.element
        return [code.splat(code.load(code.moved(first, row), kind)) for row in range(ROWS)]

    return typed(lanes, lanes, (array, index), emit)


@intrinsic
def store(_: Any, array: Any, index: Any, block: Any) -> Any:
    """Write a block's rows one after the other."""

    def emit(code: Emitter, array: Any, index: Any, block: Any) -> None:
        first = code.address(array, index)
        for row, vector in enumerate(code.rows(*block)):
            code.store(code.moved(first, row * code.lanes.count), vector)

    return typed(types.none, block, (array, index, block), emit)


@intrinsic
def add_column_products(_: Any, array: Any, index: Any, left: Any, right: Any) -> Any:
    """Add `left * right`, summed over the rows, to one row's worth of the array."""

    def emit(code: Emitter, array: Any, index: Any, left: Any, right: Any) -> None:
        address = code.address(array, index)
        total = code.load(address, code.row_type)
        for factors in zip(code.rows(*left), code.rows(*right), strict=True):
            total = code.call("fmuladd", *factors, total)
        code.store(address, total)

    return typed(types.none, left, (array, index, left, right), emit)


@intrinsic
def add_row(_: Any, array: Any, index: Any, row: Any) -> Any:
    """Add one row to the array, which may be of another precision."""

    def emit(code: Emitter, array: Any, index: Any, row: Any) -> None:
        code.accumulate(code.address(array, index), code.rows(*row)[0])

    return typed(types.none, row, (array, index, row), emit)


@intrinsic
def add_row_sums(_: Any, array: Any, index: Any, block: Any) -> Any:
    """Add each row's sum to consecutive entries of the array."""

    def emit(code: Emitter, array: Any, index: Any, block: Any) -> None:
        code.accumulate(code.address(array, index), code.fold(code.rows(*block), code.builder.fadd))

    return typed(types.none, block, (array, index, block), emit)


@intrinsic
def keep_row_minima(_: Any, array: Any, index: Any, block: Any) -> Any:
    """Lower consecutive entries of the array to each row's minimum."""

    def emit(code: Emitter, array: Any, index: Any, block: Any) -> None:
        address, minima = code.address(array, index), code.fold(code.rows(*block), code.smaller)
        code.store(address, code.smaller(code.load(address, minima.type), minima))

    return typed(types.none, block, (array, index, block), emit)


def _transposed(code: Emitter, rows: list[Any]) -> list[Any]:
    half = SQUARE // 2
    weave = [index // 2 + index % 2 * SQUARE for index in range(SQUARE)]
    for _ in range(SQUARE.bit_length() - 1):  # perfect shuffles, log2(SQUARE) times
        rows = [
            code.shuffle(rows[row // 2], rows[row // 2 + half], [i + row % 2 * half for i in weave])
            for row in range(SQUARE)
        ]
    return rows


@intrinsic
def evaluate_polynomials(_: Any, table: Any, which: Any, places: Any, start: Any) -> Any:
    """Replace `SQUARE` places by the value there of each one's own polynomial.

    `which` has 32 bits, and names its row of the table: `SQUARE` terms, the lowest first.
    """

    def emit(code: Emitter, table: Any, which: Any, places: Any, start: Any) -> None:
        build, kind = code.builder, ir.VectorType(code.row_type.element, SQUARE)
        numbers, places, rows = code.address(which, start), code.address(places, start), []
        for step in range(SQUARE):
            row = build.zext(code.load(code.moved(numbers, step), ir.IntType(32)), cgutils.intp_t)
            index = types.UniTuple(types.intp, 2), cgutils.pack_array(build, [row, row.type(0)])
            rows.append(code.load(code.address(table, index), kind))
        x, (*terms, value) = code.load(places, kind), _transposed(code, rows)
        for term in reversed(terms):
            value = code.call("fmuladd", value, x, term)
        code.store(places, value)

    return typed(types.none, Lanes(table.dtype, 1), (table, which, places, start), emit)


@intrinsic
def add_transposed_square(_: Any, source: Any, start: Any, target: Any, place: Any) -> Any:
    """Add the transpose of `SQUARE` x `SQUARE` entries on the source's last axes to the target."""

    def emit(code: Emitter, source: Any, start: Any, target: Any, place: Any) -> None:
        kind = ir.VectorType(code.row_type.element, SQUARE)
        start, place = code.address(source, start), code.address(target, place)
        rows = [code.load(code.moved(start, down=row), kind) for row in range(SQUARE)]
        for row, vector in enumerate(_transposed(code, rows)):
            code.accumulate(code.moved(place, down=row), vector)

    return typed(types.none, Lanes(source.dtype, 1), (source, start, target, place), emit)


@intrinsic
def aligned_zeros(_: Any, shape: Any, like: Any) -> Any:
    """Zeros that start on a cache line, as a vector that straddles two costs two loads.

    The caller's stack is aligned too, for the registers that spill there.
    """
    kind = types.Array(like.dtype, len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.function.attributes.alignstack = _CACHE_LINE
        builder.function.attributes.add("nounwind")  # llvmlite drops an alignment that stands alone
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
