"""The torch back end, which serves every device."""

from functools import partial

from torchitl.kernels import whole_matrix
from torchitl.kernels.interface import Backend
from torchitl.kernels.operations.gram import Exponents
from torchitl.kernels.operations.log_sum import LogSum
from torchitl.kernels.operations.mee import MEE
from torchitl.kernels.operations.rms_width import RmsWidth
from torchitl.kernels.operations.shared import SharedFields
from torchitl.kernels.torch import mee, rms_width
from torchitl.kernels.torch.on_host import on_host_if_small
from torchitl.kernels.torch.tiled import geometry_for_whole_matrix, moments

BACKEND = Backend(
    "torch",
    moments,
    {
        LogSum: partial(whole_matrix.log_sum, geometry_for_whole_matrix),
        SharedFields: partial(whole_matrix.joint_fields, geometry_for_whole_matrix),
        Exponents: partial(whole_matrix.exponents, geometry_for_whole_matrix),
        RmsWidth: partial(on_host_if_small, rms_width.width),
        MEE: partial(on_host_if_small, partial(mee.loss, moments)),
    },
)
