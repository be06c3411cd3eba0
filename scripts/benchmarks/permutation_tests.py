"""The permutation tests beside hyppo (`pip install hyppo`) and NumPy, on one thread.

Run it with OMP_NUM_THREADS=1. With `--large` it also takes 50,000 rows, which needs minutes.
"""

import argparse
import time
import tracemalloc

import numpy as np
from hyppo.independence import Hsic
from hyppo.ksample import MMD
from sklearn.metrics.pairwise import rbf_kernel
from timing import machine, print_header, print_row, time_side_by_side

from torchitl.estimators import independence_test, two_sample_test

PERMUTATIONS = 1000
random = np.random.default_rng(0)


def by_indexing(x: np.ndarray, y: np.ndarray) -> float:
    """The usual code: one kernel matrix, reordered for each permutation."""
    kernel, n = rbf_kernel(np.vstack([x, y])), len(x)

    def mmd(matrix: np.ndarray) -> float:
        return matrix[:n, :n].mean() + matrix[n:, n:].mean() - 2 * matrix[:n, n:].mean()

    orders = (random.permutation(len(kernel)) for _ in range(PERMUTATIONS))
    return np.mean([mmd(kernel[np.ix_(order, order)]) for order in orders] >= mmd(kernel))


def compare_values() -> None:
    x, noise = random.normal(size=(2, 60, 2))
    y, sigma = noise + 0.25 * x + 0.25, 0.8
    options = {"bias": True, "gamma": 1 / (4 * sigma**2)}
    test = {"reps": 2000, "auto": False, "random_state": 0}
    ours, theirs = independence_test(x, y, sigma), Hsic(**options).test(x, y, **test)
    norm = np.prod([independence_test(each, each, sigma).statistic for each in (x, y)]) ** 0.5
    rows = {
        "root of the normalised HSIC": ((ours.statistic / norm) ** 0.5, theirs.stat),
        "p of independence": (ours.pvalue, theirs.pvalue),
        "p of two samples": (
            two_sample_test(x, y, sigma).pvalue,
            MMD(**options).test(x, y, **test).pvalue,
        ),
    }
    print_header("value", "torchitl", "hyppo")
    for name, values in rows.items():
        print_row([name, *(f"{value:.8f}" for value in values)])


def compare_speed() -> None:
    x, y = random.normal(size=(2, 500, 32))
    two_sample = {"torchitl": lambda: two_sample_test(x, y), "indexing": lambda: by_indexing(x, y)}
    independence = {
        "torchitl": lambda: independence_test(x, y),
        "hyppo": lambda: Hsic().test(x, y, reps=PERMUTATIONS, auto=False),
    }
    cases = [("two samples", two_sample, 20), ("independence", independence, 10)]
    print_header("test", "torchitl, s", "peer", "peer, s", "speed-up", "target")
    for name, contenders, target in cases:
        (_, ours), (peer, theirs) = time_side_by_side(contenders).items()
        print_row([name, f"{ours:.3f}", peer, f"{theirs:.2f}", f"{theirs / ours:.0f}x", target])


def large() -> None:
    print_header("test", "rows", "d", "s", "peak MB")
    for test, rows, d in [
        (two_sample_test, 25_000, 1),
        (two_sample_test, 25_000, 32),
        (independence_test, 50_000, 1),
        (independence_test, 5_000, 32),
    ]:
        x, y = random.normal(size=(2, rows, d))
        tracemalloc.start()
        start = time.process_time()
        test(x, y)
        seconds, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print_row([test.__name__, rows, d, f"{seconds:.1f}", peak // 10**6])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true")
    arguments = parser.parse_args()
    print(machine())
    compare_values()
    compare_speed()
    if arguments.large:
        large()
