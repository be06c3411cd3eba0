"""Test RMSE against the clean function under many kinds of noise, as a share of the MSE's.

python scripts/benchmarks/noise.py [seeds]
"""

import math
import sys
from collections.abc import Callable

import torch
from timing import print_header, print_row
from torch import Tensor, nn

import torchitl

SAMPLES, BATCH, STEPS = 2000, 128, 1500
LOSSES = {
    "MSE": nn.MSELoss(),
    "Huber": nn.HuberLoss(),
    "L1": nn.L1Loss(),
    "MEE": torchitl.MEELoss(),
}

Curve = Callable[[Tensor], Tensor]


def smooth(x: Tensor) -> Tensor:
    a, b, c, d = x.unbind(-1)
    return (math.pi * a).sin() + 1.5 * b * c + 1.5 * d**2


def normal(y: Tensor, std: float = 0.3) -> Tensor:
    return y + std * torch.randn_like(y)


def chance(y: Tensor, share: float) -> Tensor:
    return (torch.rand_like(y) < share).float()


def zeroed(mean: Tensor) -> Tensor:
    return normal(mean / 0.4) * chance(mean, 0.4)


# The name, the target for MEE, the wanted function of x, and the labels as a function of it.
CASES: list[tuple[str, float | None, Curve, Curve]] = [
    ("Gaussian, σ 0.5", 1.08, smooth, lambda y: normal(y, 0.5)),
    ("Laplace, scale 0.5", 0.89, smooth, lambda y: torch.distributions.Laplace(y, 0.5).sample()),
    ("Cauchy, scale 0.5", 0.02, smooth, lambda y: y + torch.empty_like(y).cauchy_(sigma=0.5)),
    ("10% outliers of σ 6", 0.28, smooth, lambda y: normal(y) + chance(y, 0.1) * normal(0 * y, 6)),
    ("15% outliers at +5", 0.17, smooth, lambda y: normal(y) + 5 * chance(y, 0.15)),
    ("25% outliers at +5", 0.17, smooth, lambda y: normal(y) + 5 * chance(y, 0.25)),
    ("centred exponential", 0.70, smooth, lambda y: y + torch.empty_like(y).exponential_() - 1),
    (
        "two peaks at ±1, each of σ 0.1",
        0.45,
        smooth,
        lambda y: normal(y, 0.1) + 2 * chance(y, 0.5) - 1,
    ),
    ("no noise", 1.04, smooth, lambda y: y),
    ("a step of 10", 1.06, lambda x: smooth(x) + 10 * (x[:, 0] > 0), normal),
    ("a 5% category that adds 10", 0.93, lambda x: smooth(x) + 10 * (x[:, 1] > 0.9), normal),
    (
        "a narrow ridge of 10",
        1.03,
        lambda x: smooth(x) + 10 * (-((x[:, 0] / 0.1) ** 2)).exp(),
        normal,
    ),
    (
        "a spike of 10 on 3% of the domain",
        None,
        lambda x: smooth(x) + 10 * (-((x[:, :2] / 0.2) ** 2).sum(-1)).exp(),
        normal,
    ),
    (
        "target 0 on most of the domain",
        0.99,
        lambda x: (smooth(x) - 1).relu(),
        lambda y: normal(y) * (y > 0),
    ),
    (
        "60% of mostly positive targets zeroed; the mean is wanted",
        1.43,
        lambda x: 0.4 * (smooth(x) + 2),
        zeroed,
    ),
    (
        "60% of targets near 0 zeroed; the mean is wanted",
        None,
        lambda x: 0.4 * smooth(x),
        zeroed,
    ),
    (
        "two peaks, 70/30; the mean is wanted",
        1.33,
        smooth,
        lambda y: normal(y) + 2 * (chance(y, 0.3) - 0.3),
    ),
]


def test_errors(wanted: Curve, labels: Curve, seeds: int) -> Tensor:
    """(loss, seed). All networks train side by side, and a seed's four start and sample alike."""
    torch.manual_seed(0)
    x = torch.rand(seeds, SAMPLES, 4) * 2 - 1
    y = torch.stack([labels(wanted(points)) for points in x])
    networks = [
        nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
        for _ in range(seeds)
    ]
    weights = {
        name: stacked.detach().repeat(len(LOSSES), *[1] * stacked.ndim).requires_grad_()
        for name, stacked in torch.func.stack_module_state(networks)[0].items()
    }
    of_each_seed = torch.vmap(
        lambda own, points: torch.func.functional_call(networks[0], own, points)[:, 0]
    )
    predict = torch.vmap(of_each_seed, (0, None))
    optimiser = torch.optim.Adam(weights.values(), 3e-3, fused=True)
    for _ in range(STEPS):
        batch = torch.randperm(SAMPLES)[:BATCH]
        optimiser.zero_grad()
        # To each loss the seeds are separate outputs, over which it takes the mean.
        outputs = zip(LOSSES.values(), predict(weights, x[:, batch]), strict=True)
        (seeds * sum(loss(output.T, y[:, batch].T) for loss, output in outputs)).backward()
        optimiser.step()
    held_out = torch.rand(5000, 4) * 2 - 1
    with torch.no_grad():
        return (
            (predict(weights, held_out.expand(seeds, -1, -1)) - wanted(held_out))
            .square()
            .mean(-1)
            .sqrt()
        )


if __name__ == "__main__":
    seeds = int(sys.argv[1]) if len(sys.argv) > 1 else 12
    print_header("noise or hard case", "Huber", "L1", "`MEELoss`", "target")
    for name, target, wanted, labels in CASES:
        errors = test_errors(wanted, labels, seeds)
        shares = errors / errors[0].mean()
        _, huber, l1, mee = shares.mean(-1).tolist()
        spread = (shares[-1] - mee * shares[0]).std() / math.sqrt(seeds)
        print_row(
            [
                name,
                f"{huber:.2f}",
                f"{l1:.2f}",
                f"{mee:.2f} ± {spread:.2f}",
                f"{target:.2f}" if target else "",
            ]
        )
