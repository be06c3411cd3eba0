"""The power mean, of which every Rényi measure is a logarithm."""

import math

import numpy as np


def log_power_mean(logs: np.ndarray, *, power: float, weights: np.ndarray | None = None) -> float:
    """`log(Σ w v^power) / power` from `log v`, with its limits at power 0 and inf.

    The weights are positive and sum to 1; they are equal by default.
    """

    def mean(values: np.ndarray) -> float:
        return float(values.mean() if weights is None else weights @ values)

    if power == 0:
        return mean(logs)
    dominant = float(logs.max() if power > 0 else logs.min())
    if math.isinf(power) or math.isinf(dominant):
        return dominant
    with np.errstate(over="ignore"):  # an exponent of -inf is a term of 0
        exponents = power * (logs - dominant)
    # Near power 0 the mean is 1 plus a trifle, which `exp` and `log` would round away.
    if abs(power) < 0.01 and (excess := mean(np.expm1(exponents))) > -0.5:
        return dominant + math.log1p(excess) / power
    return dominant + math.log(mean(np.exp(exponents))) / power
