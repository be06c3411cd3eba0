"""Information theoretic learning for PyTorch."""

import importlib
from types import ModuleType

from torchitl import bandwidth, functional

# Imported now, so that it can tell a child that is forked later from this process.
from torchitl._core import threads as _threads  # noqa: F401
from torchitl._core.version import __version__ as __version__
from torchitl.kernels import use_backend
from torchitl.nn import (
    CorrentropyLoss,
    CSDivergenceLoss,
    EntropyLoss,
    ErrorEntropyLoss,
    HSICLoss,
    ImageMutualInformationLoss,
    MatrixEntropyLoss,
    MEELoss,
    MMDLoss,
    MutualInformationLoss,
)

__all__ = [
    "CSDivergenceLoss",
    "CorrentropyLoss",
    "EntropyLoss",
    "ErrorEntropyLoss",
    "HSICLoss",
    "ImageMutualInformationLoss",
    "MEELoss",
    "MMDLoss",
    "MatrixEntropyLoss",
    "MutualInformationLoss",
    "bandwidth",
    "functional",
    "use_backend",
]

# These import Lightning, SciPy or matplotlib, so they are loaded on first use.
_LAZY = ("estimators", "lightning", "metrics", "plot")


def __getattr__(name: str) -> ModuleType:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
