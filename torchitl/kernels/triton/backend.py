"""The Triton back end, for NVIDIA cards."""

from functools import partial

from torchitl.kernels import whole_matrix
from torchitl.kernels.cauchy_schwarz import CSDivergence
from torchitl.kernels.gram import Exponents
from torchitl.kernels.hsic import HSIC
from torchitl.kernels.interface import Backend
from torchitl.kernels.log_sum import LogSum
from torchitl.kernels.measures import CSInformation, QuadraticEntropy
from torchitl.kernels.mee import MEE
from torchitl.kernels.mmd import MMD
from torchitl.kernels.rms_width import RmsWidth
from torchitl.kernels.shared import SharedFields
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
