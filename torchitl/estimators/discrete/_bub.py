"""Paninski's best upper bound: Shannon's entropy from about one sample a symbol."""

import functools
import math

import numpy as np
from scipy import special

_MOST_FITTED = 11  # terms; those of larger counts stay Miller's
_RARE = 30  # beyond this expected count, Miller's terms are as good as unbiased
_MESH = 200
_MOST_SYMBOLS = 20  # for each sample; the terms of more unseen ones add up without bound


def bub_entropy(counts: np.ndarray, alphabet: float) -> float:
    """The entropy of positive `counts`, drawn from `alphabet` possible symbols."""
    total = float(counts.sum())
    alphabet = min(alphabet, _MOST_SYMBOLS * total)
    fitted = _fitted_terms(total, alphabet)
    rare = counts < len(fitted)
    unseen = (alphabet - len(counts)) * fitted[0]
    common = _miller_terms(counts[~rare], total).sum()
    return float(unseen + fitted[counts[rare].astype(np.intp)].sum() + common)


def _miller_terms(counts: np.ndarray, total: float) -> np.ndarray:
    return special.entr(counts / total) + (1 - counts / total) / (2 * total)


@functools.lru_cache(maxsize=256)
def _fitted_terms(total: float, alphabet: float) -> np.ndarray:
    """What a symbol that was seen 0, 1, 2, ... times adds to the entropy (Paninski, 2003).

    The expected term is a Bernstein polynomial in the symbol's probability p. Fitting it to
    -p log p bounds the bias, and keeping neighbouring terms close bounds the variance. The
    number of fitted terms is the one with the lowest bound on the squared error.
    """
    counts = np.arange(min(total, 4 * _RARE) + 1)
    p = np.geomspace(1e-4 / total, min(1, _RARE / total), _MESH)
    binomial = _binomial(counts, total, p)
    steps = np.diff(np.eye(len(counts)), axis=0)
    # The squared norm of `design @ terms - target` stands in for bias² + variance.
    design = np.vstack([alphabet * binomial, math.sqrt(total) * steps])
    target = np.concatenate([alphabet * special.entr(p), np.zeros(len(steps))])
    miller = _miller_terms(counts, total)

    def fit(free: int) -> np.ndarray:
        rest = target - design[:, free:] @ miller[free:]
        return np.concatenate([np.linalg.lstsq(design[:, :free], rest)[0], miller[free:]])

    def error_bound(terms: np.ndarray) -> float:
        bias = alphabet * np.abs(binomial @ terms - special.entr(p)).max()
        jumps = np.diff(terms, prepend=terms[0]) ** 2
        steele = 4 * np.max(np.minimum(alphabet, 1 / p) * (binomial @ (counts / total * jumps)))
        return bias**2 + total * min(jumps.max(), steele)

    return min(map(fit, range(1, min(_MOST_FITTED, len(counts) - 1) + 1)), key=error_bound)


def _binomial(counts: np.ndarray, total: float, p: np.ndarray) -> np.ndarray:
    """The chance of each count (columns) at each probability (rows)."""
    log_choices = -math.log1p(total) - special.betaln(total - counts + 1, counts + 1)
    p = p[:, None]
    return np.exp(log_choices + special.xlogy(counts, p) + special.xlog1py(total - counts, -p))
