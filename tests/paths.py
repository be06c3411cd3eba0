"""Every way of computing the kernel sum, forced on inputs of any size."""

import contextlib
import math
import pkgutil
from dataclasses import dataclass, field
from unittest import mock

import torch

import torchitl
from torchitl._core import thresholds


@dataclass
class Path:
    name: str
    backend: str
    dimensions: tuple[int, ...]  # those that the tests use on it
    witness: str  # a function that runs only on this path
    thresholds: dict = field(default_factory=dict)
    patches: dict = field(default_factory=dict)
    threads: int = 1
    device: str = "cpu"
    unserved: tuple[str, ...] = ()  # the measures that never take it, by the start of their ids

    def serves(self, measure):
        return measure.kernel_sum and not str(measure).startswith(self.unserved)

    @contextlib.contextmanager
    def forced(self):
        """Yields a mock that records the witness's calls."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torchitl.use_backend(self.backend))
            stack.enter_context(mock.patch.object(thresholds, "MIN_NANOSECONDS_PER_THREAD", 1e-3))
            for name, value in self.thresholds.items():
                stack.enter_context(mock.patch.object(thresholds, name, value))
            for target, value in self.patches.items():
                stack.enter_context(mock.patch(target, value))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.threads)
            witness = mock.Mock(wraps=pkgutil.resolve_name(self.witness))
            yield stack.enter_context(mock.patch(self.witness, witness))


def on_all_devices(value):
    return {"cpu": value, "gpu": value}


_CPU = "torchitl.kernels.numba"
AS_IF_LARGE = {"SMALL_MAX_POINTS": 0, "ONE_PASS_MAX_POINTS": 0}
_NO_SERIES = AS_IF_LARGE | {"SERIES_MIN_PARTNERS": {}}
_SERIES = AS_IF_LARGE | {
    "SERIES_MIN_PARTNERS": {1: 0, 2: 0},
    "SERIES_MIN_POINTS_PER_CELL": {1: 0.2, 2: 0.2},
}
_PRODUCTS = {"PRODUCTS_MIN_DIMENSIONS": {32: 1, 64: 1}, "PRODUCTS_MIN_POINTS": 1}
_IN_TORCH = {"NUMPY_MAX_ELEMENTS": 0}
_SMALL_TILES = {f"{_CPU}.tiles.tile_size": lambda dimensions: 32}
_NO_TWO_PASS = {f"{_CPU}.two_pass.log_fields.TwoPass.log_fields": lambda self, wanted: None}
# These fast forms decline where the series pays, which leaves them to the sums.
_BY_SUMS = {f"{_CPU}.measures.{name}.series_pays": lambda *_: True for name in ("mmd", "by_fields")}
_TWO_PASS = f"{_CPU}.two_pass.fields.add_fields"
# These need no gradient by columns, and share no distances.
_TOTALS = ("information_pot", "quadratic_entropy", "mee_loss", "correntropy", "matrix", "mmd")
_WITHOUT_DIAGONAL = ("quadratic_entropy-leave", "renyi_entropy-alpha=0.5-leave")

PATHS = [
    Path(
        "tiled",
        "torch",
        dimensions=(1, 3),
        witness="torchitl.kernels.torch.tiled.Differences",
        thresholds={
            "LINE_MIN_PARTNERS": on_all_devices(math.inf),
            "MATMUL_MIN_DIMENSIONS": on_all_devices(math.inf),
            "TILE_ELEMENTS": on_all_devices(5000),
        },
    ),
    Path(
        "matmul",
        "torch",
        dimensions=(2, 19),
        witness="torchitl.kernels.torch.products._extended",
        thresholds={
            "MATMUL_MIN_DIMENSIONS": on_all_devices(1),
            "MATMUL_MIN_ELEMENTS": on_all_devices(0),
            "TILE_ELEMENTS": on_all_devices(2000),
        },
    ),
    Path(
        "small",
        "numba",
        dimensions=(1, 3, 19),
        witness=f"{_CPU}.two_pass.small_sets._fill_fields",
        thresholds={"SMALL_MAX_PAIRS": 2**20, "ONE_PASS_MAX_POINTS": 0},
        unserved=(
            "information_forces",
            "mee_loss",
            "cka",
            "mmd",
            "matrix_mutual",
            *_WITHOUT_DIAGONAL,
        ),
    ),
    Path(
        "direct",
        "numba",
        dimensions=(1, 3, 19),
        witness=f"{_CPU}.direct.sums.add_moments",
        thresholds=_NO_SERIES,
        patches=_NO_TWO_PASS | _BY_SUMS,
    ),
    Path(
        "direct-threads",
        "numba",
        dimensions=(2,),
        witness=f"{_CPU}.schedule.thread_map",
        thresholds=_NO_SERIES | _IN_TORCH,
        patches=_SMALL_TILES | _NO_TWO_PASS,
        threads=3,
    ),
    Path(
        "direct-products",
        "numba",
        dimensions=(3, 19),
        witness=f"{_CPU}.direct.sums.sum_by_products",
        thresholds=_NO_SERIES | _PRODUCTS,
        patches=_SMALL_TILES | _NO_TWO_PASS | _BY_SUMS,
        threads=2,
    ),
    Path(
        "two-pass",
        "numba",
        dimensions=(1, 3, 19),
        witness=_TWO_PASS,
        thresholds=_NO_SERIES,
        unserved=_TOTALS,
    ),
    Path(
        "two-pass-threads",
        "numba",
        dimensions=(2,),
        witness=_TWO_PASS,
        thresholds=_NO_SERIES | {"KEEP_MIN_DIMENSIONS": 0},
        patches=_SMALL_TILES,
        threads=3,
        unserved=_TOTALS,
    ),
    Path(
        "skipping",
        "numba",
        dimensions=(1, 3),
        witness=f"{_CPU}.tiles.tiles_in_reach",
        thresholds=_NO_SERIES | {"SKIP_TILES_MIN_PAIRS": 0, "SKIP_TILES_MIN_FRACTION": -1},
        patches=_SMALL_TILES | _BY_SUMS,
    ),
    Path(
        "series",
        "numba",
        dimensions=(1, 2),
        witness=f"{_CPU}.series.grid.overlap",
        thresholds=_SERIES,
    ),
    Path(
        "series-threads",
        "numba",
        dimensions=(1,),
        witness=f"{_CPU}.series.grid.overlap",
        thresholds=_SERIES | _IN_TORCH,
        threads=2,
    ),
]
