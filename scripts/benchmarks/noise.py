"""Test error under many kinds of label noise, beside the MSE, Huber's, L1 and Barron's loss.

python scripts/benchmarks/noise.py                   # every setting, in about 12 minutes
python scripts/benchmarks/noise.py --train adam_16   # the others come from stored results
python scripts/benchmarks/noise.py --train           # only the table and the picture
"""

import argparse
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from noise_tasks import TASKS, Split, Task
from scipy.integrate import quad
from timing import print_header, print_row
from torch import Tensor, nn

import torchitl

RESULTS = Path(__file__).with_name("results")
PICTURE = Path(__file__).parents[2] / "docs" / "images" / "noise.png"
SEEDS, HIDDEN = 6, 64


class Setting(NamedTuple):
    title: str
    optimiser: Callable[..., torch.optim.Optimizer]
    rates: tuple[float, ...]  # each loss is scored at the one that suits it best on the task
    batch: int
    steps: int
    anneal: bool


def adam(parameters: list[Tensor], rate: float) -> torch.optim.Optimizer:
    return torch.optim.Adam(parameters, rate, fused=True)


def sgd(parameters: list[Tensor], rate: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, rate, momentum=0.9, fused=True)


SETTINGS = {
    "adam_128": Setting("Adam, batch 128", adam, (6e-3,), 128, 1500, anneal=True),
    "adam_16": Setting("Adam, batch 16", adam, (2e-3,), 16, 3000, anneal=False),
    "sgd_64": Setting("SGD, batch 64", sgd, (0.01, 0.05), 64, 1500, anneal=True),
}


def barron(x: Tensor | float, alpha: Tensor | float) -> Tensor:
    return (2 - alpha) / alpha * ((x * x / (2 - alpha) + 1) ** (alpha / 2) - 1)


SHAPES = np.linspace(0.001, 1.999, 201)
LOG_PARTITIONS = torch.tensor(
    [math.log(2 * quad(lambda x, a=a: math.exp(-barron(x, a)), 0, math.inf)[0]) for a in SHAPES]
)


class AdaptiveLoss(nn.Module):
    """The negative log-likelihood of J. T. Barron, "A General and Adaptive Robust Loss Function"
    (CVPR 2019). Each output learns a shape between 0 and 2 and a scale, both from 1."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.shape = nn.Parameter(torch.zeros(outputs))
        self.scale = nn.Parameter(torch.full((outputs,), math.log(math.e - 1)))

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        fraction, scale = self.shape.sigmoid(), nn.functional.softplus(self.scale) + 1e-5
        place = fraction * (len(SHAPES) - 1)
        below = place.long().clamp(0, len(SHAPES) - 2)
        log_partition = LOG_PARTITIONS[below].lerp(LOG_PARTITIONS[below + 1], place - below)
        alpha = SHAPES[0] + fraction * (SHAPES[-1] - SHAPES[0])
        return (barron((target - input) / scale, alpha) + scale.log() + log_partition).mean()


LOSSES: dict[str, Callable[[int], nn.Module]] = {
    "MSE": lambda _: nn.MSELoss(),
    "Huber": lambda _: nn.HuberLoss(),
    "L1": lambda _: nn.L1Loss(),
    "Barron": AdaptiveLoss,
    "MEE": lambda _: torchitl.MEELoss(),
}
CLASSIC = ["MSE", "Huber", "L1"]


class Networks(nn.Module):
    """One ReLU network for each loss and seed, as batched products. A seed's start out alike."""

    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for before, after in itertools.pairwise(sizes):
            for kind, rows in ((self.weights, before), (self.biases, 1)):
                start = (2 * torch.rand(SEEDS, rows, after) - 1) / math.sqrt(before)
                kind.append(start.repeat(len(LOSSES), 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        """From (seed, sample, feature) to (loss, seed, sample, output)."""
        x = x.repeat(len(LOSSES), 1, 1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, x.relu_() if layer else x, weight)
        return x.unflatten(0, (len(LOSSES), SEEDS))


def test_errors(task: Task, setting: Setting, rate: float) -> Tensor:
    """Each loss's mean over the seeds. It is infinite if training diverged."""
    torch.manual_seed(0)
    data = Split(*map(torch.stack, zip(*(task.draw() for _ in range(SEEDS)), strict=True)))
    (_, samples, features), outputs = data.train_x.shape, data.train_y.shape[-1]
    networks = Networks([features, HIDDEN, HIDDEN, outputs])
    losses = nn.ModuleList(make(SEEDS * outputs) for make in LOSSES.values())
    optimiser = setting.optimiser([*networks.parameters(), *losses.parameters()], rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, setting.steps)
    for _ in range(setting.steps):
        batch = torch.randperm(samples)[: setting.batch]
        # To a loss the seeds are more outputs, over which it takes the mean.
        predictions = networks(data.train_x[:, batch]).transpose(1, 2).flatten(2)
        labels = data.train_y[:, batch].transpose(0, 1).flatten(1)
        total = sum(loss(own, labels) for loss, own in zip(losses, predictions, strict=True))
        optimiser.zero_grad()
        (SEEDS * total).backward()
        optimiser.step()
        if setting.anneal:
            schedule.step()
    with torch.no_grad():
        errors = (networks(data.test_x) - data.test_y).abs().pow(task.power).mean((2, 3))
    return errors.pow(1 / task.power).mean(1).nan_to_num(math.inf, math.inf)


def measure(name: str) -> None:
    """Train on every task in this setting, and store the test errors."""
    setting, rows = SETTINGS[name], []
    for task in TASKS:
        best = torch.stack([test_errors(task, setting, rate) for rate in setting.rates]).amin(0)
        rows.append([task.group, task.name, *best.tolist()])
        print(name, task.group, task.name, best.numpy().round(4), sep="; ", flush=True)
    errors = pd.DataFrame(rows, columns=["group", "task", *LOSSES])
    errors.to_csv(RESULTS / f"noise_{name}.csv", index=False, float_format="%.4g")


def stored_shares() -> pd.DataFrame:
    """The test errors over that of the best classic loss, by setting, group and task."""
    errors = pd.concat(
        {name: pd.read_csv(RESULTS / f"noise_{name}.csv", index_col=[0, 1]) for name in SETTINGS},
        names=["setting"],
    )
    return errors.div(errors[CLASSIC].min(axis=1), axis=0)


def print_table(shares: pd.DataFrame) -> None:
    """Geometric means over each group's tasks."""
    means = np.exp(np.log(shares).groupby(["setting", "group"], sort=False).mean())
    first, *others = SETTINGS
    print_header("tasks", *LOSSES, *(f"MEE: {SETTINGS[name].title}" for name in others))
    for group, row in means.loc[first].iterrows():
        cells = [*row, *(means.loc[(name, group), "MEE"] for name in others)]
        print_row([group, *(f"{cell:.2f}" for cell in cells)])


def draw(shares: pd.DataFrame) -> None:
    figure, axes = plt.subplots(
        1, len(SETTINGS), figsize=(13, 9), sharey=True, layout="constrained"
    )
    ticks = [0.25, 0.5, 1, 2, 4]
    for ax, setting in zip(axes, SETTINGS, strict=True):
        own = shares.loc[setting].clip(ticks[0], ticks[-1])
        groups = own.index.get_level_values("group")
        rows = np.arange(len(own)) + groups.factorize()[0]  # a free row heads each group
        for name, marker in zip(LOSSES, "s^vDo", strict=True):
            size, alpha = (45, 1) if name == "MEE" else (22, 0.6)
            colour = {"Barron": "C4", "MEE": "C3"}.get(name) or f"C{CLASSIC.index(name)}"
            ax.scatter(own[name], rows, size, colour, marker=marker, alpha=alpha, label=name)
        ax.axvline(1, color="black", linewidth=0.8, zorder=0)
        ax.set(
            title=SETTINGS[setting].title, xscale="log", xlim=(0.23, 4.3), ylim=(rows[-1] + 1, -2)
        )
        ax.set_xticks(ticks, [*ticks[:-1], f"≥ {ticks[-1]}"])
        ax.set_yticks(rows, own.index.get_level_values("task"))
        ax.minorticks_off()
        ax.grid(axis="y", alpha=0.25)
    for group, row in zip(groups.unique(), rows[~groups.duplicated()], strict=True):
        place = axes[0].get_yaxis_transform()
        axes[0].text(-0.02, row - 1, group, transform=place, ha="right", va="center", weight="bold")
    axes[0].legend(loc="upper left")
    figure.supxlabel("test error over that of the best of MSE, Huber and L1; lower is better")
    figure.savefig(PICTURE, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--train", nargs="*", choices=SETTINGS, default=list(SETTINGS))
    torch.set_flush_denormal(True)  # Adam's moments of dead units would slow every step
    for name in parser.parse_args().train:
        measure(name)
    shares = stored_shares()
    print_table(shares)
    draw(shares)


if __name__ == "__main__":
    main()
