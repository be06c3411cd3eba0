"""Measure how often the tests of information reject a true null hypothesis at the 5% level.

python scripts/benchmarks/estimators_levels.py [N [RUNS]]
"""

import sys
from collections.abc import Callable

import numpy as np
from scipy.signal import lfilter
from timing import print_header, print_row

from torchitl import estimators as est

Draw = Callable[[np.ndarray], tuple]  # from five rows of normal noise


def confounded(trend: Callable, form: Callable = np.asarray) -> Draw:
    def draw(noise: np.ndarray) -> tuple:
        shared = trend(noise[2:].sum(axis=0))
        return form(shared + noise[0]), form(shared + noise[1]), noise[2:].T

    return draw


def scaled(noise: np.ndarray) -> tuple:
    return *(np.exp(noise[2]) * noise[:2]), noise[2]


def skewed_flags(noise: np.ndarray) -> tuple:
    z = np.exp(noise[2:] / 2).round(1)
    return *(z.sum(axis=0) + 0.4 * noise[:2] > 3.4), z.T


def echo(noise: np.ndarray) -> tuple:
    target = lfilter([1], [1, -0.8], noise[0])
    return np.tanh(target) + 0.3 * noise[1], target


CONDITIONAL, TRANSFER = est.conditional_mutual_information_test, est.transfer_entropy_test
NULLS: list[tuple[Callable, str, Draw]] = [
    (est.mutual_information_test, "two independent numbers", lambda noise: tuple(noise[:2])),
    (est.feature_information_test, "counts and a flag", lambda e: (e[0].round(), e[1] > 1)),
    (CONDITIONAL, "both follow the sum of 3 columns", confounded(np.asarray)),
    (CONDITIONAL, "both follow its square", confounded(np.square)),
    (CONDITIONAL, "two flags follow the sum", confounded(np.asarray, lambda values: values > 0)),
    (CONDITIONAL, "two flags closely follow skewed, rounded columns", skewed_flags),
    (CONDITIONAL, "z sets the spread of both", scaled),
    (TRANSFER, "independent series with long memory", lambda e: lfilter([1], [1, -0.95], e[:2])),
    (TRANSFER, "the source echoes the target", echo),
]


def main(size: int = 300, runs: int = 300) -> None:
    print_header("test", "data", "rejected")
    for test, title, draw in NULLS:
        noises = np.random.default_rng(2016).normal(size=(runs, 5, size))
        pvalues = [test(*draw(each), permutations=19, seed=i)[1] for i, each in enumerate(noises)]
        print_row([f"`{test.__name__}`", title, f"{np.mean(np.array(pvalues) <= 0.05):.1%}"])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
