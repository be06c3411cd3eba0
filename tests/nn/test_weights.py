"""Weights, gaps and reductions in the losses on errors."""

import copy
import functools
import math
import pickle

import pytest
import torch
from torch import nn

import torchitl
from tests.contract.checks import assert_near

PER_ELEMENT = {
    "mee": torchitl.MEELoss,
    "mee, fixed": functools.partial(torchitl.MEELoss, 0.5),
    "mee, learned": lambda **settings: torchitl.MEELoss(
        nn.Parameter(torch.tensor(0.5)), **settings
    ),
    "correntropy": torchitl.CorrentropyLoss,
    "correntropy, fixed": functools.partial(torchitl.CorrentropyLoss, 0.5),
}
RULES = {
    "mee, rule": functools.partial(torchitl.MEELoss, "silverman"),
    "correntropy, rule": functools.partial(torchitl.CorrentropyLoss, "silverman"),
}
ENTROPY = {"error entropy": functools.partial(torchitl.ErrorEntropyLoss, 0.5)}


def each(losses):
    return pytest.mark.parametrize("make", losses.values(), ids=losses)


@pytest.fixture(params=["numba", "torch"])
def backend(request):
    with torchitl.use_backend(request.param):
        yield


def run(loss, target, *weights):
    """The value, and the gradient by an input of 0."""
    input = torch.zeros_like(target, requires_grad=True)
    value = loss(input, target, *weights)
    return value, torch.autograd.grad(value, input)[0]


def assert_same(found, expected, tolerance=1e-5):
    for one, other in zip(found, expected, strict=True):
        assert_near(one, other, tolerance, floor=1e-3)


def noise(*shape):
    return torch.empty(shape).cauchy_().clamp(-50, 50) + 0.5


@each(PER_ELEMENT | RULES | ENTROPY)
@pytest.mark.parametrize("padding", [math.nan, math.inf, -1e30])
@pytest.mark.parametrize("count", [1, 2, 12, 400])
def test_weight_0_leaves_a_sample_out(backend, make, padding, count):
    target, kept = noise(count + 9, 2), torch.randperm(count + 9) < count
    target[~kept] = padding
    value, gradient = run(make(), target, kept[:, None])
    assert_same((value, gradient[kept]), run(make(), target[kept]))
    assert not gradient[~kept].any()


@each(PER_ELEMENT | ENTROPY)
@pytest.mark.parametrize("count", [2, 3, 6, 12, 30, 100])
def test_tiny_weights_come_close_to_that(backend, make, count):
    target = torch.cat([noise(count), 20 * torch.randn(count)])
    value, gradient = run(
        make(), target, torch.cat([torch.ones(count), torch.full((count,), 1e-8)])
    )
    assert_same((value, gradient[:count]), run(make(), target[:count]), 1e-4)


@each(PER_ELEMENT | RULES | ENTROPY)
@pytest.mark.parametrize("weight", [1e-30, 0.1, 3, 1e38])
@pytest.mark.parametrize("count", [5, 6, 128])
def test_equal_weights_change_nothing(backend, make, weight, count):
    target = noise(count, 3)
    assert_same(run(make(), target, torch.tensor(weight)), run(make(), target))


@pytest.mark.parametrize("shape", [(2,), (9,), (60, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_back_ends_agree_on_weighted_correntropy(shape, dtype):
    target = (noise(*shape) * (torch.rand(shape) > 0.2)).to(dtype)
    for weights in (torch.rand(shape) ** 3, torch.rand(shape) > 0.4):
        with torchitl.use_backend("torch"):
            expected = run(torchitl.CorrentropyLoss(), target, weights)
        with torchitl.use_backend("numba"):
            assert_same(run(torchitl.CorrentropyLoss(), target, weights), expected)


@each(PER_ELEMENT)
def test_weights_hold_per_output(backend, make):
    target = noise(5, 12, 4) * torch.tensor([0.1, 1, 6, 1])
    weights = torch.rand_like(target) * (torch.rand_like(target) > 0.3) * torch.tensor([1, 5, 1, 0])
    value, gradient = run(make(), target.where(weights > 0, math.nan), weights)
    expected = 0
    for k in range(3):
        kept, part = weights[..., k] > 0, weights[..., k].sum() / weights.sum()
        own_value, own_gradient = run(make(), target[..., k][kept], weights[..., k][kept])
        assert_near(gradient[..., k][kept], part * own_gradient, 1e-5)
        expected += part * own_value
    assert_near(value, expected, 1e-5)
    assert not gradient[..., 3].any()


@each(PER_ELEMENT | RULES | ENTROPY)
def test_a_batch_without_weight_gives_0_and_no_gradient(backend, make):
    value, gradient = run(make(), torch.full((6, 2), math.nan), torch.zeros(6, 2))
    assert value == 0
    assert not gradient.any()


@each(PER_ELEMENT | ENTROPY)
def test_a_missing_target_that_has_weight_shows(backend, make):
    assert run(make(), torch.tensor([0, 1, math.nan, 2, 3]), torch.ones(5))[0].isnan()


@each(PER_ELEMENT | ENTROPY)
def test_the_arguments_stay_as_they_were(make):
    target, weights = noise(9), torch.arange(9.0)
    before = target.clone(), weights.clone()
    run(make(), target, weights)
    assert all(map(torch.equal, before, (target, weights)))


@each(PER_ELEMENT | ENTROPY)
@pytest.mark.parametrize(
    "weights",
    [torch.ones(6), torch.ones(2, 6, 1), -torch.ones(6, 1), torch.full((1,), math.nan), [1.0]],
)
def test_bad_weights_are_refused_by_name(make, weights):
    with pytest.raises((TypeError, ValueError), match="weights must"):
        make()(torch.zeros(6, 1), torch.ones(6, 1), weights)


@each(PER_ELEMENT | ENTROPY)
@pytest.mark.parametrize("weight", [1e-50, 1e40])
def test_weights_that_float32_would_lose_are_refused(make, weight):
    with pytest.raises(ValueError, match="weights must lie in the range"):
        make()(torch.zeros(6), torch.ones(6), torch.full((6,), weight, dtype=torch.float64))


@each({"error entropy": ENTROPY["error entropy"], "rule": RULES["correntropy, rule"]})
def test_a_joint_statistic_refuses_gaps_in_single_outputs(make):
    with pytest.raises(ValueError, match=r"weights must .* all outputs"):
        make()(torch.zeros(3, 3), noise(3, 3), torch.eye(3))


def test_error_entropy_takes_gaps_with_each_output_as_a_set():
    loss, target, kept = torchitl.ErrorEntropyLoss(0.5), noise(20, 3), torch.rand(20, 3) > 0.3
    kept[:, 2] = False
    values = loss(*(each.mT[..., None] for each in (0 * target, target, kept)))
    columns = [target[kept[:, k], k] for k in range(2)]
    assert values.tolist() == pytest.approx([*(loss(0 * each, each).item() for each in columns), 0])


@pytest.mark.parametrize("sigma", [0.4, "learned", "silverman", "median", "robust_rms"])
@pytest.mark.parametrize("shape", [(30,), (30, 3), (900, 1), (30, 20)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_error_entropy_is_its_formula_at_a_width_held_fixed(sigma, shape, weighted, dtype):
    input, target = (each.requires_grad_() for each in torch.randn(2, *shape, dtype=dtype) / 4)
    weights = torch.rand(shape[0]) * (torch.rand(shape[0]) > 0.3) if weighted else None
    learned = [nn.Parameter(torch.tensor(0.4, dtype=dtype))] * (sigma == "learned")
    per_element = weights[:, None] if weighted and len(shape) > 1 else weights
    value = torchitl.ErrorEntropyLoss(*learned or [sigma])(input, target, per_element)

    errors = (target - input).double().reshape(shape[0], -1)
    shares = weights.double() if weighted else errors.new_ones(shape[0])
    rule = torchitl.bandwidth.RULES.get(sigma)
    width = rule(errors.detach()[shares > 0]) if rule else learned[0] if learned else sigma
    widths = width * errors.new_ones(1, errors.shape[1])
    kernel = (-((errors[:, None] - errors) / (2 * widths)).square().sum(-1)).exp()
    potential = shares @ kernel @ shares / shares.sum() ** 2
    expected = (2 * math.sqrt(math.pi) * widths).log().sum() - potential.log()
    leaves = [input, target, *learned]
    assert_same(*((each, *torch.autograd.grad(each, leaves)) for each in (value, expected)))


def test_learned_weights_move_away_from_large_errors():
    target, weights = torch.randn(2000), torch.ones(2000, requires_grad=True)
    torchitl.MEELoss()(0 * target, target, weights).backward()
    assert torch.corrcoef(torch.stack([weights.grad, target**2]))[0, 1] > 0.8


@each(PER_ELEMENT | RULES)
@pytest.mark.parametrize("shape", [(), (7,), (7, 3), (2, 7, 3)])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_reductions_agree(backend, make, shape, weighted):
    target, weights = noise(*shape), [torch.rand(shape)] * weighted
    expected = run(make(), target, *weights)
    unreduced = make(reduction="none")
    assert unreduced(0 * target, target, *weights).shape == shape
    assert_same(run(lambda *arguments: unreduced(*arguments).mean(), target, *weights), expected)
    total = weights[0].sum() if weighted else target.numel()
    assert_same(run(make(reduction="sum"), target, *weights), [total * each for each in expected])


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_unreduced_mee_averages_to_each_outputs_loss(backend, axis):
    target = noise(4, 5, 6)
    values = torchitl.MEELoss(output_dim=axis, reduction="none")(0 * target, target)
    for own, errors in zip(values.unbind(axis), target.unbind(axis), strict=True):
        assert_near(own.mean(), torchitl.MEELoss(output_dim=None)(0 * errors, errors), 1e-5)


def weighted_afterwards(loss, weights):
    def value(input, target):
        return (loss(input, target).where(weights > 0, 0) * weights).sum() / weights.sum()

    return value


@each(PER_ELEMENT | {"mee, rule": RULES["mee, rule"]})
@pytest.mark.parametrize("padding", [-50, math.nan])
def test_weighting_afterwards_gives_the_gradient_of_weights(backend, make, padding):
    weights = torch.rand(60, 2) * (torch.rand(60, 2) > 0.6)
    target = noise(60, 2).where(weights > 0, padding)
    unreduced, reduced = make(reduction="none"), make()
    input = torch.zeros_like(target, requires_grad=True)
    value = weighted_afterwards(unreduced, weights)(input, target)
    assert value.isfinite()
    assert_same(
        torch.autograd.grad(value, [input, *unreduced.parameters()]),
        torch.autograd.grad(reduced(input, target, weights), [input, *reduced.parameters()]),
    )


@each(PER_ELEMENT)
def test_an_unreduced_loss_can_be_scaled_and_negated(make):
    target, unreduced = noise(30, 2), make(reduction="none")
    gradient = run(lambda *arguments: -65536 * unreduced(*arguments).mean(), target)[1]
    assert_near(gradient, -65536 * run(make(), target)[1], 1e-5)


@each(PER_ELEMENT)
def test_an_overflow_of_mixed_precision_reaches_the_scaler(make):
    unreduced = make(reduction="none")
    gradient = run(lambda *arguments: math.inf * unreduced(*arguments).mean(), noise(30, 2))[1]
    assert not gradient.isfinite().all()


def _hessian_times_target(function, target):
    return torch.autograd.functional.vhp(lambda x: function(x, target), 0 * target, target)[1]


MODES = {
    "compile": lambda f, y: run(torch.compile(f, fullgraph=True, backend="aot_eager"), y)[1],
    "func.grad": lambda f, y: torch.func.grad(f)(0 * y, y),
    "vmap": lambda f, y: torch.vmap(torch.func.grad(f))(0 * y[None], y[None])[0],
    "checkpoint": lambda f, y: run(
        functools.partial(torch.utils.checkpoint.checkpoint, f, use_reentrant=False), y
    )[1],
}


@each({name: PER_ELEMENT[name] for name in ("mee", "mee, learned", "correntropy")})
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("afterwards", [False, True])
def test_weights_under_each_mode(make, mode, afterwards):
    torch.compiler.reset()
    target, weights = noise(20, 2), torch.rand(20, 2) * (torch.rand(20, 2) > 0.3)
    weighted = functools.partial(make(), weights=weights)
    function = weighted_afterwards(make(reduction="none"), weights) if afterwards else weighted
    assert_near(MODES[mode](function, target), run(weighted, target)[1], 1e-5)


@each(PER_ELEMENT)
def test_second_derivatives_when_weighting_afterwards(make):
    target, weights = noise(20, 2).double(), torch.rand(20, 2).double()
    assert_near(
        _hessian_times_target(weighted_afterwards(make(reduction="none"), weights), target),
        _hessian_times_target(functools.partial(make(), weights=weights), target),
        1e-9,
    )


@pytest.mark.parametrize("module", [torchitl.MEELoss, torchitl.CorrentropyLoss])
def test_a_line_is_unbiased_by_padding_that_is_masked_afterwards(module):
    """As forecasting libraries do it, `reduction` is set on a copy of a finished loss."""
    loss = copy.deepcopy(module())
    loss.reduction = "none"
    x, kept = torch.randn(500, 1), torch.rand(500, 1) > 0.6
    y = 2 * x + 3 + 0.1 * torch.randn_like(x) + 20 * (torch.rand_like(x) < 0.1)
    y, line = y.where(kept, -50), nn.Linear(1, 1)
    optimiser = torch.optim.Adam(line.parameters(), 0.05)
    for _ in range(300):
        optimiser.zero_grad()
        (loss(line(x), y) * kept).mean().backward()
        optimiser.step()
    assert (line.weight.item(), line.bias.item()) == pytest.approx((2, 3), abs=0.05)


def test_a_masked_mean_of_unreduced_mee_follows_the_errors_that_it_keeps():
    kept = torch.rand(1000) > 0.6
    for size in (1.0, 0.1):
        target = (size * torch.randn(1000)).where(kept, -50)
        values = torchitl.MEELoss(reduction="none")(0 * target, target)
        assert values[kept].mean() == pytest.approx(size, rel=0.2)


def test_a_correntropy_loss_that_was_pickled_without_a_reduction_opens():
    stored, target = torchitl.CorrentropyLoss(), noise(9)
    del stored.__dict__["reduction"]
    assert_same(
        run(pickle.loads(pickle.dumps(stored)), target), run(torchitl.CorrentropyLoss(), target)
    )
