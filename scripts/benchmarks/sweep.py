"""Race randomly drawn cells, so that nothing can be tuned to them, and list the worst first.

python scripts/benchmarks/sweep.py [--cells 60] [--seed 0] [--chart sweep.png]
"""

import argparse
import math
import random
import statistics

import matplotlib.pyplot as plt
import torch
from cells import DRAWS, OURS, Cell, best_peer, milliseconds
from timing import machine, print_header, print_row

MAX_WORK = 3e9  # pairs times (dimensions + 40), so that the slowest peer takes a few seconds
# These leave the range of floats in many dimensions, with their normaliser.
DENSITIES = ("potential", "forces", "euclidean", "correntropy")


def log_uniform(low: float, high: float) -> int:
    return round(math.exp(random.uniform(math.log(low), math.log(high))))


def draw_cell() -> Cell:
    while True:
        measure = random.choice([*OURS, *["quadratic_entropy"] * 10])
        count, dimensions = log_uniform(32, 8000), log_uniform(1, 2048)
        sets = random.choice([0, 0, 0, log_uniform(2, 1024)])
        work = max(sets, 1) * count**2 * (dimensions + 40)
        out_of_range = dimensions > 12 and any(word in measure for word in DENSITIES)
        if work <= MAX_WORK and not out_of_range and (measure != "matrix_entropy" or count < 1500):
            break
    plain = measure != "quadratic_entropy"
    return Cell(
        count,
        dimensions,
        measure,
        sets,
        dtype=random.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16]),
        data=random.choice(list(DRAWS)),
        width=random.choice([0.1, 0.5, 0.5, 3]),
        option="" if plain else random.choice(["", "weights", "learnable", "median", "silverman"]),
        gradient=random.random() < 0.75,
        interface=random.choice(["function"] * 3 + ["compiled"] + ["module"] * (not plain)),
    )


def describe(cell: Cell, threads: int) -> str:
    words = [
        f"{cell.sets} sets" * bool(cell.sets),
        str(cell.dtype).removeprefix("torch."),
        cell.data,
        cell.option if cell.option in ("median", "silverman") else f"σ = {cell.width}√d",
        cell.option * (cell.option in ("weights", "learnable")),
        "value only" * (not cell.gradient),
        cell.interface * (cell.interface != "function"),
        "two threads" * (threads == 2),
    ]
    return ", ".join(filter(None, words))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 1, 2])
    parser.add_argument("--no-compiled-peers", action="store_true", help="ten times quicker")
    parser.add_argument("--chart", help="where to save a picture")
    options = parser.parse_args()
    random.seed(options.seed)
    torch.manual_seed(options.seed)
    print(machine())

    rows, sizes = [], []
    for _ in range(options.cells):
        cell, threads = draw_cell(), random.choice(options.threads)
        torch.set_num_threads(threads)
        seconds = cell.race(compiled=not options.no_compiled_peers, libraries=cell.dimensions <= 3)
        peer, ratio = best_peer(seconds)
        rows.append(
            (
                ratio,
                f"`{cell.measure}`",
                cell.count,
                cell.dimensions,
                describe(cell, threads),
                milliseconds(seconds["ours"]),
                peer,
            )
        )
        sizes.append((cell.count, ratio, cell.dimensions))

    print_header("speed-up", "measure", "N", "d", "setting", "ours, ms", "best peer")
    for ratio, *others in sorted(rows):
        print_row([f"{ratio:.2f}", *others])
    print(f"\nmedian speed-up {statistics.median(row[0] for row in rows):.1f}")
    if options.chart:
        counts, ratios, dimensions = zip(*sizes, strict=True)
        figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
        figure.colorbar(ax.scatter(counts, ratios, c=dimensions, norm="log"), label="dimensions d")
        ax.axhline(1, color="0.3", linewidth=1)
        ax.axhline(2, color="0.3", linewidth=1, linestyle=":")
        ax.set(xscale="log", yscale="log", xlabel="samples N", ylabel="speed-up over the best peer")
        figure.savefig(options.chart)


if __name__ == "__main__":
    main()
