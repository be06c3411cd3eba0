"""Parzen's window estimate of a density."""

from typing import Any, Literal

import numpy as np
import torch

from torchitl.estimators._input.arguments import check_choice
from torchitl.estimators._input.arrays import as_array, as_columns, check_finite
from torchitl.estimators._input.masses import as_masses
from torchitl.estimators._input.samples import as_samples_of_one_space
from torchitl.estimators._input.times import as_times, common_tick
from torchitl.estimators._neighbors.search import count_within
from torchitl.functional import parzen_log_density

_EDGE = 1e-9  # of the width: a sample this near to the window's edge lies on it


def parzen_density(
    x: Any, *, at: Any, width: Any, window: Literal["gaussian", "rectangular"] = "gaussian"
) -> np.ndarray:
    """The density `f(a) = mean φ((a - x_i) / h) / h^d` at each point a, as an `(M,)` array.

    Args:
        x: Samples, `(N,)` or `(N, d)`.
        at: The points, `(M,)` or `(M, d)`, or a single one.
        width: h, as a number or one for each coordinate. It is the Gaussian's standard deviation,
            or the whole side of the rectangle. For times it may be a duration; the density is
            then still per tick of the finest unit among `x` and `at`.
        window: φ. A sample on the rectangle's edge counts half, so that rounded data does not
            fall into two windows that only touch.

    >>> parzen_density([0, 0.5, 3], at=[1, 10], width=1).round(4).tolist()
    [0.216, 0.0]
    """
    check_choice("window", window, "gaussian", "rectangular")
    dimensions = len(as_columns("x", x))
    if not hasattr(at, "columns") and (at := as_array("at", at)).ndim < min(2, dimensions):
        at = at.reshape(1, -1)
    sample, points = as_samples_of_one_space({"x": x, "at": at})
    widths = as_masses("width", _in_ticks(width, x, at)).reshape(-1, 1)
    if len(widths) not in (1, dimensions) or widths.min() == 0:
        raise ValueError(f"width must be 1 or {dimensions} positive numbers, got {width!r}")
    center = np.median(sample[:, :: 1 + sample.shape[1] // 1000], axis=1, keepdims=True)
    sample, points = (sample - center) / widths, (points - center) / widths
    for name, scaled in (("x", sample), ("at", points)):
        check_finite(f"{name} / width", scaled)
    log_volume = np.log(widths).mean() * dimensions
    if window == "gaussian":
        logs = parzen_log_density(torch.from_numpy(sample.T), 1.0, at=torch.from_numpy(points.T))
        return np.exp(logs.numpy() - log_volume)
    counts = sum(
        count_within(sample, np.full(points.shape[1], 0.5 + margin), points)
        for margin in (-_EDGE, _EDGE)
    )
    return counts / (2 * sample.shape[1]) * np.exp(-log_volume)


def _in_ticks(width: Any, x: Any, at: Any) -> np.ndarray:
    """A duration as a number of the ticks that x and `at` are counted in."""
    widths = as_times(as_array("width", width))
    if widths.dtype.kind != "m":
        return widths
    tick = common_tick(as_times(as_array("x", x)), as_times(as_array("at", at)))
    if tick is None:
        raise ValueError(f"width can be a duration only if x and at are times, got {width!r}")
    unit, count = np.datetime_data(tick)
    return widths / np.array(count, f"timedelta64[{unit}]")
