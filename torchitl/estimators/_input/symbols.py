"""Number the symbols of discrete data, so that counting them is one pass over small integers."""

import math
from typing import Any, NamedTuple

import numpy as np

from torchitl._core.jit import jit
from torchitl.estimators._input.arrays import (
    as_columns,
    check_finite,
    check_paired,
    check_present,
    is_missing,
)
from torchitl.estimators._input.hashing import number_keys

_PROBES = 2048  # values that tell how varied a long column is


class Symbols(NamedTuple):
    """A sequence of codes in `range(size)`. Not every code need occur."""

    codes: np.ndarray
    size: int

    @classmethod
    def constant(cls, length: int) -> "Symbols":
        """A sequence of one symbol."""
        return cls(np.zeros(length, np.int64), 1)

    def counts(self) -> np.ndarray:
        """How often each code occurs."""
        counts = np.zeros(self.size, np.int64)
        _count(self.codes, counts)
        return counts

    def occupied(self) -> int:
        """How many different codes occur."""
        return int(np.count_nonzero(self.counts())) if self.size > 1 else 1

    def order(self) -> np.ndarray:
        """The positions, grouped by code. The narrowest type lets this be a radix sort."""
        return np.argsort(self.codes.astype(np.min_scalar_type(self.size)), kind="stable")

    def take(self, positions: slice | np.ndarray) -> "Symbols":
        """The sequence at these positions."""
        return Symbols(self.codes[positions], self.size)


def as_symbols(name: str, values: Any) -> Symbols:
    """Encode the characters of a string, the items of an `(N,)` or the rows of an `(N, d)`."""
    return _encode_rows(name, symbol_columns(name, values))


def as_paired_symbols(x: Any, y: Any) -> tuple[Symbols, Symbols]:
    """Encode two sequences of equal length."""
    first, second = as_symbols("x", x), as_symbols("y", y)
    check_paired({"x": first.codes, "y": second.codes}, x, y)
    return first, second


def count_symbols(name: str, values: Any) -> np.ndarray:
    """How often each symbol occurs, in any order and perhaps with zeros."""
    columns = symbol_columns(name, values)
    if len(columns) > 1 or not _sorts_faster(columns[0]):
        return _encode_rows(name, columns).counts()
    ordered = np.sort(columns[0])
    if not np.isfinite(ordered[[0, -1]]).all():
        check_finite(name, columns[0])
    ordered = ordered.astype(np.float64 if ordered.dtype.kind == "f" else np.int64, copy=False)
    lengths = np.empty(len(ordered))
    return lengths[: _measure_runs(ordered, lengths)]


def encode(name: str, column: np.ndarray) -> Symbols:
    """Encode a one-dimensional array of any dtype."""
    kind = column.dtype.kind
    if kind in "biumM":
        check_present(name, column)
        return _encode_integers(column.astype(np.int64, copy=False))
    if kind == "f":
        check_finite(name, column)
        return _hash((column.astype(np.float64) + 0.0).view(np.int64))  # -0.0 + 0.0 is 0.0
    if kind == "c":
        return join(encode(name, column.real), encode(name, column.imag))
    if kind in "US":
        return _encode_text(np.ascontiguousarray(column))
    return _encode_objects(name, column.tolist())


def join(first: Symbols, *others: Symbols) -> Symbols:
    """The sequence of tuples, as one sequence of symbols."""
    for other in others:
        if first.size == 1 or other.size == 1:
            first = other if first.size == 1 else first
            continue
        pairs, size = first.codes * other.size + other.codes, first.size * other.size
        first = Symbols(pairs, size) if _fits_table(size, pairs) else _hash(pairs)
    return first


def contingency(x: Symbols, y: Symbols) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The occupied cells of the table of x against y: their rows, columns and counts."""
    if _fits_table(x.size * y.size, x.codes):
        table = np.zeros((x.size, y.size), np.int64)
        _count_pairs(x.codes, y.codes, table)
        rows, columns = table.nonzero()
        return rows, columns, table[rows, columns]
    cells, counts = np.unique(x.codes * y.size + y.codes, return_counts=True)
    return *np.divmod(cells, y.size), counts


def symbol_columns(name: str, values: Any) -> list[np.ndarray]:
    """`as_columns`, where a string is a column of its characters."""
    if isinstance(values, str):
        values = np.frombuffer(values.encode("utf-32-le", "surrogatepass"), np.uint32)
    elif isinstance(values, bytes | bytearray):
        values = np.frombuffer(values, np.uint8)
    return as_columns(name, values)


def _encode_rows(name: str, columns: list[np.ndarray]) -> Symbols:
    return join(*(encode(name, column) for column in columns))


def _sorts_faster(column: np.ndarray) -> bool:
    """Whether these numbers lie far apart, and are too varied for a hash table in the cache."""
    if column.dtype.kind not in "iuf" or len(column) < 16 * _PROBES:
        return False
    probes = np.sort(column[:: len(column) // _PROBES])
    if column.dtype.kind != "f" and int(probes[-1]) - int(probes[0]) < len(column):
        return False
    return int(np.count_nonzero(probes[1:] == probes[:-1])) < _PROBES / 40


def _fits_table(size: int, codes: np.ndarray) -> bool:
    return size <= len(codes) + 1024


def _encode_integers(values: np.ndarray) -> Symbols:
    values = np.ascontiguousarray(values)
    lowest, highest = int(values.min()), int(values.max())
    if _fits_table(size := highest - lowest + 1, values):
        return Symbols(values - lowest if lowest else values, size)
    return _hash(values)


def _encode_text(column: np.ndarray) -> Symbols:
    """Pack the characters tightly into 64-bit words, and join those like any other columns."""
    characters = column.view(np.uint32 if column.dtype.kind == "U" else np.uint8)
    narrow = np.min_scalar_type(characters.max())
    width, per_word = len(characters) // len(column), 8 // narrow.itemsize
    packed = np.zeros((len(column), width + -width % per_word), narrow)
    packed[:, :width] = characters.reshape(-1, width)
    return join(*map(_encode_integers, packed.view(np.int64).T))


def _encode_objects(name: str, items: list) -> Symbols:
    try:
        numbers = {item: code for code, item in enumerate(dict.fromkeys(items))}
    except TypeError as error:
        raise ValueError(f"{name} must hold hashable symbols: {error}") from error
    for item in numbers:
        if is_missing(item) or (isinstance(item, float | np.floating) and math.isinf(item)):
            shown = "NaN" if isinstance(item, float) and math.isnan(item) else item
            raise ValueError(f"{name} must have no missing or infinite values, got {shown}")
    return Symbols(np.fromiter(map(numbers.__getitem__, items), np.int64, len(items)), len(numbers))


def _hash(keys: np.ndarray) -> Symbols:
    codes = np.empty(len(keys), np.int64)  # NumPy's large pages fault less often than numba's
    return Symbols(codes, number_keys(keys.view(np.uint64), codes))


@jit
def _count(codes: np.ndarray, counts: np.ndarray) -> None:
    for i in range(len(codes)):
        counts[np.uint64(codes[i])] += 1


@jit
def _measure_runs(ordered: np.ndarray, lengths: np.ndarray) -> int:
    """Fill in the lengths of the runs of equal values, and return how many there are."""
    run, lengths[0], length = 0, 1, 1
    for i in range(1, len(ordered)):
        same = ordered[i] == ordered[i - 1]
        run += 1 - same
        lengths[np.uint64(run)] = length = length * same + 1
    return run + 1


@jit
def _count_pairs(rows: np.ndarray, columns: np.ndarray, table: np.ndarray) -> None:
    for i in range(len(rows)):
        table[np.uint64(rows[i]), np.uint64(columns[i])] += 1
