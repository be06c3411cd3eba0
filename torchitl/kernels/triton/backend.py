"""The Triton back end, for NVIDIA cards."""

from torchitl.kernels.interface import Backend
from torchitl.kernels.triton.launch import check_device
from torchitl.kernels.triton.moments import moments

BACKEND = Backend("triton", moments, {}, check_device)
