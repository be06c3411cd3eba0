"""The paths that devices take, on CUDA if there is a card and on the CPU otherwise."""

import importlib.util
import math
import os
import sys

import torch

from tests.paths import Path, on_all_devices
from torchitl._core import devices

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HAS_TRITON = importlib.util.find_spec("triton") is not None
DEVICE = "cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu"
RUNS_TRITON = HAS_TRITON and (INTERPRETED or DEVICE == "cuda")

_TRITON, _TORCH = "torchitl.kernels.triton", "torchitl.kernels.torch"


def as_on_a_device():
    """Patches under which CPU tensors take the branches that CUDA tensors take."""
    importlib.import_module(f"{_TORCH}.backend")
    answers = {"can_read": lambda tensor: False, "device_kind": lambda tensor: "gpu"}
    return {
        f"{module}.{name}": answer
        for module, members in list(sys.modules.items())
        if module.startswith("torchitl")
        for name, answer in answers.items()
        if vars(members).get(name) is getattr(devices, name)
    }


def _wide_tiles():
    """The interpreter pays per operation, whatever the tile's size."""
    from torchitl.kernels.triton import differences, log_domain, products, registers

    def chunk(dimensions):
        return 1 if dimensions == 1 else 32 if dimensions < 64 else 256

    return {
        f"{_TRITON}.registers._tile": lambda job, order: registers.Tile(128, 64, 1),
        f"{_TRITON}.log_domain._tile": lambda d: log_domain.Tile(64, 64, chunk(d)),
        f"{_TRITON}.differences._exponent_tile": lambda d: differences.Tile(32, 128, chunk(d), 1),
        f"{_TRITON}.differences._moment_tile": lambda d: differences.Tile(32, 128, chunk(d), 1),
        f"{_TRITON}.products._moment_tile": lambda d: products.Tile(128, 128, chunk(d), 4, 1),
        f"{_TRITON}.products._FACTOR_ROWS": 128,
        f"{_TRITON}.two_sets._TILE": {"ROWS": 64, "COLUMNS": 128},
        f"{_TRITON}.two_variables._TILE": {"ROWS": 64, "COLUMNS": 128},
        f"{_TRITON}.series._POINTS": 128,
        f"{_TRITON}.series._ADDING_PROGRAMS": 1,
    }


WIDE_TILES = _wide_tiles() if INTERPRETED and HAS_TRITON else {}


# By a Triton path's witness. The MEE loss has its own kernels, and products take only float32.
_UNSERVED = {
    "panels.panel_sums": ("mee_loss",),
    "differences.fill_exponents": ("mee_loss",),
    "products.factorise": ("mee_loss", "correntropy", "cka", "matrix"),
}


def _path(name, dimensions, witness, **thresholds):
    backend = name.partition("-")[0]
    patches = as_on_a_device() if DEVICE == "cpu" else {}
    patches |= WIDE_TILES if backend == "triton" else {}
    unserved = _UNSERVED.get(witness.removeprefix(f"{_TRITON}."), ())
    return Path(
        name, backend, dimensions, witness, thresholds, patches, device=DEVICE, unserved=unserved
    )


_BY_ROWS = {"WHOLE_MATRIX_MAX_PAIRS": on_all_devices(0)}
_SERIES = _BY_ROWS | {
    "LINE_MIN_PARTNERS": on_all_devices(0),
    "SERIES_MIN_POINTS_PER_CELL": {1: 0.2, 2: 0.2},
    "TRITON_SERIES_MIN_PAIRS": 0,
}
_PANELS = {"TRITON_FEW_DIMENSIONS": 0}
_PRODUCTS = _PANELS | {
    "TRITON_PRODUCTS_MIN_ELEMENTS": 0,
    "MATMUL_MIN_ELEMENTS": on_all_devices(0),
    "MATMUL_MIN_DIMENSIONS": on_all_devices(1),
}
_SMALL_TILES = _BY_ROWS | {"TILE_ELEMENTS": on_all_devices(2**13)}
_ONLY_DIFFERENCES = {"MATMUL_MIN_ELEMENTS": on_all_devices(math.inf)}

TRITON_PATHS = [
    _path("triton-registers", (1, 3), f"{_TRITON}.registers.register_sums", **_BY_ROWS),
    _path("triton-series", (1,), f"{_TRITON}.series.series_sums", **_SERIES),
    _path("triton-differences", (19,), f"{_TRITON}.panels.panel_sums", **_PANELS, **_BY_ROWS),
    _path("triton-products", (19,), f"{_TRITON}.products.factorise", **_PRODUCTS, **_BY_ROWS),
    _path("triton-whole-differences", (1, 3), f"{_TRITON}.differences.fill_exponents", **_PANELS),
    _path("triton-whole-products", (19,), f"{_TRITON}.products.factorise", **_PRODUCTS),
]

TORCH_PATHS = [
    _path("torch-series", (1,), f"{_TORCH}.series.series_sums", **_SERIES | _SMALL_TILES),
    _path("torch-tiles", (1, 3), f"{_TORCH}.tiled._sum_tiles", **_ONLY_DIFFERENCES, **_SMALL_TILES),
    _path("torch-products", (2, 19), f"{_TORCH}.products._extended", **_PRODUCTS, **_SMALL_TILES),
    _path("torch-whole-differences", (1, 3), f"{_TORCH}.tiled.Differences", **_ONLY_DIFFERENCES),
    _path("torch-whole-products", (2, 19), f"{_TORCH}.products._extended", **_PRODUCTS),
]
