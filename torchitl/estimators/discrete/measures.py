"""Shannon and Rényi measures of discrete data.

Symbols are integers, booleans, floats, strings or the characters of a `str`. A row of an
`(N, d)` array is one joint symbol.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchitl._core.inputs import as_alpha
from torchitl.estimators._input.arguments import as_integer, nats_per_unit
from torchitl.estimators._input.masses import as_masses, as_paired_shares, as_shares
from torchitl.estimators._input.symbols import as_paired_symbols, contingency, count_symbols
from torchitl.estimators._means import log_power_mean
from torchitl.estimators.discrete._counts import (
    Correction,
    check_correction,
    count_entropy,
    table_information,
)


def discrete_entropy(
    x: Any,
    *,
    alpha: float = 1,
    correction: Correction = None,
    alphabet_size: int | None = None,
    base: float = math.e,
) -> float:
    """Entropy of the relative frequencies p: `log(Σ p^α) / (1 - α)`, or `-Σ p log p` at α = 1.

    Args:
        x: Symbols, `(N,)` or `(N, d)`.
        alpha: Rényi's order, from 0 to inf.
        correction: A remedy for the bias of Shannon's entropy, as in `entropy_from_counts`.
        alphabet_size: How many symbols could occur, for `"bub"`. By default, those that do;
            if you do not know, take `"cwj"`.
        base: Base of the logarithm; 2 gives bits.

    >>> discrete_entropy("aaaabbcd", base=2)
    1.75
    """
    unit, alpha = nats_per_unit(base), as_alpha(alpha)
    check_correction(correction, alpha)
    counts = count_symbols("x", x)
    alphabet = int(np.count_nonzero(counts > 0))
    if alphabet_size is not None:
        alphabet = as_integer("alphabet_size", alphabet_size, least=alphabet)
    return count_entropy(counts, correction, alphabet, alpha) / unit


def entropy_from_counts(
    counts: Any, *, alpha: float = 1, correction: Correction = None, base: float = math.e
) -> float:
    """Entropy of `p = counts / Σ counts`: `log(Σ p^α) / (1 - α)`, or `-Σ p log p` at α = 1.

    Args:
        counts: Counts or probabilities in any shape, or a mapping to them such as a `Counter`.
        alpha: Rényi's order, from 0 to inf.
        correction: For N samples in M occupied bins, `"miller"` adds `(M - 1) / 2N`, and
            `"harris"` also `(Σ 1/p - 1) / 12N²`. `"bub"` is Paninski's best upper bound, for
            N as small as the number of bins; give it the empty bins too. Of those, it allows
            for up to 20 N. `"cwj"` is Chao, Wang and Jost's (2013), for an unknown number of
            symbols of which many are unseen.
        base: Base of the logarithm.

    >>> round(entropy_from_counts([4, 2, 1, 1], correction="miller"), 4)
    1.4005
    """
    unit, alpha = nats_per_unit(base), as_alpha(alpha)
    check_correction(correction, alpha)
    values = counts.values() if isinstance(counts, Mapping) else counts
    masses = as_masses("counts", values).ravel()
    if correction is not None and (broken := masses[masses != np.rint(masses)]).size:
        raise ValueError(f"correction={correction!r} needs whole counts, got {broken[0]}")
    with np.errstate(all="ignore"):
        entropy = count_entropy(masses, correction, masses.size, alpha)
    if not math.isfinite(entropy):  # the sum overflowed, or a share underflowed
        entropy = count_entropy(as_shares(masses), alpha=alpha)
    return entropy / unit


def conditional_entropy(y: Any, x: Any, *, base: float = math.e) -> float:
    """What is left to know about y when x is known: `H(Y|X) = -Σ p(x, y) log p(y|x)`.

    Args:
        y: Symbols, `(N,)` or `(N, d)`.
        x: The given symbols, `(N,)` or `(N, e)`.
        base: Base of the logarithm.

    >>> conditional_entropy("abcd", "0011", base=2)
    1.0
    """
    unit = nats_per_unit(base)
    rows, _, counts = contingency(*as_paired_symbols(x, y))
    surprise = np.log(np.bincount(rows, counts)[rows] / counts)
    return float(counts @ surprise / counts.sum()) / unit


def discrete_mutual_information(
    x: Any, y: Any, *, alpha: float = 1, correction: Correction = None, base: float = math.e
) -> float:
    """The divergence of `p(x, y)` from `p(x) p(y)`, which is `H(X) + H(Y) - H(X, Y)` at α = 1.

    Args:
        x: Symbols, `(N,)` or `(N, d)`.
        y: Symbols, `(N,)` or `(N, e)`.
        alpha: Rényi's order, from 0 to inf.
        correction: Applied to each of the three entropies, as in `entropy_from_counts`. The
            result then scatters around 0 for independent data, and so may be negative.
        base: Base of the logarithm.

    >>> discrete_mutual_information("aabb", [7, 7, -1, -1], base=2)
    1.0
    """
    unit, alpha = nats_per_unit(base), as_alpha(alpha)
    check_correction(correction, alpha)
    return table_information(*as_paired_symbols(x, y), correction, alpha) / unit


def discrete_divergence(p: Any, q: Any, *, alpha: float = 1, base: float = math.e) -> float:
    """Divergence of p from q: `log(Σ p^α q^(1-α)) / (α - 1)`, or `Σ p log(p/q)` at α = 1.

    Args:
        p: Probabilities or counts in any shape. They are normalised.
        q: The same for the reference. Two mappings or pandas objects are matched by label.
        alpha: Rényi's order, from 0 to inf.
        base: Base of the logarithm.

    >>> round(discrete_divergence([0.5, 0.5], [0.9, 0.1]), 4)
    0.5108
    """
    unit, alpha = nats_per_unit(base), as_alpha(alpha)
    p, q = as_paired_shares(p, q)
    if not p.all():
        p, q = p[p > 0], q[p > 0]
    with np.errstate(divide="ignore"):
        log_ratios = np.log(p)
        log_ratios -= np.log(q)
    return max(0.0, log_power_mean(log_ratios, power=alpha - 1, weights=p)) / unit
