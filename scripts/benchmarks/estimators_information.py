"""Measure the error of mutual information estimators on distributions whose information is known.

python scripts/benchmarks/estimators_information.py [N [RUNS]]
"""

import sys

import numpy as np
from information_tasks import Task, beyond_normal, others
from timing import print_header, print_row

from torchitl import estimators as est


def neighbors(x: np.ndarray, y: np.ndarray) -> float:
    return est.knn_mutual_information(x, y, discrete_y=y.dtype.kind != "f")


def tabulate(tasks: dict[str, Task], estimators: dict, size: int, runs: int) -> None:
    print_header("task", "truth", *estimators)
    errors = []
    for index, (title, task) in enumerate(tasks.items()):
        samples = [task.draw(np.random.default_rng([index, run]), size) for run in range(runs)]
        found = np.array([[each(*pair) for each in estimators.values()] for pair in samples])
        errors.append(np.abs(found - task.truth))
        print_row([title, *(f"{each:.3f}" for each in (task.truth, *found.mean(axis=0)))])
    truths = np.array([task.truth for task in tasks.values()])[:, None, None]
    close = (np.array(errors) < 0.1 * truths).sum(axis=0).mean(axis=0)
    print_row([f"within 10%, of {np.count_nonzero(truths)}", "", *close.round(1)])
    print_row(["mean error", "", *np.mean(errors, axis=(0, 1)).round(3)])


def main(size: int = 10_000, runs: int = 2) -> None:
    estimators = {"mutual_information": est.mutual_information, "knn_mutual_information": neighbors}
    for tasks in (beyond_normal(), others()):
        tabulate(tasks, estimators, size, runs)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
