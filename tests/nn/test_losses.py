"""The loss modules, and what is particular to the MEE loss."""

import copy
import functools
import math
import pickle

import pytest
import torch
from torch import nn

import torchitl
from tests import dense
from tests.contract.checks import assert_near, value_and_gradients
from torchitl import functional as F

MODULES = {
    torchitl.MEELoss: F.mee_loss,
    torchitl.ErrorEntropyLoss: lambda x, y, sigma: F.quadratic_entropy(y - x, sigma),
    torchitl.CorrentropyLoss: F.correntropy_loss,
    torchitl.EntropyLoss: F.quadratic_entropy,
    torchitl.CSDivergenceLoss: F.cs_divergence,
    torchitl.MutualInformationLoss: F.cs_mutual_information,
    torchitl.MatrixEntropyLoss: functools.partial(F.matrix_entropy, alpha=2),
}
each_module = pytest.mark.parametrize("module", MODULES)
each_backend = pytest.mark.parametrize("backend", ["numba", "torch"])


def _inputs(module):
    return torch.randn(
        1 if module in (torchitl.EntropyLoss, torchitl.MatrixEntropyLoss) else 2, 50, 2
    ).unbind()


@each_module
@pytest.mark.parametrize(
    "sigma", [0.5, "silverman", torch.tensor([0.5, 2.0]), nn.Parameter(torch.tensor(0.5))]
)
def test_returns_its_measure_and_survives_copying(module, sigma):
    inputs, loss = _inputs(module), module(sigma)
    expected = MODULES[module](*inputs, sigma)
    for each in (loss, copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))):
        assert torch.equal(each(*inputs), expected)
    assert "sigma=" in repr(loss)
    assert ("sigma" in loss.state_dict()) == isinstance(sigma, torch.Tensor)
    assert len(list(loss.parameters())) == isinstance(sigma, nn.Parameter)


@each_module
@pytest.mark.parametrize("sigma", [0, math.nan, "scott", [1.0]])
def test_a_bad_sigma_is_refused_at_construction(module, sigma):
    with pytest.raises((TypeError, ValueError), match="sigma must"):
        module(sigma)


@pytest.mark.parametrize(
    "loss", [torchitl.MEELoss(), torchitl.ErrorEntropyLoss(1), torchitl.CorrentropyLoss()]
)
def test_a_column_against_a_row_is_refused(loss):
    with pytest.raises(ValueError, match=r"input and target .* \(8, 1\) and \(8,\)"):
        loss(torch.zeros(8, 1), torch.zeros(8))


@pytest.mark.parametrize(
    "setting", [{"width": 0}, {"tail": 1.5}, {"tail": "a"}, {"output_dim": 2}, {"output_dim": 1.0}]
)
def test_bad_mee_settings_are_refused_by_name(setting):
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
def test_mee_is_its_formula(backend, kind, shape, untrained):
    arguments = {
        "input": torch.randn(shape).mul(8).round() / 64 * untrained,
        "target": TARGETS[kind](shape),
    }
    arguments["input"][arguments["target"] > 1e9] = 0  # float32 could not hold those errors
    exact = {name: value.double() for name, value in arguments.items()}
    expected, slopes = value_and_gradients(dense.mee_loss, exact | {"width": 0.4, "tail": 0.3})
    with torchitl.use_backend(backend):
        value, gradients = value_and_gradients(F.mee_loss, arguments | {"width": 0.4, "tail": 0.3})
    assert_near(value, expected, 1e-5)
    for name in arguments:
        assert_near(gradients[name], slopes[name], 1e-5)


@each_backend
def test_mee_output_dim(backend):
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
def test_mee_of_one_sample_or_equal_errors_is_the_mse(backend, shape, error):
    target = torch.randn(shape).round()
    arguments = {"input": target - error, "target": target}
    expected, slopes = value_and_gradients(nn.functional.mse_loss, arguments)
    with torchitl.use_backend(backend):
        value, gradients = value_and_gradients(F.mee_loss, arguments)
    assert_near(value, expected, 1e-7)
    assert_near(gradients["input"], slopes["input"], 1e-6, 1e-12)


@each_backend
def test_mee_bears_predictions_that_underflow(backend):
    """A sigmoid on targets that are mostly 0 makes the errors' spread subnormal."""
    arguments = {"input": torch.rand(500) * 1e-42, "target": (torch.arange(500) % 10 == 0).float()}
    with torchitl.use_backend(backend):
        value, gradients = value_and_gradients(F.mee_loss, arguments)
    assert value.item() == pytest.approx(0.05)
    assert (gradients["input"][::10] > 0).all()


@each_backend
def test_mee_resists_an_outlier_when_most_errors_tie(backend):
    target = torch.cat([torch.zeros(800), torch.randn(199), torch.tensor([1e12])])
    with torchitl.use_backend(backend):
        _, gradients = value_and_gradients(
            F.mee_loss, {"input": torch.zeros(1000), "target": target}
        )
    assert gradients["input"].norm() < 0.1


def test_errors_between_timestamps_years_apart_are_exact():
    times = 1_700_000_000 * 10**9 + torch.arange(100) * 630_720 * 10**9
    assert F.mee_loss(times, times + 3) == 9
    entropies = F.quadratic_entropy(
        times[[0, -1], None, None] + torch.arange(50)[:, None] ** 2, 3.0
    )
    assert entropies[0] == entropies[1]


def test_mee_is_near_the_mse_on_normal_errors():
    arguments = {"input": torch.zeros(100_000), "target": 3 * torch.randn(100_000)}
    (value, gradients), (mse, slopes) = (
        value_and_gradients(loss, arguments) for loss in (F.mee_loss, nn.functional.mse_loss)
    )
    assert_near(value, mse, 0.02)
    along_mse = gradients["input"] @ slopes["input"] / slopes["input"].square().sum()
    assert along_mse == pytest.approx(1, abs=0.03)


def _trained_line(loss, x, y):
    line = nn.Linear(1, 1)
    optimiser = torch.optim.Adam(line.parameters(), 0.05)
    for _ in range(300):
        optimiser.zero_grad()
        loss(line(x), y).backward()
        optimiser.step()
    return line.weight.item(), line.bias.item()


@pytest.mark.parametrize("loss", [torchitl.MEELoss(), torchitl.CorrentropyLoss()])
def test_learns_slope_and_offset_despite_outliers(loss):
    x = torch.randn(500, 1)
    y = 2 * x + 3 + 0.1 * torch.randn_like(x) + 20 * (torch.rand_like(x) < 0.15)
    assert _trained_line(loss, x, y) == pytest.approx((2, 3), abs=0.05)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize(
    "module", [module for module in MODULES if module is not torchitl.ErrorEntropyLoss]
)
def test_defaults_train_wide_embeddings_of_any_scale(module, scale):
    """Each loss must move a plain statistic that it does not itself compute."""
    start, other = torch.randn(96, 512), torch.randn(96, 512) + 1
    x, loss = start.clone().requires_grad_(), module()
    other = torch.arange(96.0) % 2 if module is torchitl.MutualInformationLoss else other
    objective, statistic = {
        torchitl.EntropyLoss: (lambda: loss(scale * x), x.std),
        torchitl.MatrixEntropyLoss: (
            lambda: loss(scale * x),
            lambda: torch.pdist(x).quantile(0.1) / x.std(),
        ),
        torchitl.CSDivergenceLoss: (
            lambda: loss(scale * x, scale * other),
            lambda: (other - x).mean(),
        ),
        torchitl.MutualInformationLoss: (
            lambda: -loss(scale * x, scale * other),
            lambda: x.std() / (x[::2] - x[1::2]).mean(0).norm(),
        ),
    }.get(module, (lambda: loss(scale * x, scale * other), lambda: (other - x).abs().mean()))
    before, optimiser = statistic().item(), torch.optim.Adam([x], 0.05, eps=1e-30)
    for _ in range(25):
        optimiser.zero_grad()
        objective().backward()
        optimiser.step()
    assert statistic() < 0.5 * before
