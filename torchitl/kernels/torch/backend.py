"""The torch back end, which serves every device."""

from torchitl.kernels.interface import Backend
from torchitl.kernels.torch.tiled import moments

BACKEND = Backend("torch", moments)
