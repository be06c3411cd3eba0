"""The one kernel sum under every Parzen measure. docs/architecture.md describes its parts."""

from torchitl.kernels.backends import use_backend
from torchitl.kernels.operations.pull import kernel_pull
from torchitl.kernels.operations.shared import concatenated, log_channel_fields, log_joint_fields
from torchitl.kernels.operations.sums import (
    log_kernel_field,
    log_mean_kernel,
    log_mean_kernel_near_one,
)
from torchitl.kernels.pairs import Width

__all__ = [
    "Width",
    "concatenated",
    "kernel_pull",
    "log_channel_fields",
    "log_joint_fields",
    "log_kernel_field",
    "log_mean_kernel",
    "log_mean_kernel_near_one",
    "use_backend",
]
