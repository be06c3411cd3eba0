"""The search behind `diffusion`. Importing it imports numba and SciPy."""

import math

import numpy as np
import torch
from scipy import fft, optimize
from torch import Tensor

from torchitl._core.jit import jit, jit_reordered
from torchitl.bandwidth._shared import search_each_set
from torchitl.bandwidth.reference import silverman

_BINS = 2**14
_FINE_BINS = 2**20  # for narrow peaks that lie far apart
_SUBSAMPLE = 4096
_FENCE = 8  # samples further out than this many times the central range add no roughness
_STAGES = 7


def width_of(points: Tensor, present: Tensor | None) -> Tensor:
    return search_each_set(_search, points, present)


def _search(points: Tensor) -> Tensor:
    columns = points.numpy(force=True).T
    widths = [_width(np.ascontiguousarray(column)) for column in columns]
    return points.new_tensor(widths)


def _width(values: np.ndarray) -> float:
    sample = np.sort(values[:: len(values) // _SUBSAMPLE + 1]).astype(np.float64)
    least, greatest = float(values.min()), float(values.max())
    if least == greatest:
        return 0.0
    # The grid covers the bulk only: one outlier would otherwise leave it a single bin.
    low, high = sample[len(sample) // 20], sample[-1 - len(sample) // 20]
    low, high = max(least, low - _FENCE * (high - low)), min(greatest, high + _FENCE * (high - low))
    start, length = low - (high - low) / 4, 1.5 * (high - low)
    mostly_distinct = np.count_nonzero(np.diff(sample)) > 0.9 * len(sample)
    for bins in (_BINS, _FINE_BINS) if length else ():
        counts = np.zeros(bins)
        _count(values, start, bins / length, counts)
        energies = (fft.dct(counts / len(values))) ** 2
        time, rough = _largest_root(energies, len(values))
        if time:
            return math.sqrt(time) * length
        if not (rough and mostly_distinct):
            break
    return silverman(torch.from_numpy(values)).item()


@jit
def _count(values: np.ndarray, start: float, density: float, counts: np.ndarray) -> None:
    for value in values:
        place = (value - start) * density
        if 0 <= place < len(counts):
            counts[np.uint64(place)] += 1


def _largest_root(energies: np.ndarray, count: int) -> tuple[float, bool]:
    """The largest t that the map from t to its plug-in value draws towards, or 0.

    Also whether the data stays rough down to the grid's resolution.
    """
    time, above = 0.05, False
    while time > (3 / len(energies)) ** 2:
        previous, above = above, _excess(time, energies, count) > 0
        if previous and not above:
            return optimize.brentq(_excess, time, 1.5 * time, (energies, count), time * 1e-7), False
        time /= 1.5
    return 0.0, above


@jit_reordered
def _excess(time: float, energies: np.ndarray, count: int) -> float:
    """How much t exceeds its plug-in value, relative to their sum."""
    pilot = time
    for order in range(_STAGES, 1, -1):
        roughness = 1e-300
        # Further terms are below e^-60 of their coefficients.
        for k in range(1, min(len(energies), int(math.sqrt(60 / pilot) / math.pi) + 2)):
            frequency = (math.pi * k) ** 2
            roughness += frequency**order * energies[k] * math.exp(-frequency * pilot) / 2
        odd_factorial = 1.0
        for factor in range(1, 2 * order - 2, 2):
            odd_factorial *= factor
        constant = (1 + 0.5 ** (order - 0.5)) / 3 * odd_factorial / math.sqrt(math.pi / 2)
        pilot = (constant / (count * roughness)) ** (2 / (1 + 2 * order))
    best = (2 * count * math.sqrt(math.pi) * roughness) ** -0.4
    return (time - best) / (time + best)
