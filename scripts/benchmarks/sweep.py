"""Race randomly drawn cells, so that nothing can be tuned to them, and list the worst first.

python scripts/benchmarks/sweep.py [--cells 60] [--seed 0] [--chart sweep.png]
"""

import argparse
import math
import random
import statistics
import sys

import matplotlib.pyplot as plt
import torch
from cells import DRAWS, Cell, best_peer, milliseconds
from measures import OURS
from timing import machine, print_header, print_row

# In pairs times (dimensions + 40). Past the first, peers are timed on fewer samples and scaled up.
MAX_PEER_WORK = 1e9
MAX_OWN_WORK = 2e11
MAX_MATRIX_WORK = 1e8
# A width for each set of a batch would not broadcast against these in the peer.
NO_RULE = ("potential_field", "parzen_log_density", "forces", "mee_loss", "gram")


def log_uniform(low: float, high: float) -> int:
    return round(math.exp(random.uniform(math.log(low), math.log(high))))


def work(count: int, dimensions: int, sets: int, measure: str) -> float:
    if measure == "mee_loss":  # each output is a set of scalars
        dimensions, sets = 1, dimensions
    return max(sets, 1) * count ** (1 + (measure != "correntropy_loss")) * (dimensions + 40)


def draw_cell() -> Cell:
    interface = random.choice(["function"] * 4 + ["compiled", "module", "metric", "Lightning"])
    names = [name for name, entry in OURS.items() if getattr(entry, interface, True)]
    measure = random.choice(names + ["quadratic_entropy"] * (len(names) // 4))
    entry = OURS[measure]
    while True:
        count = log_uniform(32, 10**6)
        dimensions = random.choice([1, *(log_uniform(1, 12 if entry.density else 2048),) * 4])
        batched = interface != "metric" and not measure.endswith("_loss") and random.random() < 0.25
        sets = log_uniform(2, 1024) * batched
        limit = MAX_MATRIX_WORK if entry.matrix else MAX_OWN_WORK
        if batched or interface == "Lightning":
            limit = min(limit, MAX_PEER_WORK)
        elif entry.joined * dimensions <= 2 and not entry.matrix:
            limit = math.inf
        if work(count, dimensions, sets, measure) <= limit and count * dimensions <= 2**22:
            break
    options = ["", "", *["learnable"] * (interface != "metric")]
    options += ["weights"] * (bool(entry.weights) and interface != "metric")
    options += ["median", "silverman"] * (not any(word in measure for word in NO_RULE))
    return Cell(
        count,
        dimensions,
        measure,
        sets,
        dtype=random.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16]),
        data=random.choice(list(DRAWS)),
        width=random.choice([0.1, 0.5, 0.5, 3]),
        option=random.choice(options),
        gradient=interface == "Lightning" or (interface != "metric" and random.random() < 0.8),
        interface=interface,
    )


def peer_count(cell: Cell) -> int | None:
    excess = work(cell.count, cell.dimensions, cell.sets, cell.measure) / MAX_PEER_WORK
    return int(cell.count / math.sqrt(excess)) if excess > 1 else None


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
        seconds = cell.race(
            peer_count(cell), compiled=not options.no_compiled_peers, libraries=cell.dimensions <= 3
        )
        peer, ratio = best_peer(seconds)
        rows.append(
            (
                ratio,
                f"`{cell.measure}`",
                cell.count,
                cell.dimensions,
                describe(cell, threads),
                milliseconds(seconds["ours"]),
                peer + ", scaled" * bool(peer_count(cell)),
            )
        )
        print(*rows[-1], file=sys.stderr)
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
