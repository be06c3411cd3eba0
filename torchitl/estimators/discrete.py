"""Shannon and Rényi measures of discrete data.

Symbols are integers, booleans, floats, strings or the characters of a `str`. A row of an
`(N, d)` array is one joint symbol.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchitl.estimators._arguments import nats_per_unit, renyi_order, whole
from torchitl.estimators._arrays import as_masses, as_shares, check_paired
from torchitl.estimators._corrections import Correction, check_correction, shannon_entropy
from torchitl.estimators._means import log_power_mean
from torchitl.estimators._symbols import Symbols, as_symbols, contingency, count_symbols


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
        alphabet_size: How many symbols could occur, for `"bub"`. By default, those that do.
        base: Base of the logarithm; 2 gives bits.

    >>> discrete_entropy("aaaabbcd", base=2)
    1.75
    """
    unit, alpha = nats_per_unit(base), renyi_order(alpha)
    check_correction(correction, alpha)
    counts = count_symbols(x, "x")
    seen = int(np.count_nonzero(counts))
    alphabet = seen if alphabet_size is None else whole(alphabet_size, "alphabet_size", least=seen)
    return _entropy(counts, alpha, correction, alphabet) / unit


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
            for up to 20 N.
        base: Base of the logarithm.

    >>> round(entropy_from_counts([4, 2, 1, 1], correction="miller"), 4)
    1.4005
    """
    unit, alpha = nats_per_unit(base), renyi_order(alpha)
    check_correction(correction, alpha)
    values = counts.values() if isinstance(counts, Mapping) else counts
    masses = as_masses(values, "counts").ravel()
    if correction is not None and (broken := masses[masses != np.rint(masses)]).size:
        raise ValueError(f"correction={correction!r} needs whole counts, got {broken[0]}")
    with np.errstate(all="ignore"):
        entropy = _entropy(masses, alpha, correction, masses.size)
    if not math.isfinite(entropy):  # the sum overflowed, or a share underflowed
        entropy = _entropy(as_shares(masses), alpha, None, masses.size)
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
    unit, alpha = nats_per_unit(base), renyi_order(alpha)
    check_correction(correction, alpha)
    return table_information(*as_paired_symbols(x, y), alpha, correction) / unit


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
    unit, alpha = nats_per_unit(base), renyi_order(alpha)
    if _is_labelled(p) and _is_labelled(q):
        p, q = _by_label(p), _by_label(q)
        labels = p | q
        p, q = ([masses.get(label, 0) for label in labels] for masses in (p, q))
    p, q = as_masses(p, "p"), as_masses(q, "q")
    if p.shape != q.shape:
        raise ValueError(f"p and q must have the same shape, got {p.shape} and {q.shape}")
    p, q = as_shares(p).ravel(), as_shares(q).ravel()
    if not p.all():
        p, q = p[p > 0], q[p > 0]
    with np.errstate(divide="ignore"):
        log_ratios = np.log(p)
        log_ratios -= np.log(q)
    return max(0.0, log_power_mean(log_ratios, alpha - 1, p)) / unit


def as_paired_symbols(x: Any, y: Any) -> tuple[Symbols, Symbols]:
    """Encode two sequences of equal length."""
    first, second = as_symbols(x, "x"), as_symbols(y, "y")
    check_paired(first.codes, second.codes)
    return first, second


def table_information(x: Symbols, y: Symbols, alpha: float, correction: Correction) -> float:
    """Mutual information of encoded symbols, in nats."""
    rows, columns, counts = contingency(x, y)
    of_x, of_y = np.bincount(rows, counts), np.bincount(columns, counts)
    height, width = int(np.count_nonzero(of_x)), int(np.count_nonzero(of_y))
    if height == 1 or width == 1:
        return 0.0
    if correction is not None:
        apart = _entropy(of_x, 1, correction, height) + _entropy(of_y, 1, correction, width)
        return apart - _entropy(counts, 1, correction, height * width)
    total = len(x.codes)
    log_ratios = np.log(counts * total / (of_x[rows] * of_y[columns]))
    return max(0.0, log_power_mean(log_ratios, alpha - 1, counts / total))


def _entropy(counts: np.ndarray, alpha: float, correction: Correction, alphabet: int) -> float:
    if not counts.all():
        counts = counts[counts > 0]
    if alpha == 1:
        return shannon_entropy(counts, correction, alphabet)
    shares = counts / counts.sum()
    return 0.0 - log_power_mean(np.log(shares), alpha - 1, shares)


def _is_labelled(values: Any) -> bool:
    """Whether this is a mapping, or a pandas object in which no label repeats."""
    if not hasattr(values, "axes"):
        return isinstance(values, Mapping)
    return all(labels.is_unique for labels in values.axes)


def _by_label(values: Any) -> dict:
    if not hasattr(values, "columns"):
        return dict(values.items())
    return {(row, name): mass for name, column in values.items() for row, mass in column.items()}
