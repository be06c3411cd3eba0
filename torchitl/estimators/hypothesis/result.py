"""What a permutation test returns."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_ROUNDING = 1e-10  # relative; above that of a long float64 sum


class PermutationResult(NamedTuple):
    """The outcome of a test. Like SciPy's, it has attributes and unpacks as a pair.

    Attributes:
        statistic: The measure, on the data as given.
        pvalue: The chance of a statistic at least as large under the null hypothesis. With B
            permutations it is never below 1 / (B + 1).
    """

    statistic: float
    pvalue: float


def permutation_pvalue(observed: float, permuted: ArrayLike, *, scale: float = 0.0) -> float:
    """`(1 + #{permuted ≥ observed}) / (1 + B)`, which holds its level for any number B.

    On tied data many permutations equal the observed statistic but for rounding, and they must
    count. Rounding is judged against the largest statistic, or against `scale`: pass the size of
    the terms where the statistic is a difference of larger ones.

    >>> permutation_pvalue(0.1 + 0.2, [0.3, 0.1, 0.0])
    0.5
    """
    values = np.append(np.asarray(permuted, np.float64), observed)
    if np.isnan(values).any():
        raise ValueError("a statistic is NaN, so it has no p-value")
    size = np.abs(values).max(where=np.isfinite(values), initial=scale)
    return float(np.mean(values >= observed - _ROUNDING * size))
