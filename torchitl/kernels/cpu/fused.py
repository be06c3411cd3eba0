"""The fused path: every pair's difference is taken in registers, in any dimension."""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from torchitl._threads import split, thread_count, thread_map
from torchitl.kernels import thresholds
from torchitl.kernels.cpu import tiles
from torchitl.kernels.cpu.arrays import Array, Job, Sums
from torchitl.kernels.cpu.lanes import ROWS, lane_count
from torchitl.kernels.cpu.packing import (
    aligned_zeros,
    pack_points,
    pack_values,
    split_scale,
    unpack,
)
from torchitl.kernels.cpu.strips import nearest_in_tiles, sum_tiles

_FLOAT64 = np.dtype(np.float64)
_GROUP_COORDINATES = 2**15  # small sets are packed in groups that stay in the cache
_NANOSECONDS_PER_CALL = 2e8  # Python sees Ctrl-C only between compiled calls


def fused_sums(job: Job, sums: Sums, shift: Array | None = None) -> None:
    """Fill `sums`. Given a `shift` to fill too, work relative to each row's largest term."""
    sets, count, dimensions = job.x.shape
    columns = job.columns.shape[1]
    threads = thread_count(sets * _nanoseconds(count * columns, dimensions) / (1 + (job.y is None)))
    if sets == 1:
        return _sum_group(job, sums, shift, threads)

    def sum_sets(which: slice, threads: int = 1) -> None:
        _sum_group(
            job.sets(which), sums.sets(which), None if shift is None else shift[which], threads
        )

    step = max(
        1, min(_GROUP_COORDINATES // (max(count, columns) * dimensions), -(-sets // threads))
    )
    if count * columns >= thresholds.SKIP_TILES_MIN_PAIRS or sets < threads:
        for index in range(sets):
            sum_sets(slice(index, index + 1), threads)
    else:
        groups = [slice(start, start + step) for start in range(0, sets, step)]
        per_call = threads * max(
            1, int(_NANOSECONDS_PER_CALL / _nanoseconds(step * count * columns, dimensions))
        )
        for start in range(0, len(groups), per_call):
            some = groups[start : start + per_call]
            thread_map(
                lambda share: list(map(sum_sets, share)), [some[t::threads] for t in range(threads)]
            )


def _nanoseconds(pairs: int, dimensions: int) -> float:
    return pairs * (0.08 + 0.025 * dimensions)


def _tile_size(dimensions: int) -> int:
    """Points per tile, such that a tile's coordinates and column sums stay in the second cache."""
    return 256 if dimensions <= 256 else 128 if dimensions <= 768 else 64


def _sum_group(job: Job, sums: Sums, shift: Array | None, threads: int) -> None:
    sets, count, dimensions = job.x.shape
    large = count * job.columns.shape[1] >= thresholds.SKIP_TILES_MIN_PAIRS
    if not (large and sets == 1 and tiles.mostly_out_of_reach(job)):
        return _Sweep(job, shift, threads, ordered=False).fill(sums)
    size = _tile_size(dimensions)
    rows = tiles.spatial_order(job.x[0], job.sigma[0], size)
    columns = rows if job.y is None else tiles.spatial_order(job.y[0], job.sigma[0], size)
    ordered = job._replace(
        x=job.x.take(rows, axis=1),
        y=None if job.y is None else job.y.take(columns, axis=1),
        weights=None if job.weights is None else job.weights[:, columns],
        offsets=None if job.offsets is None else job.offsets[:, columns],
        skip=None if job.skip is None else np.append(np.argsort(columns), -1)[job.skip[:, rows]],
    )
    _Sweep(ordered, shift, threads, ordered=True).fill(sums)
    for result in sums if shift is None else (*sums, shift):
        result[:, rows] = result.copy()


class _Sweep:
    """One pass over the tiles of a group of packed sets."""

    def __init__(self, job: Job, shift: Array | None, threads: int, ordered: bool) -> None:
        self.job, self.shift, self.threads, self.ordered = job, shift, threads, ordered
        # A float32 exponent of 100 is uncertain by 1e-5, so the log domain needs float64.
        self.in_logs = shift is not None or job.offsets is not None
        self.dtype = dtype = _FLOAT64 if self.in_logs else job.x.dtype
        scales, self.rates = np.empty(job.sigma.shape), np.empty(job.sigma.shape)
        split_scale(job.sigma, scales, self.rates)
        self.x = pack_points(job.x, scales, self.rates, dtype)
        self.y = self.x if job.y is None else pack_points(job.y, scales, self.rates, dtype)
        self.counts = job.x.shape[1], job.columns.shape[1]
        self.skip = None if job.skip is None else pack_values(job.skip, dtype)
        self.size = _tile_size(job.x.shape[2])
        # One rate for all coordinates is applied once per pair, different ones once per coordinate.
        self.stretch = None if job.sigma.shape[1] == 1 else self.rates.astype(dtype)
        self.rate = self.rates if self.stretch is None else np.ones((len(job.x), 1))

    def fill(self, sums: Sums) -> None:
        job, dtype = self.job, self.dtype
        sets, blocks, _, lanes = self.x.shape
        slots = 1 + sums.first.shape[2] + sums.second.shape[2]
        weights = None if job.weights is None else pack_values(job.weights, dtype)
        shifts = self._shifts() if self.in_logs else None
        second = True if sums.second.shape[2] else None
        symmetric = job.y is None

        def visit(listed: Array, totals: Array) -> None:
            mirror = (
                aligned_zeros((1, self.size // lanes, slots, lanes), dtype) if symmetric else None
            )
            sum_tiles(
                self.x, self.y, self.counts, self.rate, self.stretch, weights, shifts, self.skip,
                second, listed, self._strip(), mirror, totals,
            )  # fmt: skip

        totals = [np.zeros((sets, blocks, slots, lanes)) for _ in range(self.threads)]
        if self.ordered:
            self._run(visit, tiles.tiles_in_reach(job, self.size, self.shift, symmetric), totals)
        else:
            self._run(visit, self._all_tiles(symmetric), totals)
        # The diagonal is added exactly, after the much smaller terms.
        if symmetric and not job.leave_one_out:
            sums.zeroth[:] = 1 if job.weights is None else job.weights
        else:
            sums.zeroth.fill(0)
        unpack(functools.reduce(np.add, totals), self.rates, *sums)

    def _shifts(self) -> tuple[Array, Array]:
        """The packed shifts of the rows and offsets of the columns."""
        job, (sets, blocks, _, lanes) = self.job, self.x.shape
        offsets = np.zeros(job.columns.shape[:2]) if job.offsets is None else job.offsets
        if self.shift is None:
            return np.zeros((sets, blocks, 1, lanes)), pack_values(offsets, _FLOAT64)
        present = np.ones(offsets.shape, bool) if job.weights is None else job.weights != 0
        barrier = pack_values(np.where(present, 0, np.inf), _FLOAT64)

        def visit(listed: Array, nearest: Array) -> None:
            nearest_in_tiles(
                self.x, self.y, self.counts, self.stretch, barrier, self.skip, listed,
                self._strip(), nearest,
            )  # fmt: skip

        nearest = [np.full((sets, blocks, 1, lanes), np.inf) for _ in range(self.threads)]
        if self.ordered:
            self._run(visit, tiles.tiles_with_nearest(job, self.size, present), nearest)
        else:
            self._run(visit, self._all_tiles(upper=False), nearest)
        # The same product as in the kernel, so that the largest term's exponent is exactly 0.
        exponents = functools.reduce(np.minimum, nearest) * -self.rate[:, :, None, None]
        exponents[~np.isfinite(exponents)] = 0
        self.shift[:] = exponents.reshape(sets, -1)[:, : self.counts[0]]
        return exponents, pack_values(offsets, _FLOAT64)

    def _strip(self) -> Array:
        lanes = lane_count(self.dtype)
        return aligned_zeros((2, self.size // lanes, ROWS, lanes), self.dtype)

    def _all_tiles(self, upper: bool) -> Iterable[Array]:
        rows, columns = -(-self.counts[0] // self.size), -(-self.counts[1] // self.size)
        return (tiles.all_tiles(*run, columns, upper) for run in tiles.row_runs(rows, columns))

    def _run(
        self, visit: Callable[[Array, Array], None], lists: Iterable[Array], results: list[Array]
    ) -> None:
        """Visit the listed tiles, each thread with its own array of results."""
        per_call = self.threads * (
            1 + int(_NANOSECONDS_PER_CALL / _nanoseconds(self.size**2, self.x.shape[2]))
        )
        for listed in lists:
            for start in range(0, len(listed), per_call):
                some = listed[start : start + per_call]
                if self.threads == 1:
                    visit(some, results[0])
                else:
                    shares = (some[share] for share in split(len(some), self.threads))
                    thread_map(lambda work: visit(*work), zip(shares, results, strict=True))
