"""The paths that devices take, on CUDA if there is a card and on the CPU otherwise."""

import importlib.util
import math
import os

import torch

from tests.paths import PATHS, Path

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HAS_TRITON = importlib.util.find_spec("triton") is not None
DEVICE = "cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu"
RUNS_TRITON = HAS_TRITON and (INTERPRETED or DEVICE == "cuda")

_GPU = "torchitl.kernels.triton"
_ANY_SIZE = {
    "torchitl._core.thresholds.LINE_MIN_PARTNERS": {"cpu": 0, "gpu": 0},
    "torchitl._core.thresholds.NO_WAIT_ELEMENTS": 0,
}
_ANY_SCATTER = {"SERIES_MIN_POINTS_PER_CELL": {1: 0.2, 2: 0.2}}


def _wide_tiles():
    """The interpreter pays per operation, whatever the tile's size."""
    from torchitl.kernels.triton import exact, fused

    def exact_tile(dimensions, products):
        return exact.Tile(64, 64, 1 if dimensions == 1 else 16 if dimensions < 64 else 256)

    return {
        f"{_GPU}.fused._tile": lambda x, order: fused.Tile(128, 64, 1),
        f"{_GPU}.exact._tile": exact_tile,
        f"{_GPU}.standardised.TILE_DEPTH": 128,
        f"{_GPU}.standardised._ROWS": 128,
        f"{_GPU}.products.TILE_DEPTH": 128,
        f"{_GPU}.products._REVIEW_ROWS": 128,
        f"{_GPU}.series._POINTS": 128,
        f"{_GPU}.series._ADDING_PROGRAMS": 1,
    }


def _triton(name, dimensions, witness, patches, thresholds=None):
    patches = patches | (_wide_tiles() if INTERPRETED and HAS_TRITON else {})
    witness = f"{_GPU}.{witness}"
    return Path(name, "triton", dimensions, witness, thresholds or {}, patches, device=DEVICE)


_NO_FUSED = {f"{_GPU}.fused.MAX_DIMENSIONS": 0}
TRITON_PATHS = [
    _triton("triton-fused", (1, 3), "fused.fused_sums", {}),
    _triton(
        "triton-series",
        (1,),
        "series.series_sums",
        _ANY_SIZE | {"torchitl._core.thresholds.TRITON_SERIES_MIN_PAIRS": 0},
        _ANY_SCATTER,
    ),
    _triton(
        "triton-products",
        (19,),
        "standardised.standardise",
        _NO_FUSED | {"torchitl._core.thresholds.TRITON_PRODUCTS_MIN_ELEMENTS": 0},
    ),
    _triton(
        "triton-exact",
        (19,),
        "exact.redo_rows",
        _NO_FUSED | {"torchitl._core.thresholds.TRITON_PRODUCTS_MIN_ELEMENTS": math.inf},
    ),
]

TORCH_PATHS = [
    Path(
        "torch-series",
        "torch",
        (1,),
        "torchitl.kernels.torch.series.series_sums",
        _ANY_SCATTER | {"TILE_ELEMENTS": {"cpu": 2**13, "gpu": 2**13}},
        _ANY_SIZE,
        device=DEVICE,
    ),
    *(
        Path(
            f"torch-{path.name}",
            "torch",
            path.dimensions,
            path.witness,
            path.thresholds,
            {"torchitl._core.thresholds.NO_WAIT_ELEMENTS": 0},
            device=DEVICE,
        )
        for path in PATHS
        if path.backend == "torch" and DEVICE != "cpu"  # `tests.contract` runs them on the CPU
    ),
]
