"""The loss modules. They are also at the top level of the package."""

from torchitl.nn.error import ErrorEntropyLoss, MEELoss

__all__ = ["ErrorEntropyLoss", "MEELoss"]
