"""Time value and gradient on an NVIDIA card beside the peers, as Markdown.

python scripts/benchmarks/gpu.py [mee] [entropy] [exponentials] [narrow]

With --dry-run it runs its code on tiny CPU tensors instead, under TRITON_INTERPRET=1, and prints
no figure.
"""

import argparse
import importlib.util
from collections.abc import Callable, Iterable
from functools import partial

import cells
import torch
import triton
import triton.language as tl
from cells import Cell, milliseconds
from timing import machine, print_header, print_row, time_side_by_side
from torch import Tensor

import torchitl

Step = Callable[[], Tensor]
BACKENDS = ("triton", "torch")
DIMENSIONS = (1, 3, 16, 64, 512)


@triton.jit
def _only_exponentials(results: tl.tensor, STEPS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(results + at)
    for _ in tl.range(STEPS, loop_unroll_factor=8):
        values = tl.exp2(-values)
    tl.store(results + at, values)


def _on(backend: str, step: Step) -> Tensor:
    with torchitl.use_backend(backend):
        return step()


def _step(loss: Callable[..., Tensor], leaf: Tensor, *others: Tensor) -> Tensor:
    leaf.grad = None
    value = loss(leaf, *others)
    value.backward()
    return value


class Benchmark:
    def __init__(self, dry_run: bool) -> None:
        self.dry_run, self.device = dry_run, "cpu" if dry_run else "cuda"

    def entropy(self) -> None:
        """The target is over dense torch at N = 256, and otherwise over the best peer."""
        peers = ("dense", "compiled", "KeOps")
        print_header("sets", "N", "d", "triton, ms", "torch", *peers, "speed-up", "target")
        shapes = [(0, count, d) for count in (256, 4096, 16384) for d in DIMENSIONS]
        for sets, count, dimensions in self._some([(1024, 256, 3), *shapes]):
            small = count == 256 and not sets
            cell = self._cell(count, dimensions, sets)
            torch.compiler.reset()
            others = cell.peers(compiled=not small, libraries=not small and not self.dry_run)
            seconds = self._race(cell.ours(), others)
            kinds = (
                [time for name, time in seconds.items() if name.startswith(kind)]
                for kind in (*BACKENDS, *peers)
            )
            best = min((seconds[name] for name in others), default=float("nan"))
            self._print(
                [sets or 1, count, dimensions],
                [milliseconds(min(kind)) if kind else "" for kind in kinds]
                + [f"{best / seconds['triton']:.1f}", 1 if small else 2],
            )

    def exponentials(self) -> None:
        """In one dimension the series would take over, so those sets are small and many."""
        print_header("sets", "N", "d", "pairs/ns", "exponentials/ns", "share", "target")
        programs, steps, block = (2, 8, 32) if self.dry_run else (2**14, 1024, 1024)
        values = torch.rand(programs * block, device=self.device)
        ceiling = partial(_only_exponentials[programs,], values, steps, block)
        for sets, count, dimensions in self._some([(1024, 4000, 1), (0, 2**17, 2), (0, 2**17, 3)]):
            cell = self._cell(count, dimensions, sets)
            ours, alone = time_side_by_side(
                {"ours": partial(_on, "triton", cell.ours()), "alone": ceiling}
            ).values()
            rate = max(cell.sets, 1) * cell.count**2 / ours / 1e9
            most = len(values) * steps / alone / 1e9
            self._print(
                [sets or 1, count, dimensions],
                [f"{rate:.0f}", f"{most:.0f}", f"{rate / most:.2f}", 0.5],
            )

    def mee(self) -> None:
        print_header("errors", "triton, ms", "torch", "`nn.MSELoss`", "ratio", "target")
        for count, target in self._some([(256, 5), (4096, 5), (10**5, ""), (10**6, "2 ms")]):
            wanted = torch.empty(9 if self.dry_run else count, device=self.device).cauchy_()
            predicted = torch.zeros_like(wanted, requires_grad=True)
            seconds = self._race(
                partial(_step, torchitl.MEELoss(), predicted, wanted),
                {"mse": partial(_step, torch.nn.MSELoss(), predicted, wanted)},
            )
            ratio = seconds["triton"] / seconds["mse"]
            self._print([count], [*map(milliseconds, seconds.values()), f"{ratio:.1f}", target])

    def narrow(self) -> None:
        """Narrow kernels leave the matrix units, and send rows to the log domain."""
        print_header("measure, N = 4096", "d", "σ/√d", "triton, ms", "torch")
        for measure, dimensions, width in self._some(
            [
                (measure, dimensions, width)
                for measure in ("quadratic_entropy", "renyi_divergence")
                for dimensions in (3, 64, 512)
                for width in (0.5, 0.05)
            ]
        ):
            cell = self._cell(4096, dimensions, measure=measure, width=width)
            seconds = self._race(cell.ours(), {})
            self._print([measure, dimensions, width], map(milliseconds, seconds.values()))

    def _race(self, ours: Step, others: dict[str, Step]) -> dict[str, float]:
        contenders = {backend: partial(_on, backend, ours) for backend in BACKENDS}
        torch.testing.assert_close(*(run() for run in contenders.values()), rtol=2e-5, atol=2e-5)
        return time_side_by_side(contenders | others, rounds=1 if self.dry_run else 5)

    def _cell(self, count: int, dimensions: int, sets: int = 0, **options: object) -> Cell:
        if self.dry_run:
            count, sets = 9, min(sets, 2)
        with torch.device(self.device):
            return Cell(count, dimensions, sets=sets, **options)

    def _some(self, rows: list) -> list:
        return rows[:2] if self.dry_run else rows

    def _print(self, labels: list[object], figures: Iterable[object]) -> None:
        print_row([*labels, *("-" if self.dry_run else figure for figure in figures)])


def main() -> None:
    tables = ["mee", "entropy", "exponentials", "narrow"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=tables, help=f"any of {tables}")
    parser.add_argument("--dry-run", action="store_true")
    arguments = parser.parse_args()
    if not set(arguments.tables) <= set(tables):
        parser.error(f"the tables are {tables}")
    if not arguments.dry_run:
        if not torch.cuda.is_available():
            parser.error("there is no CUDA card to measure")
        print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}; {machine()}")
        # A dense peer holds several temporaries of four bytes an element.
        cells.MAX_DENSE_ELEMENTS = torch.cuda.mem_get_info()[0] // 64
        cells.MAX_KEOPS_ELEMENTS = 2**40
        if not importlib.util.find_spec("pykeops"):
            print("KeOps is not installed, so the speed-ups leave it out.")
    torch.manual_seed(0)
    benchmark = Benchmark(arguments.dry_run)
    for name in arguments.tables:
        getattr(benchmark, name)()


if __name__ == "__main__":
    main()
