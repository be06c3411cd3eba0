"""The path for many dimensions, and for small jobs: a panel of rows of the N x M matrix at a time.

The moments of many dimensions fit no registers. So one launch writes a panel, and the next takes
the moments from it, with a program for each block of rows and chunk of coordinates.
"""

import torch
from torch import Tensor

from torchitl._core import thresholds
from torchitl.kernels.triton import differences, products
from torchitl.kernels.triton.job import Job, Sums, with_one_batch_axis
from torchitl.kernels.triton.launch import blocks, column_span

_SQUARE = differences.SQUARE.value
_PROGRAMS = 512  # that fill a large card
_MIN_SPAN = 1024  # columns; shorter spans save less than the launch that adds them up
_MAX_SPAN = 2**14  # columns whose moments may be added up in float32


class Panels:
    """See `Geometry`."""

    def __init__(
        self, job: Job, by_products: bool, in_logs: bool = False, batch: tuple[int, ...] = (-1,)
    ) -> None:
        self.job, self.batch = job, batch
        self.dtype = torch.float64 if in_logs else job.x.dtype
        self.factors = products.factorise(job) if by_products else None
        self.marks: Tensor | None = None

    def exponents(self, rows: slice, exponentiate: bool = False) -> Tensor:
        job, top = self.job, rows.start
        shape = rows.stop - top, job.y.shape[1]
        panel = job.x.new_empty((len(job.x), *shape), dtype=self.dtype)
        if self.factors is not None:
            self.marks = products.fill_exponents(*self.factors, top, panel, exponentiate)
        differences.fill_exponents(job, top, panel, self.marks, exponentiate)
        return panel.view(*self.batch, *shape)

    def moments(
        self, terms: Tensor, rows: slice, order: int, transposed: bool = False
    ) -> list[Tensor]:
        job, factors, marks, corner = self.job, self.factors, self.marks, (rows.start, 0)
        terms = with_one_batch_axis(terms, 2)
        if transposed:
            job, terms, corner = job._replace(x=job.y, y=job.x), terms.mT, corner[::-1]
            factors = factors and factors[::-1]
        if order > 1 and job.widths > 1:  # products give only the sum of the second moments
            factors = marks = None
        (sets, height, breadth), dimensions = terms.shape, job.x.shape[2]
        programs = sets * (products if factors else differences).moment_programs(height, dimensions)
        span = min(column_span(breadth, programs, _PROGRAMS, _MIN_SPAN), _MAX_SPAN)
        copies = blocks(breadth, span)
        shape = (sets, height, dimensions) if copies == 1 else (copies, sets, height, dimensions)
        first, second = terms.new_empty(shape), terms.new_empty(shape) if order > 1 else None
        if factors:
            assert marks is not None
            products.fill_moments(*factors, *corner, terms, marks, span, first, second)
        differences.fill_moments(job, *corner, terms, marks, span, first, second)
        if second is not None and job.widths < dimensions:
            second = second.sum(-1, keepdim=True)
        found = [first] if second is None else [first, second]
        found = found if copies == 1 else [each.sum(0) for each in found]
        return [each.view(*self.batch, *each.shape[1:]) for each in found]


def panel_sums(job: Job, order: int, by_products: bool) -> Sums:
    """The sums without offsets."""
    (sets, count, _), partners = job.x.shape, job.y.shape[1]
    height = max(1, thresholds.TRITON_PANEL_PAIRS // (sets * partners * _SQUARE)) * _SQUARE
    panels, parts = Panels(job, by_products), []
    for top in range(0, count, height):
        rows = slice(top, min(top + height, count))
        terms = panels.exponents(rows, exponentiate=True)
        if job.leave_one_out:
            terms.diagonal(top, 1, 2).mul_(0)  # keeps NaN
        if job.weights is not None:
            terms *= job.weights[:, None]
        parts.append([terms.sum(2), *(panels.moments(terms, rows, order) if order else ())])
        del terms  # so that the next panel can take its place
    sums = (
        parts[0] if len(parts) == 1 else [torch.cat(each, 1) for each in zip(*parts, strict=True)]
    )
    return Sums(*sums, *[None] * (2 - order))
