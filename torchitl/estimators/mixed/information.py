"""Mutual information of variables of any type: plain, conditional, and column by column."""

import itertools
import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from torchitl._core.threads import thread_count, thread_map
from torchitl.estimators._input.arguments import as_fewer_than, as_seed, nats_per_unit
from torchitl.estimators._input.arrays import check_paired
from torchitl.estimators.continuous._ksg import Variable, information
from torchitl.estimators.mixed._columns import (
    Missing,
    as_variables,
    complete_rows,
    read,
    read_variables,
    without_gaps,
)
from torchitl.estimators.mixed._projections import best_information

Result = TypeVar("Result")

_NANOSECONDS_PER_ROW = 200  # of one column


def mutual_information(
    x: Any, y: Any, *, missing: Missing = "raise", base: float = math.e, seed: int = 0
) -> float:
    """The mutual information to start with: for numbers and labels, in few dimensions or many.

    Text, categories and booleans are labels, and everything else is a number. Labels alone are
    counted, less what chance would give. With numbers there are several estimates, none of which
    should exceed the truth: by neighbours, by a Gaussian copula, by neighbours among the most
    correlated smooth functions of x and y, and by a table's best column alone. The one with the
    highest lower confidence bound is returned, or 0 if it is less.

    Args:
        x: Samples, `(N,)` or `(N, d)`. The columns of a DataFrame may differ in type.
        y: Samples, `(N,)` or `(N, e)`.
        missing: What NaN, NA, NaT and `None` mean. `"keep"` counts them as one more value, and
            `"drop"` leaves out the rows that have one.
        base: Base of the logarithm; 2 gives bits.
        seed: For ordering tied values, and for splitting the rows.

    >>> x, noise = np.random.default_rng(0).normal(size=(2, 5000, 20))
    >>> round(mutual_information(x, x + 3 * noise), 1)  # 1.05 in theory
    1.1
    """
    unit, seed = nats_per_unit(base), as_seed(seed)
    first, second = without_gaps(*read_variables({"x": x, "y": y}, missing, seed))
    return max(0.0, best_information(first, second, seed)) / unit


def conditional_mutual_information(
    x: Any,
    y: Any,
    z: Any,
    *,
    k: int = 3,
    missing: Missing = "raise",
    base: float = math.e,
    seed: int = 0,
) -> float:
    """What x tells about y beyond z: `ψ(k) + mean [ψ(n_z) - ψ(n_xz) - ψ(n_yz)]`, or 0 if less.

    Around each sample, a cube reaches to the k-th neighbour, and each n counts the samples inside
    it in some of the coordinates (Frenzel and Pompe, 2007). The linear trend along z is first
    taken off x and y, which changes only the bias. Types are read as by `mutual_information`, and
    neighbours are sought among equal labels.

    Args:
        x: Samples, `(N,)` or `(N, d)`.
        y: Samples, `(N,)` or `(N, e)`.
        z: The condition, `(N,)` or `(N, f)`.
        k: Which neighbour. A further one lowers the spread and raises the bias.
        missing: As in `mutual_information`.
        base: Base of the logarithm.
        seed: For ordering tied values.

    >>> z, a, b = np.random.default_rng(0).normal(size=(3, 5000))
    >>> round(conditional_mutual_information(z + a, z + a + b, z, base=2), 1)  # 0.5 in theory
    0.5
    """
    unit, seed = nats_per_unit(base), as_seed(seed)
    variables = as_variables(*read_variables({"x": x, "y": y, "z": z}, missing, seed))
    k = as_fewer_than("k", k, len(variables[0].labels.codes))
    return max(0.0, information(*variables, k=k, seed=seed)) / unit


def feature_information(
    X: Any, y: Any, *, k: int = 3, missing: Missing = "raise", base: float = math.e, seed: int = 0
) -> Any:
    """The mutual information of each column of X with y: an array, or a Series for a DataFrame.

    Each is estimated as by `knn_mutual_information`, with types read as by `mutual_information`.
    A column whose labels never repeat, such as a name, scores 0. This works as the score function
    of scikit-learn's `SelectKBest`.

    Args:
        X: The table, `(N, d)`. It may be sparse, and a DataFrame's columns may differ in type.
        y: The target, `(N,)` or `(N, e)`.
        k: Which neighbour. A further one lowers the spread and raises the bias.
        missing: As in `mutual_information`. With `"drop"` each column keeps the rows in which it
            and y are known, and scores NaN if there are k or fewer.
        base: Base of the logarithm.
        seed: For ordering tied values.

    >>> X = np.random.default_rng(0).normal(size=(5000, 3))
    >>> feature_information(X, np.where(X[:, 1] > 0, "yes", "no"), base=2).round(1).tolist()
    [0.0, 1.0, 0.0]
    """
    unit, seed = nats_per_unit(base), as_seed(seed)

    def score(column: Variable, target: Variable) -> float:
        return max(0.0, information(column, target, k=k, seed=seed)) / unit

    scores = for_each_column(score, X, y, k=k, missing=missing, seed=seed)
    return like_columns(X, [math.nan if each is None else each for each in scores])


def for_each_column(
    measure: Callable[[Variable, Variable], Result],
    table: Any,
    y: Any,
    *,
    k: int,
    missing: Missing,
    seed: int,
) -> list[Result | None]:
    """Measure each column against y, unless its gaps leave k rows or fewer.

    Each thread takes the next column when it is free.
    """
    target = list(read("y", y, missing, seed, itertools.count(1)))
    # One at a time, as a sparse table may not fit in memory whole.
    unread = read("X", table, missing, seed, itertools.repeat(0))
    ahead = list(itertools.islice(unread, thread_count(len(target[0]) * _NANOSECONDS_PER_ROW)))
    check_paired({"X": ahead[0], "y": target[0]}, table, y)
    as_fewer_than("k", k, len(without_gaps(target)[0][0]))
    queue, lock, stop = (
        enumerate(itertools.chain(ahead, unread)),
        threading.Lock(),
        threading.Event(),
    )
    results: dict[int, Result | None] = {}

    def take() -> tuple[int, Any] | None:
        with lock:
            return None if stop.is_set() else next(queue, None)

    def work(_: object) -> None:
        try:
            for index, column in iter(take, None):
                enough = column.gaps is None or complete_rows([column], target).sum() > k
                results[index] = measure(*as_variables([column], target)) if enough else None
        finally:
            stop.set()  # an error or Ctrl-C in one thread ends the others

    thread_map(work, ahead)
    return [results[index] for index in range(len(results))]


def like_columns(table: Any, values: Any) -> Any:
    """One value a column: a Series for a DataFrame, and otherwise an array."""
    if not (hasattr(table, "columns") and hasattr(table, "axes")):
        return np.array(values)
    import pandas as pd

    return pd.Series(values, table.columns)
