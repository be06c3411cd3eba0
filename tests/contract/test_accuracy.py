"""Every measure, on every path, against dense float64: value and all gradients."""

import math

import pytest
import torch

from tests.contract.checks import (
    TOLERANCE,
    assert_matches_reference,
    assert_near,
    converted,
    differentiable,
)


def test_plain_samples(measure, path, dtype):
    for dimensions in path.dimensions:
        assert_matches_reference(measure, measure.arguments(dimensions), dtype, path.device)
    if not path.calls.called:  # a fast form took the plain call
        arguments = measure.arguments(path.dimensions[0], weighted=True)
        assert_matches_reference(measure, arguments, dtype, path.device)
    sums_sorted_errors = (measure.name, path.backend, dtype) == ("mee_loss", "numba", torch.float32)
    assert path.calls.called or sums_sorted_errors or not measure.kernel_sum


def test_value_without_gradient(measure, path, dtype):
    arguments = measure.arguments(path.dimensions[-1], weighted=True)
    value = measure(**converted(arguments, dtype, path.device))
    expected, terms = measure.reference(**arguments), measure.size_of_terms(arguments)
    assert_near(value, expected, TOLERANCE[dtype], terms)


def test_batches_weights_and_learnable_widths(measure, path, dtype):
    for dimensions in path.dimensions:
        for shape in [(), (dimensions,), *([(3, 1, 1), (2, 1, 1, dimensions)] * measure.per_set)]:
            sigma = ((0.3 + 0.3 * torch.rand(shape)) * dimensions**0.5).double()
            arguments = measure.arguments(dimensions, (3,), sigma, weighted=True, shrink=2)
            assert_matches_reference(measure, arguments, dtype, path.device)


def test_each_gradient_alone(measure, path):
    sigma = torch.tensor(0.75, dtype=torch.float64)
    arguments = measure.arguments(path.dimensions[0], sigma=sigma, weighted=True, shrink=2)
    for name in differentiable(arguments):
        assert_matches_reference(measure, arguments, torch.float64, path.device, [name])


def _heavy_tailed(*shape):
    return torch.empty(shape).cauchy_()


def _tied(*shape):
    return torch.randn(shape).round()


def _far_from_origin(*shape):
    return torch.randn(shape) + 512695


def _distant_clusters(*shape):
    return torch.randn(shape) + 1e4 * torch.randint(3, (*shape[:-1], 1))


def _with_huge_outliers(*shape):
    points = torch.randn(shape)
    points[..., 3:5, :], points[..., 9, :] = 1e12, -3e12
    return points


@pytest.mark.parametrize(
    "draw", [_heavy_tailed, _tied, _far_from_origin, _distant_clusters, _with_huge_outliers]
)
def test_hard_samples(measure, path, dtype, draw):
    for dimensions in path.dimensions[:2]:
        sigma = torch.tensor(0.625 * dimensions**0.5).double()
        for weighted in (False, True):
            arguments = measure.arguments(dimensions, sigma=sigma, weighted=weighted, draw=draw)
            # The gradient by a weight of 0 may be astronomical, and is then capped.
            assert_matches_reference(
                measure, arguments, dtype, path.device, [*measure.samples, "sigma"]
            )


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_any_unit(measure, path, scale):
    dimensions = path.dimensions[-1] if measure.logarithmic else 1
    arguments = measure.arguments(dimensions)
    arguments = arguments | {name: arguments[name] * scale for name in [*measure.samples, "sigma"]}
    dtype = torch.float32 if measure.logarithmic else torch.float64
    assert_matches_reference(measure, arguments, dtype, path.device)


def test_sets_that_do_not_overlap(measure, path, dtype):
    if len(measure.samples) == 1 or not measure.logarithmic or not measure.per_set:
        pytest.skip("needs two sets and a logarithm")
    for dimensions in path.dimensions:
        arguments = measure.arguments(dimensions, (2,), weighted=True)
        arguments["x"][0] = (arguments["x"][0] + 40).float()
        assert_matches_reference(measure, arguments, dtype, path.device, list(measure.samples))


@pytest.mark.parametrize(("dimensions", "sigma"), [(64, 1.0), (700, 2.5), (2048, 30.0)])
def test_many_dimensions(measure, path, dimensions, sigma):
    if not measure.logarithmic or max(path.dimensions) < 3:
        pytest.skip("the value leaves the range of floats, or the path is for few dimensions")
    arguments = measure.arguments(dimensions, sigma=sigma, shrink=3)
    assert_matches_reference(measure, arguments, torch.float32, path.device)


@pytest.mark.parametrize("spoiler", [math.nan, math.inf, -math.inf])
def test_a_sample_that_is_not_finite_spoils_only_its_set(measure, path, spoiler):
    for name in measure.samples:
        for sigma in (0.7, "silverman", "robust_rms"):
            arguments = measure.arguments(path.dimensions[-1], (3,), sigma, shrink=2)
            arguments = converted(arguments, torch.float32, path.device)
            clean = measure(**arguments)
            arguments[name][1, 7, 0] = spoiler
            spoilt = measure(**arguments)
            assert not (spoilt[1] if measure.per_set else spoilt).isfinite().all()
            if measure.per_set:
                torch.testing.assert_close(spoilt[::2], clean[::2])
