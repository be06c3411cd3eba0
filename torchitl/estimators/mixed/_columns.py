"""The columns of a table, and whether each is searched as numbers or counted as labels."""

import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy import sparse

from torchitl.estimators._input.arguments import check_choice
from torchitl.estimators._input.arrays import as_columns, check_paired, find_missing
from torchitl.estimators._input.samples import as_floats
from torchitl.estimators._input.symbols import Symbols, encode, join, symbol_columns
from torchitl.estimators._input.times import as_times
from torchitl.estimators.continuous._ksg import Variable
from torchitl.estimators.continuous._scales import tame
from torchitl.estimators.continuous._ties import has_ties, levels_of

Missing = Literal["raise", "keep", "drop"]

_ROWS_PER_CELL = 10  # on average, for numbers to be counted rather than searched


class Column:
    """Labels, as their codes, or numbers. Columns of different streams break ties independently."""

    def __init__(
        self, values: np.ndarray | Symbols, seed: int, stream: int, gaps: np.ndarray | None = None
    ) -> None:
        self.values, self.seed, self.stream = values, seed, stream
        self.gaps = gaps  # the rows that `without_gaps` leaves out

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
        values = self.values.take(rows) if isinstance(self.values, Symbols) else self.values[rows]
        return Column(values, self.seed, stream, None if self.gaps is None else self.gaps[rows])


def read_variables(named: Mapping[str, Any], missing: Missing, seed: int) -> list[list[Column]]:
    """The columns of each of several variables that were observed together."""
    streams = itertools.count()
    variables = [list(read(name, table, missing, seed, streams)) for name, table in named.items()]
    check_paired(dict(zip(named, (each[0] for each in variables), strict=True)), *named.values())
    return variables


def read(
    name: str, table: Any, missing: Missing, seed: int, streams: Iterator[int]
) -> Iterator[Column]:
    """Each column in turn: text, categories and booleans as labels, and the rest as numbers."""
    check_choice("missing", missing, "raise", "keep", "drop")
    for title, column, convert in _split(name, table):
        if not (gaps := find_missing(column)).any():
            yield Column(convert(title, column), seed, next(streams))
            continue
        if missing == "raise":
            raise ValueError(
                f"{title} has missing values in {gaps.sum()} of {len(gaps)} rows; pass "
                "missing='keep' to count NaN, NA, NaT and None as one more value, or "
                "missing='drop' to leave those rows out"
            )
        filled = np.zeros(len(gaps)) if gaps.all() else _fill(convert(title, column[~gaps]), gaps)
        yield Column(filled, seed, next(streams), gaps if missing == "drop" else None)


def complete_rows(*variables: Sequence[Column]) -> np.ndarray:
    """Which rows are left by `missing="drop"`."""
    complete = np.ones(len(variables[0][0]), bool)
    for column in itertools.chain(*variables):
        if column.gaps is not None:
            complete &= ~column.gaps
    return complete


def without_gaps(*variables: Sequence[Column]) -> Sequence[Sequence[Column]]:
    """The variables at their `complete_rows`."""
    if (rows := complete_rows(*variables)).all():
        return variables
    if rows.sum() < 2:
        raise ValueError(f"missing='drop' leaves {rows.sum()} of {len(rows)} rows")
    return [[each.part(rows, each.stream) for each in variable] for variable in variables]


def _split(name: str, table: Any) -> Iterator[tuple[str, np.ndarray, Callable]]:
    """Each column's name for messages, its values, and the function that converts them."""
    if hasattr(table, "columns") and hasattr(table, "items") and table.size:
        for label, column in table.items():
            yield from _split(f"{name}[{label!r}]", column)
    elif sparse.issparse(table):
        for index, column in enumerate(sparse.csr_array(table.T)):
            yield f"{name}[:, {index}]", column.toarray().ravel(), _by_dtype
    elif isinstance(table, str | bytes) or getattr(table, "dtype", None) == "category":
        yield name, symbol_columns(name, table)[0], encode
    else:
        columns = as_columns(name, table)
        for index, column in enumerate(columns):
            yield name if len(columns) == 1 else f"{name}[:, {index}]", column, _by_dtype


def _fill(known: np.ndarray | Symbols, gaps: np.ndarray) -> np.ndarray | Symbols:
    """Put a value in the gaps that occurs nowhere else. Which one changes no information."""
    if isinstance(known, Symbols):
        codes = np.full(len(gaps), known.size)
        codes[~gaps] = known.codes
        return Symbols(codes, known.size + 1)
    values = np.full(len(gaps), known.min() - (np.ptp(known) or abs(known[0]) + 1))
    values[~gaps] = known
    return values


def _by_dtype(name: str, column: np.ndarray) -> np.ndarray | Symbols:
    if (column := as_times(column)).dtype == object:
        kinds = set(map(type, column))
        if all(hasattr(kind, "__float__") and not issubclass(kind, str) for kind in kinds):
            return as_floats({name: column})[0]
        if any(issubclass(kind, numbers.Number) for kind in kinds):
            raise ValueError(
                f"{name} mixes numbers with other values; make all numbers, or all str for labels"
            )
        return encode(name, column)
    return encode(name, column) if column.dtype.kind in "bUST" else as_floats({name: column})[0]


def as_variables(*variables: Sequence[Column]) -> list[Variable]:
    """Numbers with few values are counted too, the fewest first, while the table stays full.

    That changes only how precise the estimate is, not what it estimates. Gaps are left out.
    """
    variables = tuple(without_gaps(*variables))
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
