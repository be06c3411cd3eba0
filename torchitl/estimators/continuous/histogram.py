"""Differential entropy and mutual information from a fixed grid of bins."""

import math
from typing import Any, NamedTuple

import numpy as np

from torchitl._core.jit import jit
from torchitl.estimators._input.arguments import as_integer, as_seed, nats_per_unit
from torchitl.estimators._input.arrays import as_array, as_columns, check_paired
from torchitl.estimators._input.samples import as_floats
from torchitl.estimators._input.symbols import Symbols, join
from torchitl.estimators.continuous._ties import dither, spread_ties
from torchitl.estimators.discrete._counts import (
    Correction,
    check_correction,
    count_entropy,
    table_information,
)

_MOST_BINS = 10**7  # in one coordinate
_ON_EDGE = 1e-9  # of a bin: rounded data sits on the edges, and must stay there in any units
_WIDEST_BIN = 20  # times the range of the middle 90% of the samples
_MOST_QUANTILES = 10
_SAMPLES_PER_CELL = 3  # of the default grid, on average
_TIE_PROBES = 4096  # values that are searched for ties; rarer ties cannot upset a histogram


class _Axis(NamedTuple):
    """One coordinate's values, and either a number of equal bins or their edges."""

    values: np.ndarray
    bins: int | np.ndarray


def histogram_entropy(
    x: Any,
    *,
    bins: Any,
    correction: Correction = None,
    resolution: Any = None,
    base: float = math.e,
    seed: int = 0,
) -> float:
    """Entropy of the histogram's density: `-Σ p log(p / v)`, over cells of share p and volume v.

    Args:
        x: Samples, `(N,)` or `(N, d)`.
        bins: A number of equal bins over each coordinate's range, an array of edges that cover
            the data, or a list of d of either. Ties are spread unless edges are given.
        correction: A remedy for the bias, as in `entropy_from_counts`.
        resolution: The step that x was rounded to, or one a coordinate. By default it is read
            from the tied values.
        base: Base of the logarithm; 2 gives bits.
        seed: For spreading tied values.

    >>> histogram_entropy([0.5, 1.5, 2.5, 3.5], bins=[0, 2, 4], base=2)
    2.0
    """
    unit, seed = nats_per_unit(base), as_seed(seed)
    check_correction(correction)
    axes = _axes({"x": as_columns("x", x)}, bins)
    if resolution is not None:
        if not all(isinstance(axis.bins, int) for axis in axes):
            raise ValueError("resolution needs a number of bins; with edges, x is taken as it is")
        sample = dither(np.stack([axis.values for axis in axes]), resolution, seed)
        axes = [axis._replace(values=values) for axis, values in zip(axes, sample, strict=True)]
    binned, log_volume = [], 0.0
    for index, (values, grid) in enumerate(axes):
        if values[0] == values[-1] and values.min() == values.max():
            return -math.inf
        if isinstance(grid, int) and _is_coarse(values, grid):
            values = spread_ties(values, seed, index, scalar=len(axes) == 1)
        symbols, log_width = _discretize(_Axis(values, grid))
        if isinstance(grid, int) and grid > 2 and symbols.counts().max() > 0.45 * len(values):
            _check_width(values, math.exp(log_width))
        log_volume += log_width
        binned.append(symbols)
    cells = math.prod(float(symbols.size) for symbols in binned)
    return (count_entropy(join(*binned).counts(), correction, cells) + log_volume) / unit


def histogram_mutual_information(
    x: Any, y: Any, *, bins: Any = None, correction: Correction = None, base: float = math.e
) -> float:
    """Mutual information of the bins that x and y fall in: `H(X) + H(Y) - H(X, Y)`.

    A bin includes its lower edge, and the last also its upper. Without a correction, independent
    data gives about `(bins - 1)² / 2N`. Bins so many that this would pass a fifth of the
    greatest possible information are refused.

    Args:
        x: Samples, `(N,)` or `(N, d)`.
        y: Samples, `(N,)` or `(N, e)`.
        bins: A number of equal bins over each coordinate's range, an array of edges that cover
            the data, or a list of d + e of either. By default each coordinate is cut at its
            quantiles, which outliers and heavy tails do not upset: into 10 bins, or as many as
            leave three samples a cell.
        correction: As in `discrete_mutual_information`.
        base: Base of the logarithm.

    >>> histogram_mutual_information([0.1, 0.2, 0.8, 0.9], [5, 6, 1, 2], bins=2, base=2)
    1.0
    """
    unit = nats_per_unit(base)
    check_correction(correction)
    columns = {"x": as_columns("x", x), "y": as_columns("y", y)}
    check_paired({name: each[0] for name, each in columns.items()}, x, y)
    if bins is None:
        named = [(name, column) for name, each in columns.items() for column in each]
        most = (len(named[0][1]) / _SAMPLES_PER_CELL) ** (1 / len(named))
        count = min(max(2, int(most)), _MOST_QUANTILES)
        binned = [_equal_counts(name, column, count) for name, column in named]
    else:
        binned = [_discretize(axis)[0] for axis in _axes(columns, bins)]
    width = len(columns["x"])
    first, second = join(*binned[:width]), join(*binned[width:])
    of_x, of_y, size = first.occupied(), second.occupied(), len(first.codes)
    if (of_x - 1) * (of_y - 1) / (2 * size) > math.log(min(of_x, of_y)) / 5:
        raise ValueError(
            f"x and y fill {of_x} and {of_y} bins, too many for {size} samples: independent data "
            "would look dependent; pass fewer bins, or use mutual_information"
        )
    return table_information(first, second, correction) / unit


def _axes(variables: dict[str, list[np.ndarray]], bins: Any) -> list[_Axis]:
    named = [(name, column) for name, columns in variables.items() for column in columns]
    if _is_number(bins) or _are_edges(bins, len(named)):
        bins = [bins] * len(named)
    if len(bins) != len(named):
        raise ValueError(f"bins must have one entry a coordinate, got {len(bins)} for {len(named)}")
    return [_axis(name, column, each) for (name, column), each in zip(named, bins, strict=True)]


def _is_number(bins: Any) -> bool:
    return isinstance(bins, str) or not hasattr(bins, "__len__") or getattr(bins, "ndim", 1) == 0


def _are_edges(bins: Any, coordinates: int) -> bool:
    """Whether this is one row of numbers, other than an integer for each coordinate."""
    counts = len(bins) == coordinates and all(isinstance(each, int | np.integer) for each in bins)
    return not counts and all(map(_is_number, bins))


def _axis(name: str, column: np.ndarray, bins: Any) -> _Axis:
    if _is_number(bins):
        count = as_integer("bins", bins, most=_MOST_BINS)
        return _Axis(np.ascontiguousarray(as_floats({name: column})[0]), count)
    given = as_array("bins", bins)
    values, edges = as_floats({name: column, "bins": given})
    if edges.ndim != 1 or len(edges) < 2 or (np.diff(edges) <= 0).any():
        raise ValueError(f"the edges in bins must be two or more rising numbers, got {bins!r}")
    if values.min() < edges[0] or values.max() > edges[-1]:
        raise ValueError(
            f"bins must cover {name}, which runs from {column.min()} to {column.max()}, "
            f"got edges from {given[0]} to {given[-1]}"
        )
    return _Axis(values, edges)


def _check_width(values: np.ndarray, width: float) -> None:
    """Refuse equal bins that a few outliers have stretched far beyond the other values."""
    if width > _WIDEST_BIN * (bulk := np.ptp(np.quantile(values, [0.05, 0.95]))):
        raise ValueError(
            f"outliers make the equal bins {width:.3g} wide, while 90% of x lies within "
            f"{bulk:.3g}; pass edges as bins, or use knn_entropy"
        )


def _is_coarse(values: np.ndarray, bins: int) -> bool:
    """Whether values repeat often enough to fill some bins at their neighbours' cost."""
    stride = max(1, len(values) // max(_TIE_PROBES, 16 * bins))
    probes = np.sort(values[::stride])
    return int(np.count_nonzero(probes[1:] == probes[:-1])) > len(probes) / 200


def _discretize(axis: _Axis) -> tuple[Symbols, float]:
    """Each value's bin, and the mean log of that bin's width. The last bin is closed."""
    values, bins = axis
    if isinstance(bins, int):
        codes = np.zeros(len(values), np.int64)
        return Symbols(codes, bins), _equal_bins(values, bins, codes)
    symbols = Symbols(np.searchsorted(bins[1:-1], values, "right"), len(bins) - 1)
    return symbols, float(symbols.counts() @ np.log(np.diff(bins))) / len(values)


def _equal_counts(name: str, column: np.ndarray, bins: int) -> Symbols:
    """Bins between quantiles. A value that is several of them has a bin of its own."""
    values = as_floats({name: column})[0]
    cuts = np.sort(values)[np.minimum(np.arange(bins + 1) * len(values) // bins, len(values) - 1)]
    masses = cuts[1:][cuts[1:] == cuts[:-1]]
    edges = np.union1d(cuts[1:-1], np.nextafter(masses, np.inf))
    codes = sum((values >= edge).view(np.uint8) for edge in edges)
    return Symbols(np.asarray(codes, np.int64), len(edges) + 1)


@jit
def _equal_bins(values: np.ndarray, bins: int, codes: np.ndarray) -> float:
    """Fill in each value's bin, and return the log of the bins' width."""
    lowest = highest = values[0]
    for value in values:
        lowest, highest = min(lowest, value), max(highest, value)
    span = highest - lowest
    for i in range(len(values) if span else 0):
        codes[i] = min(bins - 1, int((values[i] - lowest) / span * bins + _ON_EDGE))
    return np.log(span) - np.log(bins)
