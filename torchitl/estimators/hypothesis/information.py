"""P-values for the information in tables and series."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from torchitl.estimators._input.arguments import as_fewer_than, generator, nats_per_unit
from torchitl.estimators._input.symbols import Symbols
from torchitl.estimators.continuous._ksg import (
    Variable,
    information,
    raw_information,
    shuffle_within,
)
from torchitl.estimators.hypothesis._conditional import detrended, local_cells, with_propensities
from torchitl.estimators.hypothesis._permutations import Permutations
from torchitl.estimators.hypothesis.result import PermutationResult, permutation_pvalue
from torchitl.estimators.mixed._columns import Missing, as_variables, read_variables, without_gaps
from torchitl.estimators.mixed._projections import best_information
from torchitl.estimators.mixed.information import for_each_column, like_columns
from torchitl.estimators.mixed.transfer import delayed

_SHUFFLES = 2**32  # a stream of random numbers that no column uses


def mutual_information_test(
    x: Any,
    y: Any,
    *,
    permutations: int = 200,
    missing: Missing = "raise",
    base: float = math.e,
    seed: int = 0,
    progress: bool = True,
) -> PermutationResult:
    """`mutual_information`, and the chance of as much if x and y were independent.

    The rows must be independent of each other. For series, see `transfer_entropy_test`.

    Args:
        x: Samples, `(N,)` or `(N, d)`.
        y: Samples, `(N,)` or `(N, e)`.
        permutations: How often the rows of x are shuffled. Each costs one estimate.
        missing: As in the estimate.
        base: Base of the logarithm; 2 gives bits.
        seed: For the estimate, and for shuffling.
        progress: Show a bar if the test takes more than a few seconds.

    >>> x, noise = np.random.default_rng(0).normal(size=(2, 300))
    >>> mutual_information_test(x, x**2 + noise, permutations=99).pvalue
    0.01
    """
    unit, plan = nats_per_unit(base), Permutations.checked(permutations, seed, progress)
    first, second = without_gaps(*read_variables({"x": x, "y": y}, missing, plan.seed))
    random = generator(plan.seed, _SHUFFLES)

    def statistic(rows: np.ndarray) -> float:
        return best_information([each.part(rows, each.stream) for each in first], second, plan.seed)

    observed = statistic(np.arange(size := len(first[0])))
    permuted = (statistic(random.permutation(size)) for _ in range(plan.number))
    return PermutationResult(max(0.0, observed) / unit, _pvalue(observed, permuted, plan))


def conditional_mutual_information_test(
    x: Any,
    y: Any,
    z: Any,
    *,
    k: int = 10,
    permutations: int = 200,
    missing: Missing = "raise",
    base: float = math.e,
    seed: int = 0,
    progress: bool = True,
) -> PermutationResult:
    """`conditional_mutual_information`, and the chance of as much if z explained it all.

    What a smooth function of z explains is first taken off x and y. The rows of x then trade places
    only where z has equal labels and nearby numbers, in cells of three to five. Labels of x trade
    where z gives them like chances. With numbers in z the level is approximate, as that of any such
    test must be, and a little high where both x and y are labels.

    Args:
        x: Samples, `(N,)` or `(N, d)`.
        y: Samples, `(N,)` or `(N, e)`.
        z: The condition, `(N,)` or `(N, f)`.
        k: Which neighbour. A test gains from a further one than an estimate would take.
        permutations: How often the rows of x are shuffled. Each costs one estimate.
        missing: As in the estimate.
        base: Base of the logarithm.
        seed: For ordering tied values, and for shuffling.
        progress: Show a bar if the test takes more than a few seconds.

    >>> z, a, b = np.random.default_rng(0).normal(size=(3, 300))
    >>> conditional_mutual_information_test(z + a, z + a + b, z, permutations=99).pvalue
    0.01
    """
    unit, plan = nats_per_unit(base), Permutations.checked(permutations, seed, progress)
    first, second, given = as_variables(
        *read_variables({"x": x, "y": y, "z": z}, missing, plan.seed)
    )
    estimate = _estimate(first, second, given, k, plan) / unit
    first, second = (detrended(each, given, generator(plan.seed)) for each in (first, second))
    cells = local_cells(with_propensities(given, first.labels, generator(plan.seed)))
    shuffled = _shuffles(first, cells, plan)
    return PermutationResult(estimate, _rank(first, second, given, shuffled, k, plan))


def feature_information_test(
    X: Any,
    y: Any,
    *,
    k: int = 10,
    permutations: int = 200,
    missing: Missing = "raise",
    base: float = math.e,
    seed: int = 0,
    progress: bool = True,
) -> PermutationResult:
    """`feature_information`, and each column's chance of as much if it were independent of y.

    Both fields of the result hold one value a column. The p-values are not corrected for their
    number; scikit-learn's `SelectFdr` does that, and takes this as its score function.

    Args:
        X: The table, `(N, d)`.
        y: The target, `(N,)` or `(N, e)`.
        k: Which neighbour. A test gains from a further one than an estimate would take.
        permutations: How often each column is shuffled. Each costs one estimate.
        missing: As in the estimate.
        base: Base of the logarithm.
        seed: For ordering tied values, and for shuffling.
        progress: Show a bar for each column that takes more than a few seconds.

    >>> X = np.random.default_rng(0).normal(size=(300, 2))
    >>> (feature_information_test(X, X[:, 1] > 0, permutations=99).pvalue < 0.05).tolist()
    [False, True]
    """
    unit, plan = nats_per_unit(base), Permutations.checked(permutations, seed, progress)

    def test(column: Variable, target: Variable) -> PermutationResult:
        nothing = Variable.empty(len(column.labels.codes))
        estimate = _estimate(column, target, nothing, k, plan) / unit
        shuffled = _shuffles(column, nothing.labels, plan)
        return PermutationResult(estimate, _rank(column, target, nothing, shuffled, k, plan))

    results = for_each_column(test, X, y, k=k, missing=missing, seed=plan.seed)
    fields = zip(*(each or (math.nan, math.nan) for each in results), strict=True)
    return PermutationResult(*(like_columns(X, field) for field in fields))


def transfer_entropy_test(
    source: Any,
    target: Any,
    *,
    lag: int = 1,
    source_history: int = 1,
    target_history: int = 1,
    k: int = 10,
    permutations: int = 200,
    missing: Missing = "raise",
    base: float = math.e,
    seed: int = 0,
    progress: bool = True,
) -> PermutationResult:
    """`transfer_entropy`, and the chance of as much with the source out of step.

    What a smooth function of the target's past explains is taken off both series. The source is
    then rotated by random shifts, which keep the memory of each.

    Args:
        source: A series, `(N,)` or `(N, d)`.
        target: A series at the same steps, `(N,)` or `(N, e)`.
        lag, source_history, target_history: As in `transfer_entropy`.
        k: Which neighbour. A test gains from a further one than an estimate would take.
        permutations: How many shifts. Each costs one estimate.
        missing: As in the estimate.
        base: Base of the logarithm.
        seed: For ordering tied values, and for the shifts.
        progress: Show a bar if the test takes more than a few seconds.

    >>> source, noise = np.random.default_rng(0).normal(size=(2, 300))
    >>> transfer_entropy_test(source, np.roll(source, 1) + noise, permutations=99).pvalue
    0.01
    """
    unit, plan = nats_per_unit(base), Permutations.checked(permutations, seed, progress)
    past, present, own_past = delayed(
        source,
        target,
        lag=lag,
        source_history=source_history,
        target_history=target_history,
        missing=missing,
        seed=plan.seed,
    )
    estimate = _estimate(past, present, own_past, k, plan) / unit
    past, present = (detrended(each, own_past, generator(plan.seed)) for each in (past, present))
    steps = np.arange(len(past.labels.codes))
    shifts = generator(plan.seed, _SHUFFLES).permutation(steps[1:])[: plan.number]
    rotated = (past.take(np.roll(steps, shift)) for shift in shifts)
    return PermutationResult(estimate, _rank(past, present, own_past, rotated, k, plan))


def _estimate(x: Variable, y: Variable, z: Variable, k: int, plan: Permutations) -> float:
    k = as_fewer_than("k", k, len(x.labels.codes))
    return max(0.0, information(x, y, z, k=k, seed=plan.seed))


def _rank(
    x: Variable, y: Variable, z: Variable, shuffled: Iterable[Variable], k: int, plan: Permutations
) -> float:
    """The p-value of x's information among that of its shuffles."""
    statistic = partial(raw_information, y=y, z=z, k=k, seed=plan.seed)
    return _pvalue(statistic(x), map(statistic, shuffled), plan)


def _pvalue(observed: float, permuted: Iterable[float], plan: Permutations) -> float:
    values = []
    with plan.bar() as bar:
        for value in permuted:
            values.append(value)
            bar.update()
    return permutation_pvalue(observed, values, scale=1.0)


def _shuffles(x: Variable, cells: Symbols, plan: Permutations) -> Iterable[Variable]:
    random = generator(plan.seed, _SHUFFLES)
    return (x.take(shuffle_within(cells, random)) for _ in range(plan.number))
