"""Every measure under each of torch's autograd modes, transforms and compiler."""

import functools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from tests.contract.checks import (
    assert_matches_reference,
    assert_near,
    converted,
    differentiable,
    needs_inductor,
    value_and_gradients,
)
from torchitl._core import thresholds
from torchitl.kernels.numba.backend import BACKEND
from torchitl.kernels.operations import gram
from torchitl.kernels.operations.log_sum import FieldSlope


@pytest.fixture
def small(measure):
    """Few samples, spread out enough that a matrix has no zero eigenvalue."""
    sigma = torch.tensor([0.75, 0.5], dtype=torch.float64)
    return measure.arguments(2, sigma=sigma, weighted=True, shrink=9)


@pytest.fixture(params=["at once", "by differences", "by products", "by numba"])
def _runs(request, monkeypatch):
    """Large sums are differentiated a few rows at a time. Here small ones are."""
    if request.param != "at once":
        monkeypatch.setitem(thresholds.TILE_ELEMENTS, "cpu", 50)
        monkeypatch.setattr(thresholds, "MATMUL_MIN_ROWS", 3)
        monkeypatch.setattr(gram, "_MAX_DIFFERENCES", 50)
    if request.param != "by numba":
        monkeypatch.delitem(BACKEND.fast_forms, FieldSlope)
    if request.param == "by products":
        monkeypatch.setitem(thresholds.MATMUL_MIN_DIMENSIONS, "cpu", 1)
        monkeypatch.setitem(thresholds.MATMUL_MIN_ELEMENTS, "cpu", 0)


def _as_function(measure, arguments):
    """A scalar function of the differentiable arguments, and their values."""
    names = differentiable(arguments)

    def function(*tensors):
        return measure(**arguments | dict(zip(names, tensors, strict=True))).add(1).sin().sum()

    return function, tuple(arguments[name] for name in names)


def _flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def _hessian_times_ones(measure, arguments):
    function, tensors = _as_function(measure, arguments)
    directions = tuple(
        torch.arange(each.numel()).reshape(each.shape).to(each).cos() for each in tensors
    )
    return _flat(torch.autograd.functional.vhp(function, tensors, directions)[1])


@pytest.mark.parametrize("plain", [False, True])
def test_second_derivatives(measure, path, small, plain):
    small = measure.arguments(2, sigma=0.625, shrink=9) if plain else small
    expected = _hessian_times_ones(measure.reference, small)
    assert_near(
        _hessian_times_ones(measure, converted(small, torch.float64, path.device)), expected, 1e-9
    )


@pytest.mark.usefixtures("_runs")
@pytest.mark.parametrize("plain", [False, True])
def test_a_gradient_penalty(measure, small, plain):
    small = measure.arguments(2, (2,), torch.tensor(0.6).double(), shrink=2) if plain else small
    expected = _hessian_times_ones(measure.reference, small)
    assert_near(_hessian_times_ones(measure, small), expected, 1e-9)


@pytest.mark.usefixtures("_runs")
def test_func_grad_jvp_and_hessian(measure, small):
    function, tensors = _as_function(measure, small)
    reference, _ = _as_function(measure.reference, small)
    every = tuple(range(len(tensors)))
    expected = torch.autograd.functional.jacobian(reference, tensors)
    assert_near(_flat(func.grad(function, every)(*tensors)), _flat(expected), 1e-10)

    tangents = tuple(torch.randn_like(each) for each in tensors)
    slope = _flat(expected) @ _flat(tangents)
    assert_near(func.jvp(function, tensors, tangents)[1], slope, 1e-9)
    with forward_ad.dual_level():
        dual = function(*map(forward_ad.make_dual, tensors, tangents))
        assert_near(forward_ad.unpack_dual(dual).tangent, slope, 1e-9)

    hessian = torch.autograd.functional.hessian(lambda x: reference(x, *tensors[1:]), tensors[0])
    assert_near(func.hessian(function)(*tensors), hessian, 1e-9)


@pytest.mark.usefixtures("_runs")
def test_vectorised_backward_pass(measure, small):
    function, tensors = _as_function(measure, small)
    plain, vectorised = (
        torch.autograd.functional.jacobian(function, tensors, vectorize=flag)
        for flag in (False, True)
    )
    assert_near(_flat(vectorised), _flat(plain), 1e-10)


@pytest.mark.parametrize("sigma", [0.7, "robust_rms", "median", "diffusion"])
def test_vmap_equals_a_loop(measure, sigma):
    arguments = measure.arguments(2, (3,), weighted=True, shrink=4)
    del arguments["sigma"]
    looped = [
        measure(**{name: value[i] for name, value in arguments.items()}, sigma=sigma)
        for i in range(3)
    ]
    mapped = func.vmap(lambda named: measure(**named, sigma=sigma))(arguments)
    assert_near(mapped, torch.stack(looped), 1e-10)


@pytest.mark.parametrize("form", ["number", "learnable", "rule"])
def test_compiles_to_one_graph(measure, form):
    torch.compiler.reset()
    sigma = {"number": 0.75, "learnable": torch.tensor([0.75, 0.5]).double(), "rule": "robust_rms"}[
        form
    ]
    arguments = measure.arguments(2, (2,), sigma, weighted=form != "number", shrink=4)
    compiled = torch.compile(measure.__call__, fullgraph=True, backend="aot_eager")
    expected, gradients = value_and_gradients(measure, arguments)
    value, found = value_and_gradients(compiled, arguments)
    assert_near(value, expected, 1e-10)
    assert_near(_flat(found.values()), _flat(gradients.values()), 1e-9)


@pytest.mark.slow
@needs_inductor
def test_inductor_gives_the_value_and_gradients(measure):
    torch.compiler.reset()
    compiled = torch.compile(measure.__call__, fullgraph=True, dynamic=False)
    arguments = measure.arguments(2, shrink=4)
    assert_matches_reference(measure, arguments, torch.float32, function=compiled)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(measure, small, mode):
    for name in differentiable(small):
        small[name].requires_grad_()
    with mode():
        value = measure(**small)
    assert not value.requires_grad
    assert_near(value, measure.reference(**small), 1e-10)


def test_autocast_changes_nothing(measure, path):
    with torch.autocast(path.device, torch.bfloat16):
        assert_matches_reference(
            measure, measure.arguments(path.dimensions[-1]), torch.float32, path.device
        )


def test_strided_input(measure, path):
    def strided(**arguments):
        for name in [*measure.samples, *measure.weights]:
            arguments[name] = torch.stack([arguments[name].mT] * 2, -1)[..., 1].mT
        return measure(**arguments)

    arguments = measure.arguments(path.dimensions[-1], (2,), weighted=True, shrink=2)
    assert_matches_reference(measure, arguments, torch.float32, path.device, function=strided)


def test_backward_twice_and_inputs_untouched(measure, small):
    before = {name: value.clone() for name, value in small.items()}
    function, tensors = _as_function(measure, small)
    value = function(*(each.requires_grad_() for each in tensors))
    gradients = functools.partial(torch.autograd.grad, value, tensors, retain_graph=True)
    assert torch.equal(_flat(gradients()), _flat(gradients()))
    assert all(torch.equal(small[name], before[name]) for name in small)
