"""The fast form of the Cauchy-Schwarz divergence serves the usual call, and equals the formula."""

import sys
from unittest import mock

import pytest
import torch

from tests.contract.checks import assert_matches_reference
from tests.contract.measures import Measure
from tests.processes import PACKAGE
from torchitl import functional as F
from torchitl.kernels.operations import cauchy_schwarz


@pytest.fixture
def separate_sums():
    with mock.patch.object(
        cauchy_schwarz, "log_mean_kernel", wraps=cauchy_schwarz.log_mean_kernel
    ) as calls:
        yield calls


@pytest.mark.parametrize(
    "wanted", [["x"], ["y"], ["sigma"], ["x", "y"], ["x", "y", "sigma"]], ids=str
)
@pytest.mark.parametrize(
    ("rows", "columns", "dimensions"), [(1, 9, 1), (77, 45, 19), (261, 530, 3), (700, 400, 1)]
)
@pytest.mark.parametrize("stretched", [False, True])
def test_equals_the_formula(rows, columns, dimensions, wanted, stretched, separate_sums):
    measure = Measure("cs_divergence", {"x": rows, "y": columns}, terms=1)
    sigma = (0.5 + torch.rand(2, 1, dimensions if stretched else 1)) * dimensions**0.5 / 2
    arguments = measure.arguments(dimensions, (2,), sigma.double())
    assert_matches_reference(measure, arguments, torch.float32, wanted=wanted)
    assert not separate_sums.called


@pytest.mark.parametrize("near", [0, 1], ids=["no pair", "one pair of many"])
def test_sets_that_barely_overlap_go_to_float64_or_the_log_domain(near, separate_sums):
    measure = Measure("cs_divergence", {"x": 200, "y": 200}, terms=1)
    arguments = measure.arguments(3, sigma=1.0)
    arguments["y"] = (arguments["y"] + 30).float().double()
    arguments["y"][:near] = (arguments["x"][0] + 4).float().double()
    arguments["x"][1:] = (arguments["x"][1:] - 30).float().double()
    assert_matches_reference(measure, arguments, torch.float32)
    assert separate_sums.called != near  # float64 holds that one pair


def test_the_route_is_short():
    x, y = (torch.randn(64, 3, requires_grad=True) for _ in range(2))
    F.cs_divergence(x, y, 1.0).backward()
    files = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    try:
        F.cs_divergence(x, y, 1.0).backward()
    finally:
        sys.setprofile(None)
    assert 0 < sum(file.startswith(str(PACKAGE)) for file in files) <= 65
