"""Memory, the wait for a first result, and the distance to the processor's arithmetic limit.

python scripts/benchmarks/limits.py [memory] [first_result] [arithmetic] [interfaces]
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from cells import Cell, milliseconds
from timing import machine, print_header, print_row, time_side_by_side

import torchitl
from torchitl._core.jit import jit
from torchitl.kernels.numba.simd import lane_math, lane_memory, lanes

MEMORY = """
import peers, re, torch, torchitl
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
for count in (300, 20_000):
    before = peak()
    x = torch.randn(count, 3, requires_grad=True)
    with torchitl.use_backend({backend!r}):
        {entropy}.backward()
print((peak() - before) / 1024)
"""
FIRST_RESULT = """
import time, torch
x = torch.randn({count}, 1, requires_grad=True)
start = time.perf_counter()
import torchitl
torchitl.MEELoss()(x, torch.zeros_like(x)).backward()
print(time.perf_counter() - start)
"""
MANY_FIRST_RESULTS = """
import time, torch
def samples(*shape):
    return torch.randn(shape, requires_grad=True)
start = time.perf_counter()
import torchitl
from torchitl import functional as F
wide, other, outlier = samples(256, 16), samples(256, 16), torch.eye(256, 16)[:, :1] * 1e3
for value in [
    *(torchitl.MEELoss()(samples(count, 1), torch.zeros(count, 1)) for count in (128, 4096)),
    torchitl.EntropyLoss()(wide),
    torchitl.CSDivergenceLoss()(wide, other),
    torchitl.MutualInformationLoss()(wide, other),
    torchitl.MMDLoss()(wide, other),
    *(F.renyi_divergence(x, other.detach(), 2.0, alpha=1) for x in (wide, wide + outlier)),
    F.quadratic_entropy(wide, "median", weights=torch.rand(256)),
    F.quadratic_entropy(wide.double(), 2.0),
    F.quadratic_entropy(samples(20_000, 2), 0.5),
]:
    value.backward()
print(time.perf_counter() - start)
"""


def in_new_process(code: str, **environment: str) -> float:
    command = [sys.executable, "-c", code]
    return float(
        subprocess.check_output(command, cwd=Path(__file__).parent, env=os.environ | environment)
    )


def memory() -> None:
    print_header("`quadratic_entropy`, N = 20,000, d = 3", "extra peak memory, MB")
    ours = "torchitl.functional.quadratic_entropy(x, 1.0)"
    for name, backend, entropy in [
        ("numba back end", "numba", ours),
        ("torch back end", "torch", ours),
        ("dense torch", "auto", "peers.Dense(peers.by_product).quadratic_entropy(x, x, 1.0)"),
    ]:
        print_row([name, f"{in_new_process(MEMORY.format(backend=backend, entropy=entropy)):.0f}"])


def first_result() -> None:
    print_header("from `import torchitl` to the first gradient", "cold, s", "cached, s")
    scripts = {f"`MEELoss`, N = {count}": FIRST_RESULT.format(count=count) for count in (128, 4096)}
    for name, code in (scripts | {"eleven calls of different kinds": MANY_FIRST_RESULTS}).items():
        with tempfile.TemporaryDirectory() as cache:
            waits = [in_new_process(code, NUMBA_CACHE_DIR=cache) for _ in range(2)]
        print_row([name, *(f"{wait:.1f}" for wait in waits)])


@jit
def _multiply_and_add(numbers: np.ndarray, repeats: int) -> None:
    block = lane_memory.load_block(numbers, (0,))
    for _ in range(repeats):
        block = lane_math.fma(block, 0.5, 1.0)
    lane_memory.store(numbers, (0,), block)


def arithmetic() -> None:
    numbers, repeats = np.ones(lanes.ROWS * lanes.lane_count(np.dtype("float32")), "float32"), 10**6
    (seconds,) = time_side_by_side({"": partial(_multiply_and_add, numbers, repeats)}).values()
    peak = len(numbers) * repeats / seconds
    print(f"\nOne core does {peak / 1e9:.0f} billion float32 multiply-adds a second.")
    print_header(
        "N = 4096, d",
        "ms",
        "billion pairs/s",
        "share of the limit",
        "three `torch.mm`, ms",
        "torch back end, ms",
    )
    for dimensions in (3, 16, 64, 512):
        cell, matrix = Cell(4096, dimensions), torch.rand(4096, 4096)
        x, step = cell.x.detach(), cell.ours()

        def products(x: torch.Tensor = x, matrix: torch.Tensor = matrix) -> None:
            torch.mm(x, x.T, out=matrix), matrix @ x, matrix.T @ x

        contenders = {"ours": step, "mm": products, "torch": torchitl.use_backend("torch")(step)}
        ours, *others = time_side_by_side(contenders, 1).values()
        pairs = 4096 * 4095 / 2 / ours
        # Per pair: three multiply-adds a coordinate, and seven for the kernel and its column sum.
        share = pairs * (3 * dimensions + 7) / peak
        print_row(
            [
                dimensions,
                milliseconds(ours),
                f"{pairs / 1e9:.2f}",
                f"{share:.0%}",
                *map(milliseconds, others),
            ]
        )


def interfaces() -> None:
    kinds = {name: {"interface": name} for name in ("function", "module", "compiled")}
    kinds["function (value)"] = {"gradient": False}
    kinds["metric (value)"] = {"gradient": False, "interface": "metric"}
    print_header("`quadratic_entropy`, ms", *kinds)
    for count, dimensions in [(200, 1), (3000, 5), (900, 300), (500_000, 1)]:
        torch.compiler.reset()
        steps = {name: Cell(count, dimensions, **kind).ours() for name, kind in kinds.items()}
        seconds = time_side_by_side(steps)
        print_row([f"N = {count:,}, d = {dimensions}", *map(milliseconds, seconds.values())])


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(machine())
    tables = {table.__name__: table for table in (memory, first_result, arithmetic, interfaces)}
    for name in sys.argv[1:] or tables:
        tables[name]()
