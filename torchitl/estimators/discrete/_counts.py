"""Entropy and information from counts, less the bias that a finite sample gives them."""

from typing import Literal

import numpy as np
from scipy.special import digamma

from torchitl.estimators._input.arguments import check_choice
from torchitl.estimators._input.symbols import Symbols, contingency
from torchitl.estimators._means import log_power_mean
from torchitl.estimators.discrete._bub import bub_entropy

Correction = Literal["miller", "harris", "bub", "cwj"] | None


def check_correction(correction: Correction, alpha: float = 1) -> None:
    """Refuse an unknown correction, or one of an entropy that is not Shannon's."""
    check_choice("correction", correction, None, "miller", "harris", "bub", "cwj")
    if correction is not None and alpha != 1:
        raise ValueError(f"correction={correction!r} needs alpha=1, got alpha={alpha}")


def count_entropy(
    counts: np.ndarray, correction: Correction = None, alphabet: float = 0, alpha: float = 1
) -> float:
    """The entropy of `counts`, in nats. Only `"bub"` reads the number of possible symbols."""
    if counts.min() == 0:
        counts = counts[counts > 0]
    if correction == "bub" and alphabet > 1:
        return bub_entropy(counts, alphabet)
    if correction == "cwj":
        return _chao_wang_jost(counts)
    total = float(counts.sum())
    shares = counts / total
    if alpha != 1:
        return 0.0 - log_power_mean(np.log(shares), power=alpha - 1, weights=shares)
    entropy = 0.0 - float(counts @ np.log(shares, out=shares)) / total  # never -0.0
    if correction is not None:
        entropy += (len(counts) - 1) / (2 * total)
    if correction == "harris":
        entropy += (float((total / counts).sum()) - 1) / (12 * total**2)
    return entropy


def _chao_wang_jost(counts: np.ndarray) -> float:
    """Entropy is a series in the chances that one more draw is a new symbol. The first N terms have
    unbiased estimates, and the symbols seen once or twice tell how fast the rest decay."""
    total = float(counts.sum())
    seen = float(counts @ (digamma(total) - digamma(counts))) / total
    once, twice = int((counts == 1).sum()), int((counts == 2).sum())
    odds = (total - 1) * (once / (2 * twice) if twice else max(0, once - 1) / 2)
    # The rest is Σ q^j / (N - 1 + j) over j ≥ 1, with q = odds / (1 + odds). That converges
    # slowly, so it is taken as an integral over log t.
    log_t, step = np.linspace(-80, 4, 420, retstep=True)
    t = np.exp(log_t)
    rest = step * (t * np.exp(-t) * odds / (1 - odds * np.expm1(-t / total))).sum() / total
    return seen + float(once * rest) / total


def table_information(x: Symbols, y: Symbols, correction: Correction, alpha: float = 1) -> float:
    """Mutual information of encoded symbols, in nats."""
    rows, columns, counts = contingency(x, y)
    of_x, of_y = np.bincount(rows, counts), np.bincount(columns, counts)
    height, width = int(np.count_nonzero(of_x)), int(np.count_nonzero(of_y))
    if height == 1 or width == 1:
        return 0.0
    if correction is not None:
        apart = count_entropy(of_x, correction, height) + count_entropy(of_y, correction, width)
        return apart - count_entropy(counts, correction, height * width)
    total = len(x.codes)
    log_ratios = np.log(counts * total / (of_x[rows] * of_y[columns]))
    return max(0.0, log_power_mean(log_ratios, power=alpha - 1, weights=counts / total))
