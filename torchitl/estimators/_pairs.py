"""The two variables of a continuous mutual information."""

import numpy as np

from torchitl.estimators._arrays import check_paired
from torchitl.estimators._copies import drop_copies
from torchitl.estimators._scales import varying


def joint_sample(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, int] | None:
    """The coordinates of two samples that vary, and how many of them are x's.

    `None` if either variable is constant, and so tells nothing about the other.
    """
    check_paired(x[0], y[0])
    x, y = x[varying(x)], y[varying(y)]
    return (drop_copies(np.concatenate([x, y])), len(x)) if len(x) and len(y) else None
