"""Whether two samples come from one distribution."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from torchitl.estimators._input.samples import as_samples_of_one_space
from torchitl.estimators.hypothesis._kernel import Kernel, runs
from torchitl.estimators.hypothesis._permutations import Advance, Permutations
from torchitl.estimators.hypothesis.result import PermutationResult
from torchitl.functional.statistics import as_scales

_TILE = 512


def two_sample_test(
    x: Any,
    y: Any,
    sigma: Any = None,
    *,
    scales: Sequence[float] = (1,),
    permutations: int = 1000,
    seed: int = 0,
    progress: bool = True,
) -> PermutationResult:
    """Test whether x and y come from one distribution, by their maximum mean discrepancy.

    The statistic is `functional.mmd(x, y, sigma, scales=scales)`. It is compared with that of
    random splits of the pooled rows, so the test holds its level at any size, and under ties. For
    that a rule must not know the split: it counts all rows alike, even if one sample is larger.

    Args:
        x: Independent samples, `(N,)` or `(N, d)`.
        y: Others, `(M,)` or `(M, d)`.
        sigma: The kernel's width: a number, one for each column, or a rule for the pooled rows.
            By default each column is divided by its own `robust_rms`, so that units do not matter,
            and that rule then gives the width.
        scales: Multiples of the width, whose kernels are averaged.
        permutations: How many random splits to compare with.
        seed: Of the splits.
        progress: Show a bar once the test has run for three seconds.

    >>> import numpy as np
    >>> x, y = np.random.default_rng(0).normal(size=(2, 100, 3))
    >>> two_sample_test(x, y).pvalue > 0.05, two_sample_test(x, 1.5 * y).pvalue < 0.05
    (True, True)
    """
    splits = Permutations.checked(permutations, seed, progress)
    scales = as_scales(scales)
    first, second = as_samples_of_one_space({"x": x, "y": y})
    kernel = Kernel.of_sample(np.hstack([first, second]), sigma)
    kernel = kernel._replace(scales=scales)
    factor = kernel.thin_factor()
    statistics = partial(_from_tiles, kernel) if factor is None else partial(_from_factor, factor)
    in_x = np.arange(len(kernel.points)) < first.shape[1]
    return splits.test(statistics, in_x, kernel.magnitude())


def _from_tiles(kernel: Kernel, in_x: np.ndarray, advance: Advance) -> np.ndarray:
    """`wᵀ K w` for all splits at once, as matrix products with each tile of K's lower half."""
    weights, tiles = _Weights(in_x), runs(in_x.shape[1], _TILE)
    work = len(in_x) / (len(tiles) * (len(tiles) + 1) / 2)
    totals = np.zeros(len(in_x))
    for index, rows in enumerate(tiles):
        own = weights.of(rows)
        field = own @ kernel.block(rows, rows) / 2
        advance(work)
        for columns in tiles[:index]:
            field += weights.of(columns) @ kernel.block(columns, rows)
            advance(work)
        totals += 2 * np.vecdot(own, field)
    return totals


def _from_factor(factor: np.ndarray, in_x: np.ndarray, advance: Advance) -> np.ndarray:
    """`|Fᵀ w|²`, in time linear in N."""
    weights = _Weights(in_x)
    gaps = sum(weights.of(rows) @ factor[rows] for rows in runs(len(factor), _TILE))
    advance(len(in_x))
    return np.vecdot(gaps, gaps)


class _Weights:
    """w, which is 1/N for a row in x and -1/M for a row in y. It is built a tile at a time."""

    def __init__(self, in_x: np.ndarray) -> None:
        self.in_x = in_x
        count = np.count_nonzero(in_x[0])
        self.of_x, self.of_y = 1 / count, -1 / (in_x.shape[1] - count)

    def of(self, rows: slice) -> np.ndarray:
        weights = self.in_x[:, rows] * (self.of_x - self.of_y)
        weights += self.of_y
        return weights
