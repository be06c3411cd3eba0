"""A plain call, which numba takes whole, equals the formula that serves every other call."""

import math
from unittest import mock

import pytest
import torch

import torchitl
from tests.contract.checks import (
    TOLERANCE,
    assert_matches_reference,
    assert_near,
    converted,
    value_and_gradients,
)
from tests.contract.measures import MEASURES
from tests.paths import AS_IF_LARGE
from torchitl._core import thresholds
from torchitl.functional import _estimates

RULES = ["robust_rms", "median", "silverman"]


def _offers_it(measure):
    is_wrapped = hasattr(getattr(torchitl.functional, measure.name), "__wrapped__")
    is_plain = is_wrapped and "leave_one_out" not in measure.options
    return is_plain or str(measure) == "matrix_entropy-alpha=2"


@pytest.fixture(params=list(filter(_offers_it, MEASURES)), ids=str)
def measure(request):
    return request.param


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    for name, value in AS_IF_LARGE.items() if request.param == "large" else ():
        monkeypatch.setattr(thresholds, name, value)


@pytest.fixture
def formula():
    """Every formula starts by checking its samples."""
    with mock.patch.object(_estimates, "as_points", wraps=_estimates.as_points) as calls:
        yield calls


def _is_parzen(measure):
    return not measure.name.startswith(("matrix", "cka"))


def _choices_of_samples(measure):
    names = list(measure.samples)
    return [names, names[:1], names[-1:]] if len(names) > 1 else [names]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("shape", [(), (4,), (3, 1, 1), (3, 1, 4)], ids=str)
def test_learned_widths_and_fixed_weights(measure, size, dtype, shape, weighted, formula):
    sigma = (1 + torch.rand(shape)).double()
    arguments = measure.arguments(4, (3,), sigma, weighted, shrink=2)
    for names in [["sigma"], *([*each, "sigma"] for each in _choices_of_samples(measure))]:
        assert_matches_reference(measure, arguments, dtype, wanted=names)
    is_field = measure.name in ("potential_field", "parzen_log_density")
    is_field |= measure.name == "information_forces" and dtype == torch.float64
    declines = (is_field and shape[-1:] == (4,)) or (
        weighted and str(measure) == "hsic-y-unbiased=True"
    )
    assert formula.called == declines or not _is_parzen(measure)


def _assert_equals_the_formula(measure, arguments, dtype, wanted):
    with torchitl.use_backend("torch"):
        expected, slopes = value_and_gradients(measure, arguments, wanted)
    value, gradients = value_and_gradients(measure, converted(arguments, dtype), wanted)
    tolerance = 3 * TOLERANCE[dtype]  # the width is rounded too
    assert_near(value, expected, tolerance, 1.0 * measure.logarithmic)
    for name in wanted:
        assert_near(gradients[name], slopes[name], tolerance, 1e-3 * measure.logarithmic, name)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("weighted", [False, True])
def test_rules_and_their_gradients(measure, size, dtype, rule, weighted):
    for dimensions, batch in (1, ()), (6, (2,)):
        arguments = measure.arguments(dimensions, batch, rule, weighted)
        for wanted in _choices_of_samples(measure):
            _assert_equals_the_formula(measure, arguments, dtype, wanted)


def _with_a_distant_cluster(*shape):
    return torch.randn(shape) + 3e4 * (torch.arange(shape[-2]) % 6 == 0)[:, None]


def _with_a_constant_column(*shape):
    return torch.randn(shape) * torch.arange(shape[-1])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("draw", [_with_a_distant_cluster, _with_a_constant_column])
def test_rules_on_hard_samples(measure, rule, draw):
    arguments = measure.arguments(3, sigma=rule, draw=draw)
    _assert_equals_the_formula(measure, arguments, torch.float32, list(measure.samples))


@pytest.mark.parametrize("rule", RULES)
def test_one_set_of_a_batch_far_from_its_target(measure, rule):
    arguments = measure.arguments(2, (2,), rule)
    arguments["x"][0] = (arguments["x"][0] + 4).float()
    _assert_equals_the_formula(measure, arguments, torch.float64, ["x"])


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
def test_half_precision_and_a_width_by_keyword(measure, low, formula):
    arguments = measure.arguments(3, weighted="unbiased" not in measure.options)
    rounded = converted(arguments, low)
    value = measure(**rounded | {"sigma": 1})
    expected = measure.reference(**converted(rounded, torch.float64) | {"sigma": 1.0})
    assert value.dtype == torch.float32
    assert not (formula.called and _is_parzen(measure))
    assert_near(value, expected, 1e-5, measure.size_of_terms(arguments))


def test_a_wrong_call_gets_the_error_of_the_signature(measure):
    arguments, function = measure.arguments(2), getattr(torchitl.functional, measure.name)
    with pytest.raises(TypeError, match=f"{measure.name}.*unexpected keyword argument 'name'"):
        measure(**arguments, name="hsic")
    with pytest.raises(TypeError, match=f"{measure.name}.*positional"):
        function(*[arguments["x"]] * 6)
    if "alpha" in measure.options:
        with pytest.raises(TypeError, match="alpha"):
            function(**arguments)


@pytest.mark.parametrize("shape", [(3,), (2, 1, 3)], ids=["plain", "with more sets"])
def test_a_gradient_that_will_be_differentiated_is_the_same(measure, shape):
    arguments = measure.arguments(3, sigma=(1 + torch.rand(shape)).double(), shrink=3)
    _, expected = value_and_gradients(lambda **a: measure.reference(**a).sin().sum(), arguments)
    leaves = {name: arguments[name].clone().requires_grad_() for name in expected}
    value = -1.25 * measure(**arguments | leaves).sin().sum()
    found = torch.autograd.grad(value, list(leaves.values()), create_graph=True)
    for name, gradient in zip(leaves, found, strict=True):
        assert_near(gradient, expected[name], 1e-9, 1e-3, name)


@pytest.mark.parametrize("rule", RULES)
def test_compiled_with_a_rule_and_learned_weights(measure, rule):
    arguments = measure.arguments(3, (2,), rule, weighted=True, shrink=4)
    for wanted in [None, *([name] for name in measure.weights)]:
        torch.compiler.reset()
        compiled = torch.compile(measure.__call__, backend="aot_eager", fullgraph=True)
        _, expected = value_and_gradients(measure, arguments, wanted)
        for name, gradient in value_and_gradients(compiled, arguments, wanted)[1].items():
            assert_near(gradient, expected[name], 1e-9, 1e-3, name)


def test_a_sparse_tensor_is_refused_and_costs_no_back_end(measure):
    arguments = measure.arguments(2, weighted=True, shrink=4)
    for name, each in arguments.items():
        if isinstance(each, torch.Tensor):
            with pytest.raises(TypeError, match=f"{name} must be a dense tensor"):
                measure(**arguments | {name: each.to_sparse()})


@pytest.mark.parametrize("shape", [(3,), (2, 1, 1)], ids=str)
def test_compiled_for_any_size_with_a_tensor_width(measure, shape):
    arguments = measure.arguments(3, (2,), (1 + torch.rand(shape)).double(), shrink=4)
    torch.compiler.reset()
    compiled = torch.compile(measure.__call__, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_matches_reference(measure, arguments, torch.float64, function=compiled)


@pytest.mark.parametrize("scale", [math.exp(-720), 1e300])
def test_weights_of_any_size(measure, scale):
    arguments = measure.arguments(2, shrink=4)
    sizes = {name: len(arguments[owner]) for name, owner in measure.weights.items()}
    even = {name: torch.full((size,), scale, dtype=torch.float64) for name, size in sizes.items()}
    assert_near(measure(**arguments | even), measure(**arguments), 1e-10)


@pytest.mark.parametrize("dimensions", [1, 4])
def test_a_single_unweighted_set(measure, dtype, dimensions):
    arguments = measure.arguments(dimensions, sigma=torch.tensor(1.25).double())
    for wanted in (["x"], ["sigma"], ["x", "sigma"]):
        assert_matches_reference(measure, arguments, dtype, wanted=wanted)
