"""Measure the bias and spread of the continuous estimators, against closed forms.

python scripts/benchmarks/estimators_accuracy.py [N [RUNS]]
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import stats
from timing import print_header, print_row

from torchitl import estimators as est


class Problem(NamedTuple):
    """A way to draw samples of a given size, and the true value for them."""

    draw: Callable[[np.random.Generator, int], tuple]
    truth: float


def independent(law: stats.rv_continuous, d: int = 1) -> Problem:
    return Problem(lambda random, n: (law.rvs((n, d), random_state=random),), d * law.entropy())


def pairs(d: int = 1, r: float = 0.6, warp: Callable = np.asarray) -> Problem:
    def draw(random: np.random.Generator, n: int) -> tuple:
        x, noise = random.normal(size=(2, n, d))
        return warp(x), warp(r * x + math.sqrt(1 - r * r) * noise)

    return Problem(draw, -d * math.log(1 - r * r) / 2)


def histogram_entropy(x: np.ndarray) -> float:
    """With the number of bins growing at the rate that is best for a density."""
    size, d = x.shape
    return est.histogram_entropy(x, bins=round(2 * size ** (1 / (d + 2))), correction="miller")


ENTROPIES = {
    "normal": independent(stats.norm()),
    "uniform": independent(stats.uniform()),
    "exponential": independent(stats.expon()),
    "Cauchy": independent(stats.cauchy()),
    "normal, d = 3": independent(stats.norm(), 3),
    "normal, d = 8": independent(stats.norm(), 8),
    "uniform, d = 3": independent(stats.uniform(), 3),
}
INFORMATIONS = {
    "independent": pairs(r=0),
    "r = 0.6": pairs(),
    "r = 0.99": pairs(r=0.99),
    "r = 0.6, log-normal": pairs(warp=np.exp),
    "r = 0.6, d = 2 + 2": pairs(2),
    "r = 0.6, d = 4 + 4": pairs(4),
}
# Each estimator, and whether it takes vectors. An order of 0.999 stands in for Shannon's.
ENTROPY_ESTIMATORS = {
    "spacing": (est.spacing_entropy, False),
    "maxent": (est.maxent_entropy, False),
    "knn": (est.knn_entropy, True),
    "graph, mst": (partial(est.graph_entropy, alpha=0.999, graph="mst"), True),
    "mixture": (est.mixture_entropy, True),
    "histogram": (histogram_entropy, True),
}
INFORMATION_ESTIMATORS = {
    "`mutual_information`": (est.mutual_information, True),
    "knn": (est.knn_mutual_information, True),
    "adaptive": (est.adaptive_mutual_information, True),
    "copula": (partial(est.copula_mutual_information, alpha=0.999), False),
    "histogram": (partial(est.histogram_mutual_information, correction="miller"), True),
}


def assess(estimator: Callable[..., float], samples: list[tuple], truth: float) -> str:
    errors = [estimator(*sample) - truth for sample in samples]
    return f"{np.mean(errors):+.2f} ± {np.std(errors, ddof=1):.2f}"


def tabulate(problems: dict[str, Problem], estimators: dict, size: int, runs: int) -> None:
    print_header("data", *estimators)
    random = np.random.default_rng(2016)
    for title, (draw, truth) in problems.items():
        samples = [draw(random, size) for _ in range(runs)]
        scalar, cells = samples[0][0].shape[1] == 1, []
        for estimator, takes_vectors in estimators.values():
            try:
                cells.append(assess(estimator, samples, truth) if scalar or takes_vectors else "")
            except ValueError:
                cells.append("refused")
        print_row([title, *cells])


def main(size: int = 2000, runs: int = 20) -> None:
    print("Bias ± standard deviation in nats")
    tabulate(ENTROPIES, ENTROPY_ESTIMATORS, size, runs)
    tabulate(INFORMATIONS, INFORMATION_ESTIMATORS, size, runs)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
