"""Time value and gradient beside the peers and the targets, on one thread.

python scripts/benchmarks/speed.py [entropy] [measures] [options] [large]
"""

import sys
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np
import torch
from cells import Cell, best_peer, milliseconds
from measures import KERNEL_SUMS
from timing import machine, print_header, print_row, time_side_by_side

import torchitl
from torchitl._core import thresholds

ENTROPY_TARGETS = {
    256: {1: 2, 3: 2, 16: 2, 64: 1.5, 512: 1.2},
    1024: {1: 10, 3: 5, 16: 3, 64: 2, 512: 1.5},
    4096: {1: 200, 3: 25, 16: 10, 64: 2.5, 512: 1.5},
}


def entropy() -> None:
    print_header("N", "d", "ours, ms", "dense", "`torch.compile`", "KeOps", "speed-up", "target")
    for count, targets in ENTROPY_TARGETS.items():
        for dimensions, target in targets.items():
            seconds = Cell(count, dimensions).race()
            kinds = (
                [time for name, time in seconds.items() if name.startswith(kind)]
                for kind in ("ours", "dense", "compiled", "KeOps")
            )
            times = (milliseconds(min(kind)) if kind else "" for kind in kinds)
            print_row([count, dimensions, *times, f"{best_peer(seconds)[1]:.1f}", target])


def measures() -> None:
    print_header("measure, d = 3", "N = 4096: ms", "speed-up", "N = 128: ms", "speed-up")
    for name in KERNEL_SUMS:
        races = (
            Cell(count, 3, name).race(compiled=False, libraries=name == "euclidean_divergence")
            for count in (4096, 128)
        )
        print_row([f"`{name}`", *(text for race in races for text in _ours_and_speed_up(race))])
    print_header("`matrix_entropy`, N = 1024", "d = 3: ms", "speed-up", "d = 64: ms", "speed-up")
    for alpha in (2, 3, 1.01, 0.5):
        races = (Cell(1024, d, "matrix_entropy", alpha=alpha).race(compiled=False) for d in (3, 64))
        print_row([f"α = {alpha}", *(text for race in races for text in _ours_and_speed_up(race))])


def _ours_and_speed_up(seconds: dict[str, float]) -> tuple[str, str]:
    return milliseconds(seconds["ours"]), f"{best_peer(seconds)[1]:.1f}"


def options() -> None:
    sizes = [(256, 3), (4096, 1), (4096, 3), (2048, 64), (1024, 512), (100_000, 1)]
    print_header("in units of `quadratic_entropy`", *(f"N {n}, d {d}" for n, d in sizes), "target")
    for title, target, changes in [
        ("weights", 2, {"option": "weights"}),
        ("learnable σ", 2, {"option": "learnable"}),
        ("16 sets of N/4", 2, {"sets": 16}),
        ("`robust_rms`", 3, {"option": "robust_rms"}),
        ("`silverman`", 3, {"option": "silverman"}),
        ("`median`", 3, {"option": "median"}),
        ("forces (value)", 3, {"measure": "information_forces", "gradient": False}),
        ("bfloat16", "", {"dtype": torch.bfloat16}),
        ("float64", 5, {"dtype": torch.float64}),
        ("α = 1", 5, {"measure": "renyi_entropy"}),
        ("CS divergence", 8, {"measure": "cs_divergence"}),
        ("CS mutual information", 10, {"measure": "cs_mutual_information"}),
    ]:
        ratios = []
        for count, dimensions in sizes:
            if "forces" in title and dimensions > 12:  # they would underflow
                ratios.append("")
                continue
            changed = Cell(count // 4 if "sets" in changes else count, dimensions, **changes)
            seconds = time_side_by_side(
                {"unit": Cell(count, dimensions).ours(), "it": changed.ours()}
            )
            ratios.append(f"{seconds['it'] / seconds['unit']:.1f}")
        print_row([title, *ratios, target])


def large() -> None:
    print_header("job", "ms", "compared with", "ms", "ratio", "target")

    def compare(
        job: str,
        run: Callable[[], object],
        other: str,
        run_other: Callable[[], object],
        target: object,
    ) -> None:
        ours, theirs = time_side_by_side({job: run, other: run_other}, 1).values()
        print_row(
            [job, milliseconds(ours), other, milliseconds(theirs), f"{theirs / ours:.1f}", target]
        )

    plane, narrow = Cell(100_000, 2, width=0.1).ours(), Cell(100_000, 3, width=0.02).ours()
    compare("N = 1e5, d = 2", plane, "every pair", _every_pair(plane), 10)
    compare("N = 1e5, d = 3, σ = 0.035", narrow, "every pair", _every_pair(narrow), "")
    values = torch.randn(10**6)
    rule = partial(torchitl.bandwidth.diffusion, values)
    compare("`diffusion`, N = 1e6", rule, "one `numpy.sort`", partial(np.sort, values.numpy()), 0.5)
    for count, dimensions, sets in [
        (10**6, 1, 0),
        (300_000, 2, 0),
        (12_000, 3, 0),
        (1500, 512, 0),
        (256, 3, 1024),
    ]:
        step = Cell(count, dimensions, sets=sets).ours()
        job = f"{f'{sets} sets of ' if sets else ''}N = {count:,}, d = {dimensions}, two threads"
        compare(job, partial(_on_two_threads, step), "one thread", step, 1.7)


def _every_pair(step: Callable[[], object]) -> Callable[[], object]:
    return mock.patch.multiple(thresholds, SERIES_MIN_PARTNERS={}, SKIP_TILES_MIN_PAIRS=np.inf)(
        step
    )


def _on_two_threads(step: Callable[[], object]) -> None:
    torch.set_num_threads(2)
    step()
    torch.set_num_threads(1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(machine())
    tables = {table.__name__: table for table in (entropy, measures, options, large)}
    for name in sys.argv[1:] or tables:
        tables[name]()
