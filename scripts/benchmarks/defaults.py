"""Train a small network on the digits with each loss module of a measure, at its defaults.

python scripts/benchmarks/defaults.py [adapt] [classify] [spread]

The digits are by Alpaydin and Kaynak (UCI Machine Learning Repository), as scikit-learn ships them.
"""

import itertools
import statistics
import sys
from collections.abc import Callable
from functools import partial

import torch
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier
from timing import print_header, print_row
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

import torchitl

BATCHES, SEEDS, STEPS, HALF = (16, 256), (0, 1, 2), 600, 897
IMAGES, LABELS = map(torch.as_tensor, load_digits(return_X_y=True))


class Run:
    """A network, and the digits in two halves."""

    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        order = torch.randperm(len(IMAGES))[: 2 * HALF].reshape(2, HALF)
        self.images, self.labels = IMAGES[order].float() / 16, LABELS[order]
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32))
        self.head = nn.Linear(32, 10)

    def train(self, loss: Callable[[Tensor], Tensor], batch: int) -> None:
        optimiser = torch.optim.Adam([*self.net.parameters(), *self.head.parameters()], 3e-3)
        for _ in range(STEPS):
            optimiser.zero_grad()
            loss(torch.randperm(HALF)[:batch]).backward()
            optimiser.step()

    def neighbours_right(self, features: Tensor) -> float:
        known, new = features.detach()
        return KNeighborsClassifier().fit(known, self.labels[0]).score(new, self.labels[1])


def _adapted(measure: Callable, weight: float, batch: int, run: Run) -> float:
    """The second half has no labels, half the contrast, and a fixed pattern on top."""
    old, new = run.images[0], 0.5 * run.images[1] + 0.8 * torch.rand(64)

    def loss(rows: Tensor) -> Tensor:
        features = run.net(old[rows])
        gap = measure(features, run.net(new[rows])) if weight else 0
        return cross_entropy(run.head(features), run.labels[0, rows]) + weight * gap

    run.train(loss, batch)
    return (run.head(run.net(new)).argmax(1) == run.labels[1]).float().mean().item()


def _from_domain(module: type) -> Callable[[Tensor, Tensor], Tensor]:
    dependence = module(discrete_y=True)
    return lambda a, b: dependence(torch.cat([a, b]), torch.arange(2 * len(a)) < len(a))


def _classified(module: type, batch: int, run: Run) -> float:
    dependence = module(discrete_y=True)
    run.train(lambda rows: -dependence(run.net(run.images[0, rows]), run.labels[0, rows]), batch)
    return run.neighbours_right(run.net(run.images))


def _spread(module: type, weight: float, batch: int, run: Run) -> Tensor:
    """Two noisy views are drawn together on the sphere, and only the entropy stops a collapse."""
    entropy = module()

    def loss(rows: Tensor) -> Tensor:
        views = run.images[0, rows] + 0.3 * torch.randn(2, len(rows), 64)
        a, b = normalize(run.net(views), dim=-1)
        return (a - b).square().sum(-1).mean() - weight * entropy(a)

    run.train(loss, batch)
    return normalize(run.net(run.images), dim=-1).detach()


def _medians(result: Callable[[int, Run], float]) -> str:
    medians = (statistics.median(result(batch, Run(seed)) for seed in SEEDS) for batch in BATCHES)
    return ", ".join(f"{each:.0%}" for each in medians)


def adapt() -> None:
    weights = (0.1, 1, 10)
    print_header("accuracy on a new domain", *(f"weight {weight}" for weight in weights))
    print_row(["cross entropy alone", *[_medians(partial(_adapted, None, 0))] * 3])
    for name, measure in {
        "`MMDLoss`": torchitl.MMDLoss(),
        "`CSDivergenceLoss`": torchitl.CSDivergenceLoss(),
        "`HSICLoss` with the domain": _from_domain(torchitl.HSICLoss),
        "`MutualInformationLoss` with the domain": _from_domain(torchitl.MutualInformationLoss),
    }.items():
        print_row([name, *(_medians(partial(_adapted, measure, weight)) for weight in weights)])


def classify() -> None:
    print_header("maximised with the labels", "accuracy of five neighbours")
    for module in (torchitl.HSICLoss, torchitl.MutualInformationLoss):
        print_row([f"`{module.__name__}`", _medians(partial(_classified, module))])


def spread() -> None:
    print_header("maximised", "accuracy of five neighbours", "spread, of at most 1")
    for name, module, weight in [
        ("nothing", torchitl.EntropyLoss, 0),
        ("`EntropyLoss`", torchitl.EntropyLoss, 0.1),
        ("`MatrixEntropyLoss`", torchitl.MatrixEntropyLoss, 0.1),
    ]:
        results = []
        for batch, seed in itertools.product(BATCHES, SEEDS):
            features = _spread(module, weight, batch, run := Run(seed))
            results.append((run.neighbours_right(features), features[1].std(0).norm().item()))
        right, spreads = torch.tensor(results).reshape(len(BATCHES), -1, 2).median(1).values.T
        print_row([name, "{:.0%}, {:.0%}".format(*right), "{:.3f}, {:.3f}".format(*spreads)])


if __name__ == "__main__":
    torch.set_num_threads(1)
    tables = {table.__name__: table for table in (adapt, classify, spread)}
    for name in sys.argv[1:] or tables:
        tables[name]()
