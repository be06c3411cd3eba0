"""Seeded property tests over shapes, dtypes, strides, scales, ties and weights."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.contract.checks import assert_matches_reference, assert_near, value_and_gradients
from tests.contract.measures import Measure
from tests.paths import PATHS
from torchitl import functional as F
from torchitl._core import thresholds

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
SUMS = [
    Measure("quadratic_entropy", {"x": 0}, {"weights": "x"}, terms=1),
    Measure("renyi_entropy", {"x": 0}, {"weights": "x"}, {"alpha": 1, "leave_one_out": True}, 1),
    Measure("cs_divergence", {"x": 0, "y": 0}, {"weights_x": "x", "weights_y": "y"}, terms=1),
    Measure("parzen_log_density", {"x": 0, "at": 0}, {"weights": "x"}, terms=1),
]


@st.composite
def sets(draw, dimensions, batch=(), name="", least=4):
    torch.manual_seed(draw(st.integers(0, 2**31)) + sum(name.encode()))  # equal sets would cancel
    points = torch.randn(*batch, draw(st.integers(least, 140)), dimensions) + draw(st.floats(-4, 4))
    if draw(st.booleans()):
        points = points / torch.rand_like(points[..., :1]).sqrt()
    return (points * 2).round() / 2 if draw(st.booleans()) else points


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.name)
@quick
@given(data=st.data())
def test_every_path_equals_dense_float64(path, data):
    measure = data.draw(st.sampled_from(SUMS))
    dimensions = data.draw(st.integers(1, max(path.dimensions)))
    batch = data.draw(st.sampled_from([(), (1,), (2, 2)]))
    least = 16 if "series" in path.name else 4  # any weights on fewer points count as even there
    scale = 10 ** data.draw(st.floats(-12, 12))
    arguments = {
        name: (data.draw(sets(dimensions, batch, name, least)) * scale).double()
        for name in measure.samples
    }
    if data.draw(st.booleans()):
        arguments["x"] = arguments["x"].mT.contiguous().mT
    if data.draw(st.booleans()):
        for name, owner in measure.weights.items():
            arguments[name] = torch.rand(arguments[owner].shape[:-1]).double() ** 4
            arguments[name][..., 2::3] = 0
    arguments["sigma"] = scale * math.sqrt(dimensions) * 10 ** data.draw(st.floats(-0.8, 1))
    dtype = data.draw(st.sampled_from([torch.float32, torch.float64]))
    with path.forced():
        assert_matches_reference(measure, arguments, dtype, wanted=list(measure.samples))


@quick
@given(x=sets(2), y=sets(2), sigma=st.floats(0.05, 5), scale=st.floats(1e-3, 1e3))
def test_invariances_and_bounds(x, y, sigma, scale):
    x, y = x.double(), y.double()
    entropy, divergence = F.quadratic_entropy(x, sigma), F.cs_divergence(x, y, sigma)
    moved = scale * x[torch.randperm(len(x))].flip(-1) + 5
    assert F.quadratic_entropy(moved, scale * sigma) == pytest.approx(
        entropy.item() + 2 * math.log(scale), abs=1e-9
    )
    assert -1e-12 <= entropy - math.log(4 * math.pi * sigma**2) <= math.log(len(x)) + 1e-12
    assert divergence == pytest.approx(F.cs_divergence(y, x, sigma).item())
    assert divergence >= -1e-12
    assert F.cs_divergence(x, x.repeat(2, 1), sigma) == pytest.approx(0, abs=1e-12)
    orders = [F.renyi_entropy(x, sigma, alpha=alpha) for alpha in (0, 0.5, 1, 2, 7, math.inf)]
    assert (torch.stack(orders).diff() <= 1e-12).all()
    information = F.cs_mutual_information(*x.T, "silverman")
    assert information == pytest.approx(
        F.cs_mutual_information(x[:, 1] * scale, x[:, 0], "silverman").item(), abs=1e-9
    )
    assert information >= -1e-12


@pytest.mark.parametrize("measure", SUMS, ids=str)
@pytest.mark.parametrize(
    ("count", "dimensions", "sigma"),
    [(3001, 1, 0.02), (3001, 1, 300.0), (5003, 2, 0.5), (700, 300, 9.0)],
)
def test_default_paths_on_sets_of_many_tiles(measure, count, dimensions, sigma):
    arguments = {name: torch.randn(count, dimensions) for name in measure.samples} | {
        "sigma": sigma
    }
    value, gradients = value_and_gradients(measure, arguments)
    with PATHS[dimensions > 2].forced(), mock.patch.dict(thresholds.TILE_ELEMENTS, cpu=2**18):
        exact = arguments | {name: arguments[name].double() for name in measure.samples}
        expected, slopes = value_and_gradients(measure, exact)
    assert_near(value, expected, 1e-5, 1)
    # Two samples of one distribution all but cancel in a divergence's gradient.
    terms = (sigma * math.sqrt(count)) ** -1 / 30 if "y" in arguments else 0
    assert_near(gradients["x"], slopes["x"], 1e-5, terms)


@pytest.mark.parametrize("dimensions", [1, 3])
def test_large_sets_with_outliers_equal_their_weighted_summary(dimensions):
    """Copies of a few points have the value of those points with weights, which is a small sum."""
    points = torch.cat(
        [torch.empty(300, dimensions).cauchy_() * 4, torch.full((1, dimensions), 1e12)]
    )
    picks = torch.randint(301, (1_000_000 if dimensions == 1 else 20_000,))
    weights = picks.bincount(minlength=301)
    for function in (F.quadratic_entropy, lambda *a, **k: F.renyi_entropy(*a, alpha=1, **k)):
        value, gradients = value_and_gradients(_of_x(function), {"x": points[picks]})
        expected, slopes = value_and_gradients(
            _of_x(function, weights=weights), {"x": points.double()}
        )
        assert_near(value, expected, 1e-5)
        assert_near(gradients["x"], (slopes["x"] / weights[:, None])[picks], 1e-5)


def _of_x(function, **options):
    return lambda x: function(x, 0.5, **options)
