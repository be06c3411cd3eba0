"""Information theoretic learning for PyTorch."""

from torchitl import bandwidth, functional
from torchitl.kernels import use_backend
from torchitl.nn import ErrorEntropyLoss, MEELoss

__all__ = ["ErrorEntropyLoss", "MEELoss", "bandwidth", "functional", "use_backend"]
