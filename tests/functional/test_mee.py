"""The MEE loss: its formula, and what it promises in training."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchitl
from tests import dense
from tests.contract.checks import assert_near, value_and_gradients
from torchitl import functional as F

each_backend = pytest.mark.parametrize("backend", ["numba", "torch"])


@pytest.mark.parametrize(
    "setting",
    [
        {"width": 0},
        {"tail": 1.5},
        {"tail": "a"},
        {"output_dim": 2},
        {"output_dim": 1.0},
        {"reduction": "max"},
    ],
)
def test_bad_settings_are_refused_by_name(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        torchitl.MEELoss(**setting)(torch.zeros(4, 2), torch.zeros(4, 2))


TARGETS = {
    "cauchy": lambda shape: torch.empty(shape).cauchy_(),
    "mostly 0": lambda shape: torch.randn(shape) * (torch.rand(shape) > 0.8),
    "mostly 0, and one at 1e6": lambda shape: torch.cat(
        [torch.full((1, *shape[1:]), 1e6), TARGETS["mostly 0"](shape)[1:]]
    ),
    "rounded": lambda shape: torch.randn(shape).round(),
    "offset": lambda shape: torch.randn(shape) + 1e4,
    "a few at 1e12": lambda shape: torch.randn(shape).masked_fill(torch.rand(shape) > 0.97, 1e12),
}


@each_backend
@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("shape", [(2, 1), (3, 1), (10, 2), (128, 1), (6, 9, 3), (1001, 1)])
@pytest.mark.parametrize("untrained", [False, True])
def test_is_its_formula(backend, kind, shape, untrained):
    arguments = {
        "input": torch.randn(shape).mul(8).round() / 64 * untrained,
        "target": TARGETS[kind](shape),
    }
    arguments["input"][arguments["target"] > 1e5] = 0  # float32 could not hold those errors
    exact = {name: value.double() for name, value in arguments.items()}
    expected, slopes = value_and_gradients(dense.mee_loss, exact | {"width": 0.4, "tail": 0.3})
    with torchitl.use_backend(backend):
        value, gradients = value_and_gradients(F.mee_loss, arguments | {"width": 0.4, "tail": 0.3})
    assert_near(value, expected, 1e-5)
    for name in arguments:
        assert_near(gradients[name], slopes[name], 1e-5)


@each_backend
def test_output_dim(backend):
    x, y = torch.randn(2, 5, 3, 7, dtype=torch.float64)
    with torchitl.use_backend(backend):
        for axis in (0, 1, -2, None):
            value, gradients = value_and_gradients(
                F.mee_loss, {"input": x, "target": y, "output_dim": axis}
            )

            def expected(input, target, axis=axis):
                last = (
                    each[..., None] if axis is None else each.movedim(axis, -1)
                    for each in (input, target)
                )
                return dense.mee_loss(*last)

            reference, slopes = value_and_gradients(expected, {"input": x, "target": y})
            assert_near(value, reference, 1e-12)
            assert_near(gradients["input"], slopes["input"], 1e-10)


@each_backend
@pytest.mark.parametrize("shape", [(), (1,), (1, 5), (9,), (2000,)])
@pytest.mark.parametrize("error", [0.0, -2.5])
def test_of_one_sample_or_equal_errors_is_the_l1_loss(backend, shape, error):
    target = torch.randn(shape).round()
    arguments = {"input": target - error, "target": target}
    expected, slopes = value_and_gradients(nn.functional.l1_loss, arguments)
    with torchitl.use_backend(backend):
        value, gradients = value_and_gradients(F.mee_loss, arguments)
    assert_near(value, expected, 1e-7)
    assert_near(gradients["input"], slopes["input"], 1e-6, 1e-12)


@each_backend
def test_bears_predictions_that_underflow(backend):
    """A sigmoid on targets that are mostly 0 makes the errors' spread subnormal."""
    arguments = {"input": torch.rand(500) * 1e-42, "target": (torch.arange(500) % 10 == 0).float()}
    with torchitl.use_backend(backend):
        value, gradients = value_and_gradients(F.mee_loss, arguments)
    assert value.item() == pytest.approx(0.1)
    assert (gradients["input"][::10] > 0).all()


@each_backend
def test_resists_an_outlier_when_most_errors_tie(backend):
    target = torch.cat([torch.zeros(800), torch.randn(199), torch.tensor([1e12])])
    with torchitl.use_backend(backend):
        _, gradients = value_and_gradients(
            F.mee_loss, {"input": torch.zeros(1000), "target": target}
        )
    assert gradients["input"].abs().max() < 4 / 1000


def test_errors_between_timestamps_years_apart_are_exact():
    times = 1_700_000_000 * 10**9 + torch.arange(100) * 630_720 * 10**9
    assert F.mee_loss(times, times + 3) == 3
    entropies = F.quadratic_entropy(
        times[[0, -1], None, None] + torch.arange(50)[:, None] ** 2, 3.0
    )
    assert entropies[0] == entropies[1]


@each_backend
@pytest.mark.parametrize("sigma", [None, 0.2, 50.0])
@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("shape", [(3, 2), (40, 3), (700, 1)])
def test_is_its_formula_with_weights(backend, sigma, kind, shape):
    weights = torch.rand(shape) ** 2 * (torch.rand(shape) > 0.3)
    arguments = {"input": torch.zeros(shape), "target": TARGETS[kind](shape), "weights": weights}
    exact = {name: value.double() for name, value in arguments.items()}
    expected, slopes = value_and_gradients(dense.mee_loss, exact | {"sigma": sigma}, ["input"])
    with torchitl.use_backend(backend):
        value, gradients = value_and_gradients(F.mee_loss, arguments | {"sigma": sigma}, ["input"])
    assert_near(value, expected, 1e-5)
    assert_near(gradients["input"], slopes["input"], 2e-5)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 400), st.floats(-3, 9), st.floats(0, 1), st.floats(0.02, 3), st.booleans())
def test_a_second_cluster_counts_at_any_distance(count, log_distance, share, width, weighted):
    """Its errors still feel each other, wherever float32 can tell them apart."""
    torch.manual_seed(count)
    target = torch.randn(count, 2) - 10**log_distance * (torch.rand(count, 2) < share**2)
    weights = torch.rand(count, 2) ** 4 if weighted else torch.ones(count, 2)
    exact = {"input": 0 * target.double(), "target": target.double(), "weights": weights.double()}
    arguments = {"input": 0 * target, "target": target, "weights": weights if weighted else None}
    setting = {"width": width, "tail": 0.1}
    expected, slopes = value_and_gradients(dense.mee_loss, exact | setting, ["input"])
    with torchitl.use_backend("numba"):
        value, gradients = value_and_gradients(F.mee_loss, arguments | setting, ["input"])
    assert_near(value, expected, 1e-5)
    assert_near(gradients["input"], slopes["input"], 1e-5)


@pytest.mark.parametrize(("shape", "axis"), [((16, 48, 301), -1), ((8, 3, 70, 90), 1)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_large_input_is_the_mean_of_its_outputs(monkeypatch, shape, axis, weighted, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    target = torch.empty(shape[::-1]).cauchy_().permute(*reversed(range(len(shape))))
    weights = torch.rand(shape) * (torch.rand(shape) > 0.3) if weighted else torch.ones(shape)
    input = torch.zeros(shape, requires_grad=True)
    value = F.mee_loss(input, target, weights=weights if weighted else None, output_dim=axis)
    outputs = zip(*(each.unbind(axis) for each in (input, target, weights)), strict=True)
    expected = sum(w.sum() * F.mee_loss(x, y, weights=w, output_dim=None) for x, y, w in outputs)
    expected = expected / weights.sum()
    assert_near(value, expected, 1e-5)
    assert_near(*(torch.autograd.grad(each, input)[0] for each in (value, expected)), 1e-5)


@each_backend
@pytest.mark.parametrize("sigma", [[0.4], [0.05, 1.0, 30.0]])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_learned_width_gets_its_gradient(backend, sigma, weighted):
    arguments = {
        "input": torch.zeros(50, 3),
        "target": torch.empty(50, 3).cauchy_(),
        "sigma": torch.tensor(sigma),
    } | ({"weights": torch.rand(50, 3)} if weighted else {})
    exact, wanted = {name: each.double() for name, each in arguments.items()}, ["input", "sigma"]
    expected, slopes = value_and_gradients(dense.mee_loss, exact, wanted)
    with torchitl.use_backend(backend):
        value, gradients = value_and_gradients(F.mee_loss, arguments, wanted)
    assert_near(value, expected, 1e-5)
    for name in wanted:
        assert_near(gradients[name], slopes[name], 1e-5)


@pytest.mark.parametrize("sigma", [0.03, 1.0, 2.5, 4.0, 8.0, 20.0, 60.0])
@pytest.mark.parametrize("wanted", [["input"], ["input", "sigma"]])
@pytest.mark.parametrize("count", [7, 600])
def test_the_series_keeps_its_digits_under_any_kernel(sigma, wanted, count):
    """From one grid, to two, to float64."""
    target = torch.empty(count, 1).exponential_() + 3 * sigma
    arguments = {"input": 0 * target + 3 * sigma, "target": target, "sigma": torch.tensor(sigma)}
    exact = {name: each.double() for name, each in arguments.items()}
    expected, slopes = value_and_gradients(dense.mee_loss, exact | {"tail": 0.0}, wanted)
    with torchitl.use_backend("numba"):
        value, gradients = value_and_gradients(F.mee_loss, arguments | {"tail": 0.0}, wanted)
    assert_near(value, expected, 2e-6)
    assert_near(gradients["input"], slopes["input"], 3e-6)
    if "sigma" in wanted:
        assert_near(gradients["sigma"], slopes["sigma"], 1e-5, floor=0.1 / max(sigma, 1) ** 3)


@pytest.mark.parametrize("loss", [F.mee_loss, F.correntropy_loss])
@pytest.mark.parametrize("bad", [0.0, -1.0, torch.nan, torch.inf])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_learned_width_that_went_wrong_is_refused(loss, bad, reduction):
    for sigma in (torch.tensor(bad), torch.tensor([1.0, bad])):
        with pytest.raises(ValueError, match="sigma must be positive and finite"):
            loss(*torch.randn(2, 9, 2), sigma.requires_grad_(), reduction=reduction)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(3, 700, 5), (3, 2, 1100)])
@pytest.mark.parametrize(
    "form", ["one", "per output", "per set", "per set and output", "more sets"]
)
@pytest.mark.parametrize("scale", [1e-25, 1e-2, 1, 1e5])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_correntropy_is_its_formula_under_any_width(dtype, shape, form, scale, reduction):
    def expected(input, target, sigma):
        losses = -(-(((target - input) / sigma) ** 2) / 2).expm1()
        return losses if reduction == "none" else losses.mean()

    sizes = {"one": (), "per output": shape[2:], "per set": (3, 1, 1), "more sets": (2, 1, 1, 1)}
    sigma = scale * (0.5 + torch.rand(sizes.get(form, (3, 1, shape[2])), dtype=dtype))
    target = min(scale, 1) * torch.empty(shape, dtype=dtype).cauchy_()
    arguments = {"input": 0 * target, "target": target, "sigma": sigma}
    exact = {name: each.double() for name, each in arguments.items()}
    for wanted in (["input"], ["target", "sigma"]):
        reference, slopes = value_and_gradients(expected, exact, wanted)
        value, gradients = value_and_gradients(
            F.correntropy_loss, arguments | {"reduction": reduction}, wanted
        )
        tolerance = 1e-5 if dtype == torch.float32 else 1e-13
        assert_near(value, reference, tolerance)
        for name in wanted:
            assert_near(gradients[name], slopes[name], tolerance)


@pytest.mark.parametrize("sigma", ["silverman", "median", "cross_validation", torch.ones(2)])
@pytest.mark.parametrize("weighted", [False, True])
def test_exports_for_any_number_of_samples(sigma, weighted):
    example, other = (tuple(torch.rand(n, 2) for _ in range(2 + weighted)) for n in (9, 70))
    loss, shapes = torchitl.MEELoss(sigma), [{0: torch.export.Dim("n", min=4)}] * len(example)
    graph = torch.export.export(loss, example, dynamic_shapes=shapes).module()
    input = other[0].requires_grad_()
    found, expected = graph(*other), loss(*other)
    assert_near(found, expected, 1e-6)
    assert_near(*(torch.autograd.grad(each, input)[0] for each in (found, expected)), 1e-5)


def test_correntropy_gives_a_far_error_no_pull_at_all():
    for dtype in (torch.float32, torch.float64):
        input = torch.zeros(300, dtype=dtype, requires_grad=True)
        value = F.correntropy_loss(input, torch.logspace(1, 38, 300, dtype=dtype), 1.0)
        assert value.item() == pytest.approx(1)
        assert not torch.autograd.grad(value, input)[0].any()


@each_backend
@pytest.mark.parametrize("loss", [F.mee_loss, F.correntropy_loss])
@pytest.mark.parametrize("sigma", [None, 1.0, "silverman"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_target_that_is_not_finite_shows(backend, loss, sigma, bad):
    target = torch.randn(40, 2)
    target[7, 1] = bad
    with torchitl.use_backend(backend):
        assert loss(torch.zeros(40, 2, requires_grad=True), target, sigma).isnan()


@each_backend
@pytest.mark.parametrize("shape", [(1,), (6,), (7, 3), (4, 5, 2)])
@pytest.mark.parametrize("zeros", [0, 0.6, 1])
def test_correntropy_takes_each_width_from_the_errors_that_are_not_0(backend, shape, zeros):
    def expected(input, target):
        errors = (target - input).reshape(-1, shape[-1] if len(shape) > 1 else 1)
        medians = errors.detach().abs().where(errors != 0, torch.nan).nanquantile(0.5, 0)
        widths = 2.11 * 1.4826 * medians.nan_to_num(1)
        return (widths * (1 - (-((errors / widths) ** 2) / 2).exp())).mean()

    target = torch.empty(shape).cauchy_() * (torch.rand(shape) >= zeros)
    arguments = {"input": torch.zeros(shape), "target": target}
    reference, slopes = value_and_gradients(expected, {k: v.double() for k, v in arguments.items()})
    with torchitl.use_backend(backend):
        value, gradients = value_and_gradients(F.correntropy_loss, arguments)
    assert_near(value, reference, 1e-5)
    for name in arguments:
        assert_near(gradients[name], slopes[name], 1e-5)


@each_backend
@pytest.mark.parametrize("count", [1, 2, 40])
@pytest.mark.parametrize("scale", [1e-20, 1e-4, 1e6])
def test_default_correntropy_pulls_alike_at_any_scale(backend, count, scale):
    """Or a last batch of one well-fitted sample would outweigh its epoch."""
    input, target = torch.zeros(count, requires_grad=True), scale * torch.randn(count)
    with torchitl.use_backend(backend):
        F.correntropy_loss(input, target).backward()
    assert 0.3 < count * input.grad.abs().max() < 0.61


def _pulls(target, **settings):
    """Each element's gradient, in units of the L1 loss's."""
    input = torch.zeros_like(target, requires_grad=True)
    return torch.autograd.grad(F.mee_loss(input, target, **settings), input)[0] * -target.numel()


def test_is_near_the_rmse_on_normal_errors():
    errors = 3 * torch.randn(100_000)
    assert F.mee_loss(0 * errors, errors).item() == pytest.approx(3, rel=0.01)
    assert _pulls(errors) @ errors / (3 * len(errors)) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("count", [2, 4, 16])
def test_stays_near_the_rmse_in_small_batches(count):
    errors = torch.randn(count, 500)
    expected = errors.square().mean(0).sqrt().mean().item()
    assert F.mee_loss(0 * errors, errors).item() == pytest.approx(expected, rel=0.12)


@pytest.mark.parametrize("share", [0.01, 0.04, 0.1, 0.25])
@pytest.mark.parametrize("flaw", ["scatter", "offset"])
def test_the_value_falls_as_the_fit_improves_despite_outliers(share, flaw):
    """Early stopping and checkpoints rely on it."""
    noise = 0.03 * torch.randn(4000) + 10 * (torch.rand(4000) < share) * torch.randn(4000).sign()
    misfit = torch.randn(4000) if flaw == "scatter" else torch.ones(4000)
    values = torch.stack([F.mee_loss(size * misfit, noise) for size in 3 * 0.5 ** torch.arange(7)])
    assert (values.diff() < 0).all()


@pytest.mark.parametrize(("count", "outliers"), [(4, 1), (8, 2), (12, 3), (8, 3), (3, 1), (2, 1)])
def test_outliers_in_a_small_batch_pull_like_those_of_the_l1_loss(count, outliers):
    target = torch.linspace(-0.5, 0.5, count)
    target[:outliers] = 100
    assert _pulls(target).abs().max() < 2


def test_one_outlier_among_many_outputs_pulls_like_that_of_the_l1_loss():
    target = torch.randn(4, 1000)
    target[0, 0] = 1e4
    assert _pulls(target).abs().max() < 3


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 3000), st.floats(0, 1), st.floats(-10, 10), st.booleans(), st.booleans())
def test_no_target_takes_over(count, share, log_size, tied, one_sided):
    torch.manual_seed(count)
    target = torch.randn(count) * (not tied)
    outliers = max(1, int(share**3 * count))
    target[:outliers] = 10**log_size * (1 if one_sided else torch.randn(outliers))
    assert _pulls(target).abs().max() < 9


def test_no_target_takes_over_under_a_fixed_wide_kernel():
    target = torch.cat([1e-6 * torch.randn(90), torch.randn(10)])
    assert _pulls(target, sigma=1.0).abs().max() < 9


@each_backend
@pytest.mark.parametrize("weighted", [False, True])
def test_a_wide_fixed_kernel_gives_the_rmse(backend, weighted):
    errors, weights = 1e-3 * torch.randn(300, 1), torch.rand(300, 1) if weighted else None
    arguments = {"input": 0 * errors, "target": errors, "weights": weights}
    exact = {name: each if each is None else each.double() for name, each in arguments.items()}
    with torchitl.use_backend(backend):
        value = F.mee_loss(**arguments, sigma=1.0, tail=0)
    assert_near(value, dense.mee_loss(**exact, sigma=1.0, tail=0), 1e-5)
    assert value == pytest.approx(1e-3, rel=0.1)


@each_backend
@pytest.mark.parametrize("sigma", [None, 1.0, 100.0])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_perfect_fit_gives_0_and_no_gradient(backend, sigma, weighted):
    arguments = {"input": torch.ones(9, 2), "target": torch.ones(9, 2), "sigma": sigma}
    arguments["weights"] = torch.rand(9, 2) if weighted else None
    with torchitl.use_backend(backend):
        value, gradients = value_and_gradients(F.mee_loss, arguments, ["input"])
    assert value == 0
    assert not gradients["input"].any()


@each_backend
@pytest.mark.parametrize("scale", [1e-12, 1e25])
def test_the_value_has_the_targets_units_and_the_gradient_none(backend, scale):
    target = torch.empty(50, 2).cauchy_()
    with torchitl.use_backend(backend):
        assert_near(
            F.mee_loss(0 * target, scale * target) / scale, F.mee_loss(0 * target, target), 1e-5
        )
        assert_near(_pulls(scale * target), _pulls(target), 1e-5)
