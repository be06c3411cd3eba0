"""Crowds of points that lie far from the other set, in one and two dimensions."""

from unittest import mock

import pytest
import torch

from tests.contract.checks import assert_matches_reference
from tests.contract.measures import W_XY, Measure, W
from torchitl import functional as F
from torchitl._core import thresholds
from torchitl.kernels.numba.direct import log_domain

MEASURES = [
    Measure("cs_divergence", {"x": 300, "y": 200}, W_XY, terms=1),
    Measure("parzen_log_density", {"x": 300, "at": 200}, W),
]


def _ring(points):
    return 25 * points / points.norm(dim=-1, keepdim=True) + points / 9


LAYOUTS = {
    "apart": lambda points: points + 20,
    "very far": lambda points: points + 3000,
    "hard edge": lambda points: 4 * points.sigmoid() + 25,
    "all around": _ring,
    "partly apart": lambda points: 8 * points.abs(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("dimensions", [1, 2])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("measure", MEASURES, ids=str)
def test_equals_dense_float64(measure, layout, dimensions, dtype, monkeypatch):
    monkeypatch.setattr(thresholds, "DISTANT_MIN_POINTS", 8)
    monkeypatch.setattr(thresholds, "SERIES_MIN_PARTNERS", {1: 0, 2: 0})
    monkeypatch.setattr(thresholds, "SERIES_MIN_POINTS_PER_CELL", {1: 0.2, 2: 0.2})
    for weighted, moved in [(False, "x"), (True, "x"), (True, list(measure.samples)[1])]:
        sigma = torch.tensor([0.75, 0.5][: 1 + weighted * (dimensions - 1)]).double()
        arguments = measure.arguments(dimensions, (2,), sigma, weighted)
        arguments[moved] = layout(arguments[moved]).float().double()
        if weighted:  # padding, which may lie right beside the other set
            arguments[moved][:, 1::5] = 0
        assert_matches_reference(measure, arguments, dtype, wanted=[*measure.samples, "sigma"])


@pytest.mark.parametrize("dimensions", [1, 2])
def test_few_points_are_left_to_the_direct_path(dimensions):
    x, y = (torch.randn(20_000, dimensions, requires_grad=True) for _ in range(2))
    with mock.patch.object(log_domain, "direct_sums", wraps=log_domain.direct_sums) as direct:
        F.cs_divergence(x, y + 20, 1.0).backward()
    extents = [call.args[0].extent for call in direct.call_args_list]
    assert sum(min(each.rows, each.columns) for each in extents) < 2000
