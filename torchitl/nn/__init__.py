"""The loss modules. They are also at the top level of the package."""

from torchitl.nn.error import CorrentropyLoss, ErrorEntropyLoss, MEELoss
from torchitl.nn.image import ImageMutualInformationLoss
from torchitl.nn.information import (
    CSDivergenceLoss,
    EntropyLoss,
    MatrixEntropyLoss,
    MutualInformationLoss,
)

__all__ = [
    "CSDivergenceLoss",
    "CorrentropyLoss",
    "EntropyLoss",
    "ErrorEntropyLoss",
    "ImageMutualInformationLoss",
    "MEELoss",
    "MatrixEntropyLoss",
    "MutualInformationLoss",
]
