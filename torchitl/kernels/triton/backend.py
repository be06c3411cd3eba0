"""The Triton back end, for NVIDIA cards."""

from functools import partial

from torchitl.kernels import whole_matrix
from torchitl.kernels.interface import Backend
from torchitl.kernels.operations.cauchy_schwarz import CSDivergence
from torchitl.kernels.operations.gram import Exponents
from torchitl.kernels.operations.hsic import HSIC
from torchitl.kernels.operations.log_sum import LogSum
from torchitl.kernels.operations.measures import CSInformation, QuadraticEntropy
from torchitl.kernels.operations.mee import MEE
from torchitl.kernels.operations.mmd import MMD
from torchitl.kernels.operations.rms_width import RmsWidth
from torchitl.kernels.operations.shared import SharedFields
from torchitl.kernels.triton import entropy, mee, rms_width, two_sets, two_variables
from torchitl.kernels.triton.launch import check_device
from torchitl.kernels.triton.moments import geometry, moments

BACKEND = Backend(
    "triton",
    moments,
    {
        LogSum: partial(whole_matrix.log_sum, geometry),
        SharedFields: partial(whole_matrix.joint_fields, geometry),
        QuadraticEntropy: entropy.entropy,
        Exponents: partial(whole_matrix.exponents, geometry),
        RmsWidth: rms_width.width,
        CSDivergence: two_sets.compare_sets,
        MMD: two_sets.compare_sets,
        CSInformation: two_variables.dependence,
        HSIC: two_variables.dependence,
        MEE: mee.loss,
    },
    check_device,
)
