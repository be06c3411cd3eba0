"""Race randomly drawn cells, so that nothing can be tuned to them, and list the worst first.

python scripts/benchmarks/sweep.py [--cells 60] [--seed 0] [--chart sweep.png] [--log sweep.jsonl]
"""

import argparse
import json
import math
import random
import statistics
import sys
import time
from pathlib import Path

import matplotlib.pyplot as plt
import timing
import torch
from cells import DRAWS, Cell, best_peer, milliseconds
from measures import OURS
from peers import RULES
from timing import machine, print_header, print_row

# In pairs times (dimensions + 40). Past the first, peers are timed on fewer samples and scaled up.
MAX_PEER_WORK = 1e9
MAX_OWN_WORK = 2e10
MAX_MATRIX_WORK = 1e8
# Compiling takes most of the time. It is skipped in a cell that is lost already, or won by this.
OUT_OF_REACH = 30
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
    options += list(RULES) * (not any(word in measure for word in NO_RULE))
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
        cell.option if cell.option in RULES else f"σ = {cell.width}√d",
        cell.option * (cell.option in ("weights", "learnable")),
        "value only" * (not cell.gradient),
        cell.interface * (cell.interface != "function"),
        "two threads" * (threads == 2),
    ]
    return ", ".join(filter(None, words))


def race(threads: int, compiled: bool) -> list:
    """Draw a cell, and return its row of the table."""
    cell = draw_cell()
    torch.set_num_threads(threads)
    seconds = cell.race(peer_count(cell), compiled=False, libraries=cell.dimensions <= 3)
    if compiled and 1 <= best_peer(seconds)[1] < OUT_OF_REACH:
        seconds = cell.race(peer_count(cell), libraries=cell.dimensions <= 3)
    peer, ratio = best_peer(seconds)
    setting = [f"`{cell.measure}`", cell.count, cell.dimensions, describe(cell, threads)]
    return [
        ratio,
        *setting,
        milliseconds(seconds["ours"]),
        peer + ", scaled" * bool(peer_count(cell)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 1, 2])
    parser.add_argument("--no-compiled-peers", action="store_true", help="ten times quicker")
    parser.add_argument("--chart", help="where to save a picture")
    parser.add_argument("--log", type=Path, help="keeps the finished cells, to resume from")
    options = parser.parse_args()
    if options.threads == [1]:
        timing.clock = time.process_time
    print(machine())

    resumes = options.log and options.log.exists()
    rows = list(map(json.loads, options.log.read_text().splitlines())) if resumes else []
    for index in range(len(rows), options.cells):
        random.seed(f"{options.seed}, {index}")
        torch.manual_seed(random.getrandbits(32))
        rows.append(race(random.choice(options.threads), not options.no_compiled_peers))
        print(*rows[-1], file=sys.stderr)
        if options.log:
            options.log.write_text("".join(json.dumps(row) + "\n" for row in rows))

    print_header("speed-up", "measure", "N", "d", "setting", "ours, ms", "best peer")
    for ratio, *others in sorted(rows):
        print_row([f"{ratio:.2f}", *others])
    print(f"\nmedian speed-up {statistics.median(row[0] for row in rows):.1f}")
    if options.chart:
        ratios, _, counts, dimensions, *_ = zip(*rows, strict=True)
        figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
        figure.colorbar(ax.scatter(counts, ratios, c=dimensions, norm="log"), label="dimensions d")
        ax.axhline(1, color="0.3", linewidth=1)
        ax.axhline(2, color="0.3", linewidth=1, linestyle=":")
        ax.set(xscale="log", yscale="log", xlabel="samples N", ylabel="speed-up over the best peer")
        figure.savefig(options.chart)


if __name__ == "__main__":
    main()
