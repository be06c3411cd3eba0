"""The two variables of a continuous mutual information."""

from typing import NamedTuple

import numpy as np

from torchitl.estimators._input.arrays import check_paired
from torchitl.estimators._input.copies import drop_copies
from torchitl.estimators._input.samples import varying


class Joint(NamedTuple):
    """The coordinates of x above those of y."""

    sample: np.ndarray
    width: int  # how many are x's


def joint_sample(x: np.ndarray, y: np.ndarray) -> Joint | None:
    """Without copies and constant coordinates. `None` if x or y is constant as a whole."""
    check_paired(x[0], y[0])
    x, y = x[varying(x)], y[varying(y)]
    return Joint(drop_copies(np.concatenate([x, y])), len(x)) if len(x) and len(y) else None
