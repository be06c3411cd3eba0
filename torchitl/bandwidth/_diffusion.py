"""The search behind `diffusion`, for many columns at once. Importing it imports SciPy."""

import math

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from torchitl.bandwidth._shared import search_each_set
from torchitl.bandwidth.reference import silverman

_BINS_PER_SAMPLE = 64  # of a first, coarse grid for few samples
_LEAST_COARSE_WIDTH = 16  # in bins; a narrower root is found again on a finer grid
_BINS = 2**14
_FINE_BINS = 2**20  # for narrow peaks that lie far apart
_ELEMENTS = 2**16  # at a time, which stay in the cache
_SUBSAMPLE = 4096
_FENCE = 8  # samples further out than this many times the central range add no roughness
_STAGES = 7
_STEP = 1.5  # between the values of t that are tried
_MAX_REFINEMENTS = 30


def width_of(points: Tensor, present: Tensor | None) -> Tensor:
    return search_each_set(_search, points, present)


def _search(points: Tensor) -> Tensor:
    columns = points.numpy(force=True).T
    count, least, greatest = len(points), columns.min(1), columns.max(1)
    sample = np.sort(columns[:, :: count // _SUBSAMPLE + 1]).astype(np.float64)
    size = sample.shape[1]
    # The grid covers the bulk only: one outlier would otherwise leave it a single bin.
    low, high = sample[:, size // 20], sample[:, -1 - size // 20]
    fence = _FENCE * (high - low)
    low, high = np.maximum(least, low - fence), np.minimum(greatest, high + fence)
    start, length = low - (high - low) / 4, 1.5 * (high - low)
    mostly_distinct = np.count_nonzero(np.diff(sample), axis=1) > 0.9 * size

    times, pending = np.zeros(len(columns)), length > 0
    coarse = min(_BINS, 1 << (_BINS_PER_SAMPLE * count - 1).bit_length())
    for bins in sorted({coarse, _BINS, _FINE_BINS}):
        which = np.flatnonzero(pending & (mostly_distinct | (bins < _FINE_BINS)))
        chunk = max(1, 4 * _ELEMENTS // max(bins, count))
        for some in (which[first : first + chunk] for first in range(0, len(which), chunk)):
            counts = _histograms(columns, some, start[some], bins / length[some], bins)
            times[some], pending[some] = _largest_roots(fft.dct(counts / count) ** 2, count)
        if bins < _BINS:
            pending |= (times > 0) & (times < (_LEAST_COARSE_WIDTH / bins) ** 2)

    widths = points.new_tensor(np.sqrt(times) * length)
    if (rootless := torch.from_numpy((times == 0) & (least < greatest)).to(points.device)).any():
        widths[rootless] = silverman(points.T[rootless][..., None]).flatten()
    return widths


def _histograms(
    columns: np.ndarray, some: np.ndarray, start: np.ndarray, density: np.ndarray, bins: int
) -> np.ndarray:
    """Of some of the (d, N) columns. Samples beyond the grid fall in two bins that are cut off."""
    counts, firsts = np.zeros(len(some) * (bins + 2)), np.arange(len(some)) * (bins + 2)
    for first in range(0, columns.shape[1], _ELEMENTS):
        places = columns[some, first : first + _ELEMENTS] - start[:, None]
        places *= density[:, None]
        places.clip(-1, bins, out=places)
        places += firsts[:, None] + 1.0
        counts += np.bincount(places.astype(np.intp).ravel(), minlength=len(counts))
    return counts.reshape(len(some), -1)[:, 1:-1]


def _largest_roots(energies: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the largest t that the map from t to its plug-in value draws towards, or 0.

    Also whether there is none because the data stays rough down to the grid's resolution.
    """
    times, below, above = np.zeros((3, len(energies)))  # the excess at t, and at the t before
    time, left = 0.05, np.arange(len(energies))
    while len(left) and time > (3 / energies.shape[1]) ** 2:
        above[left], below[left] = below[left], _excess(np.array([time]), energies, left, count)
        passed = (above[left] > 0) & (below[left] <= 0)
        times[left[passed]] = time
        time, left = time / _STEP, left[~passed]

    found = np.flatnonzero(times)
    # Regula falsi in its Illinois form. SciPy's solver for arrays takes milliseconds to set up.
    new, old, at_new, at_old = times[found], _STEP * times[found], below[found], above[found]
    for _ in range(_MAX_REFINEMENTS):
        if (abs(at_new) < 1e-8).all():
            break
        guess = new - at_new * (new - old) / (at_new - at_old)
        at_guess = _excess(guess, energies, found, count)
        crossed = at_guess * at_new < 0
        old, at_old = np.where(crossed, new, old), np.where(crossed, at_new, at_old / 2)
        new, at_new = guess, at_guess
    times[found] = new
    return times, (times == 0) & (below > 0)


def _excess(times: np.ndarray, energies: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """For these rows, how much t exceeds its plug-in value, relative to their sum."""
    pilots = times
    for order in range(_STAGES, 1, -1):
        # Further terms are below e^-60 of their coefficients.
        end = min(energies.shape[1], int(math.sqrt(60 / pilots.min()) / math.pi) + 2)
        frequencies = (math.pi * np.arange(1, end)) ** 2
        decays = np.exp(np.maximum(pilots[:, None] * -frequencies, -200))  # no slow denormals
        roughness = (energies[rows, 1:end] * decays) @ frequencies**order / 2 + 1e-300
        odd_factorial = math.prod(range(1, 2 * order - 2, 2))
        constant = (1 + 0.5 ** (order - 0.5)) / 3 * odd_factorial / math.sqrt(math.pi / 2)
        pilots = (constant / count) ** (2 / (1 + 2 * order)) * roughness ** (-2 / (1 + 2 * order))
    best = (2 * count * math.sqrt(math.pi) * roughness) ** -0.4
    return (times - best) / (times + best)
