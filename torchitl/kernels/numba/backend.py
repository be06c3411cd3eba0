"""The numba back end, for CPU tensors."""

import torch

from torchitl.kernels.cauchy_schwarz import CSDivergence
from torchitl.kernels.hsic import HSIC
from torchitl.kernels.interface import Backend
from torchitl.kernels.log_sum import LogSum
from torchitl.kernels.mee import MEE
from torchitl.kernels.mmd import MMD
from torchitl.kernels.numba import fast_forms, mee
from torchitl.kernels.numba.cauchy_schwarz import cauchy_schwarz
from torchitl.kernels.numba.hsic import hsic
from torchitl.kernels.numba.mmd import mmd
from torchitl.kernels.numba.moments import moments
from torchitl.kernels.numba.pair_median import pair_median
from torchitl.kernels.numba.rms_width import rms_width
from torchitl.kernels.pair_median import PairMedian
from torchitl.kernels.rms_width import RmsWidth
from torchitl.kernels.shared import SharedFields


def _check(device: torch.device) -> None:
    if device.type != "cpu":
        raise RuntimeError(f"the numba back end takes CPU tensors, got one on {device}")


BACKEND = Backend(
    "numba",
    moments,
    {
        LogSum: fast_forms.log_sum,
        CSDivergence: cauchy_schwarz,
        SharedFields: fast_forms.shared_fields,
        MEE: mee.loss,
        RmsWidth: rms_width,
        PairMedian: pair_median,
        MMD: mmd,
        HSIC: hsic,
    },
    _check,
)
