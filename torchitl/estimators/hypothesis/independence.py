"""Whether two variables that were observed together are independent."""

from functools import partial
from typing import Any

import numpy as np

from torchitl._core.inputs import check_flag
from torchitl._core.jit import jit, jit_reordered
from torchitl._core.threads import split, thread_count, thread_map
from torchitl.estimators._input.arrays import check_paired
from torchitl.estimators._input.samples import as_sample
from torchitl.estimators._input.symbols import as_symbols
from torchitl.estimators.hypothesis._kernel import Kernel, runs
from torchitl.estimators.hypothesis._permutations import Advance, Permutations
from torchitl.estimators.hypothesis.result import PermutationResult
from torchitl.functional._joint import second_sigma

_ENTRIES_PER_BLOCK = 2**24
_MIN_ROWS_PER_BLOCK = 1024
_ENTRIES_PER_CALL = 2**28  # a fraction of a second, so that Ctrl-C and the bar stay prompt


def independence_test(
    x: Any,
    y: Any,
    sigma: Any = None,
    *,
    sigma_y: Any = None,
    discrete_y: bool = False,
    permutations: int = 1000,
    seed: int = 0,
    progress: bool = True,
) -> PermutationResult:
    """Test whether x and y are independent, by the Hilbert-Schmidt independence criterion.

    The statistic is `functional.hsic(x, y, sigma)`. It is compared with that of random pairings of
    the rows, so the test holds its level at any size, and under ties.

    Args:
        x: Independent samples, `(N,)` or `(N, d)`; the steps of a time series seldom are.
        y: The samples that go with them, in any dimension.
        sigma: The kernel's width: a number, one for each column, or a rule for each variable.
            By default each column is divided by its own `robust_rms`, so that units do not matter,
            and that rule then gives the width.
        sigma_y: y's own, if it differs.
        discrete_y: y holds class labels of any type.
        permutations: How many random pairings to compare with.
        seed: Of the pairings.
        progress: Show a bar once the test has run for three seconds.

    >>> import numpy as np
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> independence_test(x, noise).pvalue > 0.05, independence_test(x, x * noise).pvalue < 0.05
    (True, True)
    """
    pairings = Permutations.checked(permutations, seed, progress)
    check_flag("discrete_y", discrete_y)
    if discrete_y and sigma_y is not None:
        raise ValueError(f"class labels have no width, but got sigma_y={sigma_y!r} with discrete_y")
    of_x = Kernel.of_sample(as_sample("x", x), sigma)
    if discrete_y:
        of_y = Kernel.of_classes(as_symbols("y", y).codes)
    else:
        try:
            numbers = as_sample("y", y)
        except ValueError as error:
            raise ValueError(f"{error}; if y holds class labels, pass discrete_y=True") from None
        of_y = Kernel.of_sample(numbers, *second_sigma(sigma, sigma_y))
    check_paired({"x": of_x.points, "y": of_y.points}, x, y)

    if (left := of_x.thin_factor()) is not None and (right := of_y.thin_factor()) is not None:
        statistics = partial(_from_factors, left - left.mean(axis=0), right)
    else:
        statistics = partial(_from_blocks, of_x, of_y)
    as_given = np.arange(len(of_x.points), dtype=np.uint32)
    return pairings.test(statistics, as_given, of_x.magnitude() * of_y.magnitude())


def _from_factors(
    centred: np.ndarray, other: np.ndarray, orders: np.ndarray, advance: Advance
) -> np.ndarray:
    """The squared norm of the factors' covariance, in time linear in N."""
    totals = np.empty(len(orders))
    for index, order in enumerate(orders):
        totals[index] = np.square(centred.T @ other.take(order, axis=0)).sum()
        advance(1)
    return totals / len(other) ** 2


def _from_blocks(of_x: Kernel, of_y: Kernel, orders: np.ndarray, advance: Advance) -> np.ndarray:
    """`mean(K ∘ L) - 2 mean(k l) + mean(k) mean(l)`, for the row means k and l, with y reordered.

    An order pairs any row of K with any row of L, so each block of rows must meet every other.
    """
    count = orders.shape[1]
    blocks = runs(count, max(_ENTRIES_PER_BLOCK // count, _MIN_ROWS_PER_BLOCK))
    means_x, means_y, products = np.empty(count), np.empty(count), np.zeros(len(orders))
    for rows_x in blocks:
        block_x = of_x.block(rows_x)
        means_x[rows_x] = block_x.mean(axis=1)
        for rows_y in blocks:
            block_y = of_y.block(rows_y)
            means_y[rows_y] = block_y.mean(axis=1)
            add = partial(_sum_of_products, block_x, rows_x.start, block_y, rows_y.start)
            # The pairs below the diagonal in K's block, of which L's block serves its share.
            share = (rows_x.stop**2 - rows_x.start**2) / count**2 * len(block_y) / count
            entries = share * count**2 / 2
            for run in runs(len(orders), int(_ENTRIES_PER_CALL / entries)):
                own = orders[run]
                parts = split(len(own), thread_count(len(own) * entries / 2))
                products[run] += np.concatenate(thread_map(add, [own[part] for part in parts]))
                advance(len(own) * share)
    cross = np.array([means_x @ means_y.take(order) for order in orders]) / count
    return 2 * products / count**2 - 2 * cross + means_x.mean() * means_y.mean()


@jit
def _sum_of_products(
    block_x: np.ndarray, start_x: int, block_y: np.ndarray, start_y: int, orders: np.ndarray
) -> np.ndarray:
    """`Σ K[i, j] L[order[i], order[j]]` over j < i, for the rows that both blocks hold."""
    # L's row is read out of order, so the loops keep it in the cache while K's rows stream past.
    partners = np.full((len(block_y), len(orders)), -1)
    for index, order in enumerate(orders):
        for i in range(start_x, start_x + len(block_x)):
            if start_y <= order[i] < start_y + len(block_y):
                partners[order[i] - start_y, index] = i
    totals = np.zeros(len(orders))
    for row in range(len(block_y)):
        for index, i in enumerate(partners[row]):
            if i >= 0:
                row_x = block_x[i - start_x, :i]
                totals[index] += _gathered_dot(row_x, block_y[row], orders[index])
    return totals


@jit_reordered
def _gathered_dot(left: np.ndarray, right: np.ndarray, order: np.ndarray) -> float:
    total = 0.0
    for j in range(len(left)):
        total += left[j] * right[order[j]]
    return total
