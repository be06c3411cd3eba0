"""The loss modules."""

import copy
import functools
import math
import pickle

import pytest
import torch
from torch import nn

import torchitl
from torchitl import functional as F

MODULES = {
    torchitl.MEELoss: F.mee_loss,
    torchitl.ErrorEntropyLoss: lambda x, y, sigma: F.quadratic_entropy(y - x, sigma),
    torchitl.CorrentropyLoss: F.correntropy_loss,
    torchitl.EntropyLoss: F.quadratic_entropy,
    torchitl.CSDivergenceLoss: F.cs_divergence,
    torchitl.MutualInformationLoss: F.cs_mutual_information,
    torchitl.MatrixEntropyLoss: functools.partial(F.matrix_entropy, alpha=2),
    torchitl.MMDLoss: functools.partial(F.mmd, scales=torchitl.MMDLoss().scales, unbiased=True),
    torchitl.HSICLoss: functools.partial(F.hsic, unbiased=True),
}
each_module = pytest.mark.parametrize("module", MODULES)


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
    alike = {torchitl.MMDLoss: torchitl.CSDivergenceLoss}
    module = (alike | {torchitl.HSICLoss: torchitl.MutualInformationLoss}).get(module, module)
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
