"""Which tiles of pairs the direct path visits. Where the kernel is narrow, that is few of them."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from torchitl._core import thresholds
from torchitl.kernels.numba.arrays import Array, Extent, Job

# A pair whose exponent is this far below 0 is skipped, by the result's bytes per number.
CUTOFF = {4: 36.0, 8: 64.0}
_MAX_LISTED = 2**18  # tiles considered at a time, so that no list is quadratic in size
_TRIAL_PAIRS = 512


def tile_size(dimensions: int) -> int:
    """Points per tile, such that a tile's coordinates and column sums stay in the L2 cache."""
    return 256 if dimensions <= 256 else 128 if dimensions <= 768 else 64


@functools.lru_cache(maxsize=16)
def all_tiles(first_row: int, end_row: int, columns: int, upper: bool) -> Array:
    """Every (row tile, column tile) of some rows, or those on and above the diagonal."""
    wanted = np.ones((end_row - first_row, columns), bool)
    return _listed(wanted, first_row, upper)


def every_tile(extent: Extent) -> Iterator[Array]:
    size = tile_size(extent.dimensions)
    rows, columns = -(-extent.rows // size), -(-extent.columns // size)
    return (all_tiles(*run, columns, extent.symmetric) for run in row_runs(rows, columns))


def equal_chunks(listed: Array, parts: int, extent: Extent) -> list[Array]:
    """Runs of about equally many pairs. A tile at an edge or on the diagonal has fewer."""
    size = tile_size(extent.dimensions)
    pairs = ([extent.rows, extent.columns] - size * listed).clip(max=size).prod(axis=1)
    pairs //= 1 + (extent.symmetric & (listed[:, 0] == listed[:, 1]))
    middles = pairs.cumsum() - pairs / 2
    return np.split(listed, middles.searchsorted(pairs.sum() * np.arange(1, parts) / parts))


def regrouped(lists: Iterable[Array], length: int) -> Iterator[Array]:
    """The same tiles, in lists of that length. There is at least one list."""
    pending = np.empty((0, 2), np.int32)
    for listed in lists:
        pending = np.concatenate([pending, listed])
        while len(pending) > length:
            yield pending[:length]
            pending = pending[length:]
    yield pending


def _listed(wanted: Array, first_row: int, upper: bool) -> Array:
    tiles = np.argwhere(np.triu(wanted, first_row) if upper else wanted)
    tiles[:, 0] += first_row
    return tiles.astype(np.int32, order="C")


class Boxes(NamedTuple):
    """The bounding box of each tile of one set of points, as (d, tiles)."""

    low: Array
    high: Array

    @classmethod
    def around(cls, points: Array, size: int) -> "Boxes":
        return cls(*(per_tile(bound, points, size).T for bound in (np.minimum, np.maximum)))


def per_tile(reduction: np.ufunc, values: Array, size: int) -> Array:
    return reduction.reduceat(values, np.arange(0, len(values), size)).astype(np.float64)


def box_distances(job: Job, size: int) -> Iterator[tuple[int, Array, Array]]:
    """For runs of row tiles: the first one, and the least and greatest |t|² to each column tile."""
    rows, columns = Boxes.around(job.x[0], size), Boxes.around(job.columns[0], size)
    widths = np.broadcast_to(2 * job.sigma[0], len(rows.low))
    for start, stop in row_runs(rows.low.shape[1], columns.low.shape[1]):
        least, greatest = np.zeros((2, stop - start, columns.low.shape[1]))
        for k, width in enumerate(widths):
            above = (rows.low[k, start:stop, None] - columns.high[k]) / width
            below = (columns.low[k] - rows.high[k, start:stop, None]) / width
            least += np.maximum(np.maximum(above, below), 0) ** 2
            greatest += np.minimum(above, below) ** 2
        yield start, least * (1 - 1e-12), greatest


def row_runs(rows: int, columns: int) -> list[tuple[int, int]]:
    step = max(1, _MAX_LISTED // columns)
    return [(start, min(start + step, rows)) for start in range(0, rows, step)]


def tiles_in_reach(job: Job) -> Iterator[Array]:
    """The tiles that hold a pair whose exponent, with shift and offset, is above the cutoff."""
    size, upper = tile_size(job.x.shape[2]), job.y is None
    offset: Array | int = 0 if job.offsets is None else per_tile(np.maximum, job.offsets[0], size)
    if not upper:
        offset = np.where(per_tile(np.maximum, job.present[0], size), offset, -np.inf)
    shifts = np.zeros(job.x.shape[1]) if job.shifts is None else job.shifts[0]
    reach = CUTOFF[job.x.itemsize] - per_tile(np.minimum, shifts, size)[:, None]
    for start, least, _ in box_distances(job, size):
        yield _listed(least <= reach[start : start + len(least)] + offset, start, upper)


def tiles_with_nearest(job: Job) -> Iterator[Array]:
    """The tiles that can hold a row's nearest column, padding aside."""
    size = tile_size(job.x.shape[2])
    # Of two present columns, at least one is not left out.
    present = per_tile(np.add, job.present[0].astype(np.int64), size)
    for start, least, greatest in box_distances(job, size):
        bound = np.where(present >= 2, greatest, np.inf).min(axis=1, keepdims=True)
        yield _listed((least <= bound) & (present > 0), start, upper=False)


def mostly_out_of_reach(job: Job) -> bool:
    """Whether most of a fixed sample of the pairs of a single finite set could be skipped."""
    x, y = job.x[0], job.columns[0]
    rows, columns = np.random.default_rng(0).integers([len(x), len(y)], size=(_TRIAL_PAIRS, 2)).T
    t = (x[rows].astype(np.float64) - y[columns]) / (2 * job.sigma[0])
    # Boxes in many dimensions overlap in most of them, so only the widest few can part two tiles.
    parted = np.sort(t * t, axis=1)[:, -3:].sum(axis=1) > CUTOFF[x.itemsize]
    parted |= job.y is not None and ~job.present[0, columns]
    return bool(parted.mean() > thresholds.SKIP_TILES_MIN_FRACTION)


def is_finite(job: Job) -> bool:
    return all(np.isfinite(each).all() for each in (job.x, job.columns, job.sigma))


def spatial_order(points: Array, sigma: Array) -> Array:
    """A permutation after which each tile is a leaf of a k-d tree."""
    if points.shape[1] == 1:
        return np.argsort(points[:, 0])
    order, size = np.arange(len(points)), tile_size(points.shape[1])
    pending = [order]
    while pending:
        node = pending.pop()
        if len(node) > size:
            sample = np.sort(points[node[:: len(node) // 32 + 1]], axis=0)
            axis = np.argmax((sample[-len(sample) // 8] - sample[len(sample) // 8]) / sigma)
            middle = (len(node) + size) // (2 * size) * size
            node[:] = node[np.argpartition(points[node, axis], middle)]
            pending += [node[:middle], node[middle:]]
    return order
