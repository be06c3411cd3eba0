"""SIMD registers as a numba type.

The auto-vectoriser does not keep a block of a matrix in registers, which is what makes a sum over
pairs run at the arithmetic limit. A `Lanes` value is such a block: one row or `ROWS` rows of
`lane_count(dtype)` numbers. `+`, `-`, `*` and `fma` broadcast over scalars, one row and `ROWS`
rows, and are never reordered or contracted. `lane_math` and `lane_memory` have the other
operations.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from torchitl._core.private import cgutils, target_features

# Not the host's own, or code that was cached for a generic processor could have another width.
_FEATURES = target_features()
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
ROW_BYTES = 2 * REGISTER_BYTES
ROWS = 8 if REGISTER_BYTES == 64 else 4  # a block takes half of the registers

_INT32 = ir.IntType(32)


def lane_count(dtype: np.dtype) -> int:
    """How many numbers one row holds."""
    return ROW_BYTES // dtype.itemsize


FLOAT64_LANES = lane_count(np.dtype(np.float64))


class Lanes(types.Type):
    def __init__(self, dtype: Any, rows: int, row_bytes: int = ROW_BYTES) -> None:
        self.dtype, self.rows = dtype, rows
        self.count = 8 * row_bytes // dtype.bitwidth
        super().__init__(f"Lanes({dtype}, {rows}, {self.count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        row = ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), lanes.count)
        super().__init__(manager, lanes, ir.ArrayType(row, lanes.rows))


@functools.cache
def _vector(element: Any, numbers: tuple[float, ...]) -> Any:
    """A constant. Spelling one out takes llvmlite far longer than an instruction."""
    return ir.VectorType(element, len(numbers))([element(number) for number in numbers])


class Address(NamedTuple):
    pointer: Any
    width: Any  # the length of the array's last axis
    ends: Any  # of the array, where indices are checked


class Emitter:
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

    def constant(self, number: float, element: Any = None) -> Any:
        return _vector(element or self.row_type.element, (number,) * self.lanes.count)

    def shuffle(self, left: Any, right: Any, picks: Any) -> Any:
        return self.builder.shuffle_vector(left, right, _vector(_INT32, tuple(picks)))

    def smaller(self, left: Any, right: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered("<", left, right), left, right)

    def call(self, name: str, *operands: Any) -> Any:
        kind = operands[0].type
        lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
        function = cgutils.get_or_insert_function(
            self.builder.module,
            ir.FunctionType(kind, [kind] * len(operands)),
            f"llvm.{name}.{lanes}f{self.lanes.dtype.bitwidth}",
        )
        return self.builder.call(function, operands)

    def address(self, array: tuple[Any, Any], index: tuple[Any, Any]) -> Address:
        """Of the entry at the index. numba's own way emits several times the instructions."""
        build, (kind, value) = self.builder, array
        assert kind.layout == "C", "lanes need a contiguous array"
        field = self.context.data_model_manager[kind].get_field_position
        data, offset = build.extract_value(value, field("data")), cgutils.intp_t(0)
        for axis, own in zip(range(kind.ndim), index[0], strict=True):
            step = self.context.cast(build, build.extract_value(index[1], axis), own, types.intp)
            width = build.extract_value(value, [field("shape"), axis])
            offset = build.add(build.mul(offset, width), step) if axis else step
        ends = None
        if config.BOUNDSCHECK:
            ends = data, build.gep(data, [build.extract_value(value, field("nitems"))])
        return Address(build.gep(data, [offset]), width, ends)

    def moved(self, address: Address, step: int = 0, down: int = 0) -> Address:
        """Along the last axis, or down the one before it."""
        offset = self.builder.mul(address.width, address.width.type(down)) if down else _INT32(step)
        return address._replace(pointer=self.builder.gep(address.pointer, [offset]))

    def load(self, address: Address, kind: Any) -> Any:
        return self.builder.load(self._pointer(address, kind), align=4)

    def store(self, address: Address, vector: Any) -> None:
        self.builder.store(vector, self._pointer(address, vector.type), align=4)

    def _pointer(self, address: Address, kind: Any) -> Any:
        """Under `NUMBA_BOUNDSCHECK=1`, what it points to must lie within its array."""
        build = self.builder
        pointer = build.bitcast(address.pointer, kind.as_pointer())
        if address.ends:
            ends = *address.ends, pointer, build.gep(pointer, [_INT32(1)])
            low, high, first, end = (build.ptrtoint(each, cgutils.intp_t) for each in ends)
            outside = build.or_(
                build.icmp_unsigned("<", first, low), build.icmp_unsigned(">", end, high)
            )
            with build.if_then(outside):
                self.context.call_conv.return_user_exc(build, IndexError, ("lanes out of bounds",))
        return pointer

    def accumulate(self, address: Address, vector: Any) -> None:
        kind = ir.VectorType(address.pointer.type.pointee, vector.type.count)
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


def typed(result: Any, lanes: Lanes, kinds: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """The signature and code of an intrinsic. `emit` gets each argument as (type, value)."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emitted = emit(Emitter(context, builder, lanes), *zip(signature.args, values, strict=True))
        return cgutils.pack_array(builder, emitted) if isinstance(result, Lanes) else emitted

    return result(*kinds), generate


def rowwise(kinds: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """An intrinsic that applies `emit` to each row of its broadcast operands."""
    lanes = max((kind for kind in kinds if isinstance(kind, Lanes)), key=lambda kind: kind.rows)

    def emit_rows(code: Emitter, *operands: Any) -> list[Any]:
        return [
            emit(code, *row) for row in zip(*(code.rows(*each) for each in operands), strict=True)
        ]

    return typed(lanes, lanes, kinds, emit_rows)


def _define_operator(python_operator: Any, instruction: str) -> None:
    """Not as an overload, of which numba would compile a function for each pair of types."""

    def emit(code: Emitter, *row: Any) -> Any:
        return getattr(code.builder, instruction)(*row)

    def result_type(left: Any, right: Any) -> Any:
        if isinstance(left, Lanes) or isinstance(right, Lanes):
            return rowwise((left, right), emit)[0].return_type
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return rowwise(signature.args, emit)[1](context, builder, signature, values)

    type_callable(python_operator)(lambda context: result_type)
    for kinds in (Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes):
        lower_builtin(python_operator, *kinds)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


@intrinsic
def lanes_of(_: Any, like: Any) -> Any:
    """`lane_count` of the array's dtype, as a constant."""
    lanes = Lanes(like.dtype, 1)
    return typed(
        types.intp,
        lanes,
        (like,),
        lambda code, _: code.context.get_constant(types.intp, lanes.count),
    )
