"""CKA and the effective rank beside peers (`pip install hyppo vendi-score`), on one thread.

Run it with OMP_NUM_THREADS=1.
"""

from collections.abc import Callable
from functools import partial

import torch
from hyppo.independence import RV, Hsic
from timing import machine, print_header, print_row, time_side_by_side
from torch import Tensor
from torchmetrics import Metric
from vendi_score import vendi

from torchitl.functional import cka, effective_rank
from torchitl.metrics import CKA, EffectiveRank


def dense_cka(x: Tensor, y: Tensor) -> Tensor:
    """The usual code, with its centring by means rather than by matrix products."""
    x, y = x - x.mean(0), y - y.mean(0)
    of_x, of_y = x @ x.T, y @ y.T
    return (of_x * of_y).sum() / (of_x.norm() * of_y.norm())


def vendi_score(x: Tensor) -> float:
    return (vendi.score_dual if len(x) > x.shape[1] else vendi.score_X)(x.numpy())


def with_gradient(measure: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> object:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(measure(x, y), x)


def epoch(metric: Metric, *features: Tensor) -> Tensor:
    metric.reset()
    for batch in zip(*(each.split(256) for each in features), strict=True):
        metric.update(*batch)
    return metric.compute()


def compare_values() -> None:
    x, noise = torch.randn(2, 200, 20, dtype=torch.float64)
    y, unit = x.sin() + noise, torch.nn.functional.normalize(x + 1)
    arrays, gamma = (x.numpy(), y.numpy()), 1 / (4 * 3.0**2)
    rows = {
        "linear CKA, and hyppo's RV": (cka(x, y), RV().statistic(*arrays)),
        "kernel CKA": (cka(x, y, 3.0), Hsic(bias=True, gamma=gamma).statistic(*arrays) ** 2),
        "unbiased": (cka(x, y, 3.0, unbiased=True), Hsic(gamma=gamma).statistic(*arrays)),
        "Vendi score": (effective_rank(unit), vendi_score(unit)),
    }
    print_header("value", "torchitl", "peer")
    for name, values in rows.items():
        print_row([name, *(f"{value:.10f}" for value in values)])


def compare_speed() -> None:
    peers = ["vendi-score, ms", "in float64, ms"]
    print_header("N", "d", "cka, ms", "dense, ms", "effective_rank, ms", *peers)
    for count, d in [(32, 384), (256, 2048), (1024, 128), (4096, 512)]:
        x, y = torch.nn.functional.normalize(torch.randn(2, count, d), dim=-1)
        calls = {
            "cka": partial(with_gradient, cka, x, y),
            "dense": partial(with_gradient, dense_cka, x, y),
            "rank": partial(effective_rank, x),
            "vendi": partial(vendi_score, x),
            "vendi in float64": partial(vendi_score, x.double()),
        }
        print_row([count, d, *(f"{s * 1e3:.3g}" for s in time_side_by_side(calls).values())])
    print_header("epoch of N", "d", "CKA, s", "EffectiveRank, s")
    for count, d in [(50_000, 128), (10_000, 768)]:
        x, y = torch.randn(2, count, d)
        calls = {"cka": partial(epoch, CKA(), x, y), "rank": partial(epoch, EffectiveRank(), x)}
        print_row([count, d, *(f"{s:.2f}" for s in time_side_by_side(calls, rounds=1).values())])


if __name__ == "__main__":
    torch.manual_seed(0)
    print(machine())
    compare_values()
    compare_speed()
