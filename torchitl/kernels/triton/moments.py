"""The kernel sum in Triton: one path for the bulk of the terms, and the log domain for the rest."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl.kernels.pairs import Moments, Need, Pairs
from torchitl.kernels.torch import tiled
from torchitl.kernels.torch.differences import Differences
from torchitl.kernels.torch.series import series_fits, underflowing_rows
from torchitl.kernels.triton import log_domain, panels, registers, self_check, series
from torchitl.kernels.triton.job import Job, Sums

# A mean term below this is summed again in the log domain: in float32 because the rounding of
# its exponent would show, in float64 to stay far from underflow.
_LEAST_MEAN_TERM = {torch.float32: math.exp(-20), torch.float64: math.exp(-200)}

# The sums without offsets, up to an order. A path whose error is absolute raises the least zeroth
# moments that are right in their logarithms, (B, N), if it is given any.
Path = Callable[[Job, int, Tensor | None], Sums]

_PATHS: dict[str, Path] = {
    "series": lambda job, order, floors: series.series_sums(job, order, floors),
    "sum in registers": lambda job, order, _: registers.register_sums(job, order).merged(),
    "sum by differences": lambda job, order, _: panels.panel_sums(job, order, by_products=False),
    "sum by products": lambda job, order, _: panels.panel_sums(job, order, by_products=True),
}


def moments(pairs: Pairs, need: Need) -> Moments:
    """See `Backend`."""
    if not pairs.x.numel():
        return tiled.moments(pairs, need)
    sums, shift = job_sums(Job.of(pairs), need)
    return sums.as_moments(pairs.x, shift)


def job_sums(job: Job, need: Need) -> tuple[Sums, Tensor | None]:
    """The sums and their shifts."""
    (sets, count, dimensions), partners = job.x.shape, job.y.shape[1]
    if dimensions > thresholds.TRITON_FEW_DIMENSIONS:
        path = _panel_path(job)
    elif sets * count * partners >= thresholds.TRITON_SERIES_MIN_PAIRS and series_fits(job):
        path = "series"
    else:
        path = "sum in registers"
    _prove(path, job, need)
    return _sums(path, job, need)


def geometry(pairs: Pairs, in_logs: bool) -> panels.Panels:
    """See `GeometryOf`."""
    job = Job.of(pairs)
    path = _panel_path(job)
    _prove(path, job, Need(2, rows=False, logs=False))
    if not job.symmetric:
        _prove_transposed(path, job)
    return panels.Panels(job, path == "sum by products", in_logs, pairs.x.shape[:-2])


def _panel_path(job: Job) -> str:
    pays = job.x.numel() * job.y.shape[1] >= thresholds.TRITON_PRODUCTS_MIN_ELEMENTS
    fits = job.x.dtype == torch.float32 and job.x.shape[2] > thresholds.TRITON_FEW_DIMENSIONS
    return "sum by products" if pays and fits else "sum by differences"


def _sums(path: str, job: Job, need: Need) -> tuple[Sums, Tensor | None]:
    # In a plain total, a point that is not finite shows through its difference from itself.
    if path == "series" or need.rows or need.logs or not job.symmetric:
        spoilt = tiled.nan_unless_finite(job.x, None if job.symmetric else job.y)
        job = job._replace(sigma=job.sigma + spoilt.double()[:, None, None])
    if job.offsets is not None:
        plain = job.offsets == 0
        weights = plain.to(job.x.dtype) if job.weights is None else job.weights * plain
        sums = _PATHS[path](job._replace(weights=weights), need.order, None)
        log_domain.add_columns(job, sums, ~plain)
        return sums, None
    if not need.logs:
        return _PATHS[path](job, need.order, None), None
    shift = job.x.new_zeros(job.x.shape[:2], dtype=torch.float64)
    floors = torch.full_like(shift, _LEAST_MEAN_TERM[job.x.dtype] * job.total_weight)
    sums = _PATHS[path](job, need.order, floors)
    log_domain.redo_rows(job, sums, shift, underflowing_rows(sums.zeroth, floors, need))
    return sums, shift


def _prove(path: str, job: Job, need: Need) -> None:
    def compare() -> self_check.Comparisons:
        pairs = _test_case(job, need)
        found, shift = _sums(path, Job.of(pairs), need)
        *expected, expected_shift = tiled.moments(pairs, need)
        shift = torch.zeros_like(found.zeroth) if shift is None else shift
        rescale = (shift - (0 if expected_shift is None else expected_shift)).exp()[..., None]
        for ours, theirs in zip(found, expected, strict=True):
            if ours is not None and theirs is not None:
                ours = ours.reshape(*pairs.x.shape[:2], -1) * rescale
                yield ours, theirs.reshape(*ours.shape[:2], -1).sum_to_size(ours.shape)

    step = " with offsets" if job.offsets is not None else " in the log domain" * need.logs
    options = job.weights is None, job.symmetric, job.leave_one_out
    variant = self_check.variant_of(job.x, job.sigma), need, options
    self_check.prove(path + step, variant, job.x, compare)


def _prove_transposed(path: str, job: Job) -> None:
    def compare() -> self_check.Comparisons:
        pairs, rows = _test_case(job, Need(1, rows=False, logs=False)), slice(0, self_check.ROWS)
        ours = panels.Panels(Job.of(pairs), path == "sum by products")
        terms = ours.exponents(rows).exp()
        expected = Differences(pairs, in_logs=False).moments(terms, rows, 1, transposed=True)
        yield ours.moments(terms, rows, 1, transposed=True)[0], expected[0]

    self_check.prove(f"transposed {path}", self_check.variant_of(job.x, job.sigma), job.x, compare)


def _test_case(job: Job, need: Need) -> Pairs:
    x, sigma = self_check.points_and_width(job.x, job.sigma)
    y = None if job.symmetric else x[:, : self_check.COLUMNS] / 2 + 0.5
    x[0, -1] = x[0, -2]  # a tie, which products leave to differences
    if need.logs:
        x[1] += 9  # sums that underflow
        x[1, -1] += 9
    noise = self_check.draws(x)(2, self_check.ROWS if y is None else self_check.COLUMNS)
    return Pairs(
        x,
        y,
        sigma,
        weights=None if job.weights is None else noise.softmax(1),
        offsets=None if job.offsets is None else noise.relu().double(),
        leave_one_out=job.leave_one_out,
    )
