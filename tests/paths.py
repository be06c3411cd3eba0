"""Every way of computing the kernel sum, forced on inputs of any size."""

import contextlib
import math
import pkgutil
from dataclasses import dataclass, field
from unittest import mock

import torch

import torchitl
from torchitl._core import threads as _threads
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

    @contextlib.contextmanager
    def forced(self):
        """Yields a mock that records the witness's calls."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torchitl.use_backend(self.backend))
            stack.enter_context(mock.patch.object(_threads, "MIN_NANOSECONDS_PER_THREAD", 1e-3))
            for name, value in self.thresholds.items():
                stack.enter_context(mock.patch.object(thresholds, name, value))
            for target, value in self.patches.items():
                stack.enter_context(mock.patch(target, value))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.threads)
            witness = mock.Mock(wraps=pkgutil.resolve_name(self.witness))
            yield stack.enter_context(mock.patch(self.witness, witness))


def _on_all_devices(value):
    return {"cpu": value, "gpu": value}


_CPU = "torchitl.kernels.numba"
_NO_SERIES = {"SERIES_MIN_PARTNERS": {}}
_SERIES = {
    "SERIES_MIN_PARTNERS": {1: 0, 2: 0},
    "SERIES_MIN_POINTS_PER_CELL": {1: 0.2, 2: 0.2},
}
_IN_TORCH = {"NUMPY_MAX_ELEMENTS": 0}
_SMALL_TILES = {f"{_CPU}.tiles.tile_size": lambda dimensions: 32}
_ONE_PASS = {f"{_CPU}.two_pass.log_fields.TwoPass.log_fields": lambda self, wanted: None}
# The fast forms of MMD and HSIC decline where the series pays, which leaves them to the sums.
_BY_SUMS = {f"{_CPU}.{name}.series_pays": lambda *_: True for name in ("mmd", "hsic")}

PATHS = [
    Path(
        "tiled",
        "torch",
        (1, 3),
        "torchitl.kernels.torch.tiled.Differences",
        {
            "LINE_MIN_PARTNERS": _on_all_devices(math.inf),
            "MATMUL_MIN_DIMENSIONS": math.inf,
            "TILE_ELEMENTS": _on_all_devices(5000),
        },
    ),
    Path(
        "matmul",
        "torch",
        (2, 19),
        "torchitl.kernels.torch.products._squared_norms",
        {
            "MATMUL_MIN_DIMENSIONS": 1,
            "MATMUL_MIN_ELEMENTS": _on_all_devices(0),
            "TILE_ELEMENTS": _on_all_devices(2000),
        },
    ),
    Path(
        "fused",
        "numba",
        (1, 3, 19),
        f"{_CPU}.direct.fused.add_moments",
        _NO_SERIES,
        _ONE_PASS | _BY_SUMS,
    ),
    Path(
        "fused-threads",
        "numba",
        (2,),
        f"{_CPU}.schedule.thread_map",
        _NO_SERIES | _IN_TORCH,
        _SMALL_TILES | _ONE_PASS,
        3,
    ),
    # The two-pass path serves only some sums. `test_two_pass.py` sees that it does.
    Path("two-pass", "numba", (1, 3, 19), f"{_CPU}.schedule.sweep", _NO_SERIES),
    Path(
        "two-pass-threads",
        "numba",
        (2,),
        f"{_CPU}.schedule.thread_map",
        _NO_SERIES | {"KEEP_MIN_DIMENSIONS": 0},
        _SMALL_TILES,
        3,
    ),
    Path(
        "skipping",
        "numba",
        (1, 3),
        f"{_CPU}.tiles.tiles_in_reach",
        _NO_SERIES | {"SKIP_TILES_MIN_PAIRS": 0},
        _SMALL_TILES | _BY_SUMS | {f"{_CPU}.tiles._MIN_SHARE_OUT_OF_REACH": -1},
    ),
    Path("series", "numba", (1, 2), f"{_CPU}.series.grid.overlap", _SERIES),
    Path(
        "series-threads",
        "numba",
        (1,),
        f"{_CPU}.series.grid.overlap",
        _SERIES | _IN_TORCH,
        threads=2,
    ),
]
