"""Ordinary jobs that are easy to make slow, each beside its easy form or dense torch.

python scripts/benchmarks/corners.py [awkward] [penalty] [wide]
"""

import sys
from collections.abc import Callable
from functools import partial

import peers
import torch
from cells import Cell, milliseconds
from timing import machine, print_header, print_row, time_side_by_side
from torch import Tensor

import torchitl
from torchitl import bandwidth
from torchitl import functional as F


def _step(measure: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], object]:
    x = x.detach().requires_grad_()
    return lambda: torch.autograd.grad(measure(x).sum(), x)


def _awkward_jobs(count: int) -> dict[str, list[Callable[[], object]]]:
    """Each job and its easy form."""
    line, plane = torch.randn(2, count), torch.randn(2, count, 2)
    renyi = partial(F.renyi_divergence, sigma=0.1, alpha=2)
    return {
        f"`cs_divergence`, 20 σ apart, N = {count:,}, d = {dimensions}": [
            _step(partial(F.cs_divergence, y=y + apart, sigma=1.0), x) for apart in (20, 0)
        ]
        for dimensions, (x, y) in [(1, line), (2, plane)]
    } | {
        f"`renyi_divergence`, normal from log-normal, N = {count:,}": [
            _step(partial(renyi, y=y), line[0]) for y in (line[1].exp(), line[1])
        ],
        f"`cross_validation`, ReLU outputs, N = {count // 2:,}, d = 2": [
            partial(bandwidth.cross_validation, x[::2]) for x in (plane[0].relu(), plane[0])
        ],
    }


def awkward() -> None:
    batch, one = torch.randn(64, 32, 16), torch.randn(8192, 16)
    queries, plane = torch.randn(4000, 16, 2), torch.randn(8192, 2)
    jobs = {
        "`cs_divergence` of (64, 32, 16) and (8192, 16)": [
            _step(partial(F.cs_divergence, y=one, sigma=2.0), x)
            for x in (batch, batch.flatten(0, 1))
        ],
        "`parzen_log_density` of (8192, 2) at (4000, 16, 2)": [
            _step(lambda at: F.parzen_log_density(plane, 0.3, at=at), at)
            for at in (queries, queries.flatten(0, 1))
        ],
    }
    print_header("job", "ms", "easy form, ms", "ratio")
    for name, steps in (jobs | _awkward_jobs(24_000) | _awkward_jobs(96_000)).items():
        hard, easy = time_side_by_side(dict(zip(("hard", "easy"), steps, strict=True))).values()
        print_row([name, milliseconds(hard), milliseconds(easy), f"{hard / easy:.1f}"])


def _penalty_step(entropy: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], object]:
    return _step(lambda x: torch.autograd.grad(entropy(x), x, create_graph=True)[0].square(), x)


def _of_x(measure: Callable[..., Tensor], y: Tensor, sigma: float, x: Tensor) -> Tensor:
    return measure(x, y, sigma)


def _race_penalties(
    ours: Callable[[Tensor], Tensor], dense: Callable[[Tensor], Tensor], x: Tensor
) -> list[str]:
    steps = {"ours": _penalty_step(ours, x), "dense": _penalty_step(dense, x)}
    own, other = time_side_by_side(steps, 0.5).values()
    return [milliseconds(own), f"{other / own:.1f}"]


def penalty() -> None:
    dense, names = peers.Dense(peers.by_product), ("quadratic_entropy", "mmd", "cs_divergence")
    titles = [title for name in names for title in (f"`{name}`: ms", "speed-up")]
    print_header("gradient penalty: N", "d", *titles)
    for count, dimensions in [(64, 64), (256, 64), (2048, 3), (2048, 64), (1024, 512)]:
        (x, y), sigma, row = torch.randn(2, count, dimensions), dimensions**0.5 / 2, []
        for name in names:
            others = {} if name == "quadratic_entropy" else {"y": y}
            ours = partial(getattr(F, name), **others, sigma=sigma)
            row += _race_penalties(ours, partial(_of_x, getattr(dense, name), y, sigma), x)
        print_row([count, dimensions, *row])
    print_header("`MEELoss`: N", "ms", "speed-up on the errors' entropy alone")
    for count in (64, 256, 2048):
        x, y = torch.randn(2, count, 1)
        entropy = partial(_of_x, peers.Dense(peers.by_differences).mee_loss, y, 0.5)
        print_row([count, *_race_penalties(partial(torchitl.MEELoss(), target=y), entropy, x)])
    gradient = partial(torch.func.grad(torchitl.MEELoss()), *torch.randn(2, 32_768))
    (seconds,) = time_side_by_side({"ours": gradient}).values()
    print(f"\n`torch.func.grad` of `MEELoss` on 32,768 errors takes {milliseconds(seconds)} ms.")


def wide() -> None:
    print_header("N", "d", "ms", "best peer", "ms", "speed-up")
    for count, dimensions in [(300, 1), (1000, 128), (1000, 500)]:
        cell = Cell(count, dimensions)
        seconds = time_side_by_side({"ours": cell.ours()} | cell.peers(libraries=False), 0.5)
        ours, best = seconds.pop("ours"), min(seconds, key=seconds.get)
        times = milliseconds(ours), best, milliseconds(seconds[best])
        print_row([count, dimensions, *times, f"{seconds[best] / ours:.1f}"])


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(machine())
    tables = {table.__name__: table for table in (awkward, penalty, wide)}
    for name in sys.argv[1:] or tables:
        tables[name]()
