"""The loss modules. They are also at the top level of the package."""

from torchitl.nn.error import CorrentropyLoss, ErrorEntropyLoss, MEELoss
from torchitl.nn.image import ImageMutualInformationLoss
from torchitl.nn.information import (
    CSDivergenceLoss,
    EntropyLoss,
    MatrixEntropyLoss,
    MutualInformationLoss,
)
from torchitl.nn.statistics import HSICLoss, MMDLoss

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
]
