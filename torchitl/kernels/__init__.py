"""The one kernel sum under every Parzen measure. docs/architecture.md describes its parts."""

from torchitl.kernels.backends import use_backend
from torchitl.kernels.pairs import Width
from torchitl.kernels.pull import kernel_pull
from torchitl.kernels.sums import log_kernel_field, log_mean_kernel

__all__ = ["Width", "kernel_pull", "log_kernel_field", "log_mean_kernel", "use_backend"]
