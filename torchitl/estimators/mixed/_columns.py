"""The columns of a table, and whether each is searched as numbers or counted as labels."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from torchitl.estimators._input.arrays import as_columns, check_paired
from torchitl.estimators._input.samples import as_floats
from torchitl.estimators._input.symbols import Symbols, encode, join, symbol_columns
from torchitl.estimators._input.times import as_times
from torchitl.estimators.continuous._ksg import Variable
from torchitl.estimators.continuous._scales import tame
from torchitl.estimators.continuous._ties import has_ties, levels_of

_ROWS_PER_CELL = 10  # on average, for numbers to be counted rather than searched


class Column:
    """Labels, as their codes, or numbers. Columns of different streams break ties independently."""

    def __init__(self, values: np.ndarray | Symbols, seed: int, stream: int) -> None:
        self.values, self.seed, self.stream = values, seed, stream

    def __len__(self) -> int:
        return len(self.values.codes if isinstance(self.values, Symbols) else self.values)

    @property
    def is_numeric(self) -> bool:
        return not isinstance(self.values, Symbols)

    @cached_property
    def labels(self) -> Symbols | None:
        """`None` for numbers that are too varied to be counted."""
        if isinstance(self.values, Symbols):
            return self.values
        if not has_ties(ordered := np.sort(self.values)):
            return None
        levels = levels_of(ordered)[0]
        if len(levels) > max(1, len(self) / _ROWS_PER_CELL):
            return None
        return Symbols(np.searchsorted(levels[1:], self.values, "right"), len(levels))

    @cached_property
    def points(self) -> np.ndarray:
        """The numbers, fit for a neighbour search."""
        return tame(np.asarray(self.values), self.seed, self.stream)

    def part(self, rows: slice | np.ndarray, stream: int) -> "Column":
        """Some of the rows, as a column of their own."""
        values = self.values
        return Column(
            values.take(rows) if isinstance(values, Symbols) else values[rows], self.seed, stream
        )


def read_variables(named: Mapping[str, Any], seed: int) -> list[list[Column]]:
    """The columns of each of several variables that were observed together."""
    variables, stream = [], 0
    for name, table in named.items():
        variables.append(
            [Column(each, seed, stream + i) for i, each in enumerate(read(name, table))]
        )
        stream += len(variables[-1])
    check_paired(dict(zip(named, (each[0] for each in variables), strict=True)), *named.values())
    return variables


def read(name: str, table: Any) -> Iterator[np.ndarray | Symbols]:
    """Each column in turn: text, categories and booleans as labels, and the rest as numbers."""
    if hasattr(table, "columns") and hasattr(table, "items") and table.size:
        for label, column in table.items():
            yield from read(f"{name}[{label!r}]", column)
    elif sparse.issparse(table):
        for index, column in enumerate(sparse.csr_array(table.T)):
            yield from read(f"{name}[:, {index}]", column.toarray().ravel())
    elif isinstance(table, str | bytes) or getattr(table, "dtype", None) == "category":
        yield encode(name, symbol_columns(name, table)[0])
    else:
        columns = as_columns(name, table)
        for index, column in enumerate(columns):
            yield _by_dtype(name if len(columns) == 1 else f"{name}[:, {index}]", column)


def _by_dtype(name: str, column: np.ndarray) -> np.ndarray | Symbols:
    if (column := as_times(name, column)).dtype == object:
        kinds = set(map(type, column))
        if all(hasattr(kind, "__float__") and not issubclass(kind, str) for kind in kinds):
            return as_floats({name: column})[0]
        symbols = encode(name, column)  # refuses missing values first
        if any(issubclass(kind, numbers.Number) for kind in kinds):
            raise ValueError(
                f"{name} mixes numbers with other values; make all numbers, or all str for labels"
            )
        return symbols
    return encode(name, column) if column.dtype.kind in "bUST" else as_floats({name: column})[0]


def as_variables(*variables: Sequence[Column]) -> list[Variable]:
    """Numbers with few values are counted too, the fewest first, while the table stays full.

    That changes only how precise the estimate is, not what it estimates.
    """
    # Among equals the condition, which comes last, gains most by it.
    columns = [column for variable in reversed(variables) for column in variable]
    size = len(columns[0])
    candidates = [(each, labels) for each in columns if (labels := each.labels) is not None]
    cells, counted = Symbols.constant(size), {}
    for column, labels in sorted(candidates, key=lambda pair: (pair[0].is_numeric, pair[1].size)):
        finer = join(cells, labels)
        if not column.is_numeric or labels.size == 1 or finer.occupied() * _ROWS_PER_CELL <= size:
            cells, counted[column] = finer, labels
    return [
        Variable(
            np.array([each.points for each in variable if each not in counted]).reshape(-1, size),
            join(Symbols.constant(size), *(counted[each] for each in variable if each in counted)),
        )
        for variable in variables
    ]
